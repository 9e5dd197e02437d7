"""The life of MPI windows, which are scarce, and which only all their ranks together can free."""

import gc
import os
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cache

from mpi4py import MPI

from ..compat.vendor import IS_OPEN_MPI
from ..kernels import _core
from .agreement import agree, gather_objects
from .context import Context
from .errors import Error
from .lifetime import before_shutdown
from .waiting import NativeOperation

# MPICH has about 2,000 communicators and windows in all, and crashes past that. The limit also holds where
# no MPI window is needed, so that a program that runs on one host runs on several.
MOST_WINDOWS = 500
_FALSE_ALARM = b"OSC UCX component priority set inside component query failed"

# Oldest first, which is the same order on all the ranks of any two.
_slots: dict["Slot", None] = {}


class Slot:
    """A place among the windows of this process. Making one is collective over `comm`."""

    def __init__(self, context: Context, comm: MPI.Intracomm, operation: str) -> None:
        self._context, self._comm, self._operation = context, comm, operation
        self._dropped = False
        self._owner: object = None
        self.win: MPI.Win | None = None
        self._free_dropped()
        crowded = Error(
            MPI.ERR_NO_MEM,
            f"{operation}: rank {MPI.COMM_WORLD.rank} has {MOST_WINDOWS} coarrays and exposed arrays, "
            "which is the limit; "
            "free some, or join small ones into one with an axis more",
        )
        agree(comm, operation, {}, crowded if len(_slots) >= MOST_WINDOWS else None)
        _slots[self] = None

    def open(self, owner: object, low: int, high: int) -> MPI.Win:
        """Expose the addresses from `low` to `high`. Collective, right after all the ranks have met."""
        self._owner = owner
        memory = MPI.buffer.fromaddress(low, high - low) if low < high else bytearray(8)
        _free_all_at_exit()
        with _without_false_alarm():
            self.win = MPI.Win.Create(memory, 1, comm=self._comm)
        self.win.Set_errhandler(MPI.ERRORS_RETURN)
        self.win.Lock_all(MPI.MODE_NOCHECK)
        return self.win

    def drop(self) -> None:
        """This rank has no more use for it, though others may still reach its memory. Local."""
        self._dropped = True
        if self.win is None:
            _slots.pop(self, None)

    def free(self) -> None:
        """Collective, right after all the ranks have met."""
        _slots.pop(self, None)
        if self.win:
            self.win.Unlock_all()
            self.win.Free()
        self._owner = None

    def free_at_exit(self) -> None:
        meeting = NativeOperation(self._comm.Ibarrier(), "exit waiting for the other ranks of a window")
        while meeting:
            with suppress(TimeoutError):  # a rank may run on for as long as it likes after the others end
                meeting.Wait()
        self.free()

    def _free_dropped(self) -> None:
        """Free the windows of this communicator that every rank has dropped."""
        if len(_slots) >= MOST_WINDOWS:
            gc.collect()
        ours = [slot for slot in list(_slots) if slot.win and slot._comm is self._comm]
        dropped = {place for place, slot in enumerate(ours) if slot._dropped}
        description = f"{self._operation} waiting for all of its {self._comm.size} ranks to call it"
        for place in sorted(dropped.intersection(*gather_objects(self._comm, dropped, description))):
            ours[place].free()


def sync_windows() -> None:
    """Order this rank's own loads and stores with what other ranks do to its memory. Local."""
    _core.memory_fence()
    for slot in list(_slots):
        if slot.win:
            slot.win.Sync()


@cache
def _free_all_at_exit() -> None:
    def free_all() -> None:
        for slot in list(_slots):
            if slot.win:
                slot.free_at_exit()

    before_shutdown(free_all)


@contextmanager
def _without_false_alarm() -> Iterator[None]:
    """Open MPI 5 prints an "Error" for each window that it makes without UCX. Pass on all other output."""
    with ExitStack() as stack:
        if IS_OPEN_MPI and sys.stderr is not None:
            with suppress(OSError):
                stack.enter_context(_filtered_stderr())
        yield


@contextmanager
def _filtered_stderr() -> Iterator[None]:
    with tempfile.TemporaryFile() as held, open(os.dup(2), "wb") as real:
        os.dup2(held.fileno(), 2)
        try:
            yield
        finally:
            os.dup2(real.fileno(), 2)
            held.seek(0)
            real.writelines(line for line in held if line.strip() and _FALSE_ALARM not in line)

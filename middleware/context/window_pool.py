"""The life of MPI windows, which are scarce, and which only all their ranks together can free."""

import gc
from collections import Counter
from contextlib import suppress
from functools import cache

from mpi4py import MPI

from ..binding import _core
from ..compat.windows import create_window
from ..requests.engine import engine
from ..requests.errors import Error
from ..requests.shutdown import Stage, at_shutdown, stay_until
from .agreement import agree, gather_objects

# MPICH has 2048 communicators and windows in all, and the program needs some too. The limit also holds where
# no MPI window is needed, so that a program that runs on one host runs on several.
MOST_WINDOWS = 500


class Slot:
    """A place among the windows of this process. Making one is collective over `comm`.

    `context` owns `comm`, on which the ranks meet at exit, so the slot keeps it.
    """

    def __init__(self, context: object, comm: MPI.Intracomm, operation: str) -> None:
        self._context, self._comm, self._size = context, comm, comm.size
        self._name, self._dropped = b"", False
        self._owner: object = None
        self.win: MPI.Win | None = None
        if len(engine.window_slots) >= MOST_WINDOWS:
            gc.collect()
        free_dropped_windows(comm, operation)
        crowded = Error(
            MPI.ERR_NO_MEM,
            f"{operation}: rank {engine.world_rank} has {MOST_WINDOWS} coarrays and exposed arrays, "
            "which is the limit; "
            "free some, or join small ones into one with an axis more",
        )
        agree(comm, operation, {}, crowded if len(engine.window_slots) >= MOST_WINDOWS else None)
        engine.window_slots[self] = None

    def open(self, name: bytes, owner: object, low: int, high: int) -> MPI.Win:
        """Expose the addresses from `low` to `high`. Collective, right after all the ranks have met.

        They all give the same `name`, which no other window has.
        """
        memory = MPI.buffer.fromaddress(low, high - low) if low < high else bytearray(8)
        _free_all_at_exit()
        self.win = create_window(memory, self._comm)
        self._name, self._owner = name, owner
        self.win.Set_errhandler(MPI.ERRORS_RETURN)
        self.win.Lock_all(MPI.MODE_NOCHECK)
        return self.win

    def drop(self) -> None:
        """This rank has no more use for it, though others may still reach its memory. Local."""
        self._dropped = True
        if self.win is None:
            engine.window_slots.pop(self, None)

    def free(self) -> None:
        """Collective, right after all the ranks have met."""
        with suppress(KeyError):  # another thread has taken it
            del engine.window_slots[self]
            if self.win:
                self.win.Unlock_all()
                self.win.Free()
            self._owner = self._context = None

    def free_at_exit(self) -> None:
        stay_until(self._comm.Ibarrier().Test, "exit waiting for the other ranks of a window")
        self.free()


def free_dropped_windows(comm: MPI.Intracomm, operation: str) -> None:
    """Free each window whose ranks are all in `comm` and have all dropped it. Collective over `comm`.

    The window may be of any communicator: its own may be freed, and never see another call.
    """
    dropped = {slot._name: slot for slot in list(engine.window_slots) if slot.win and slot._dropped}
    description = f"{operation} waiting for all of its {comm.size} ranks to call it"
    votes = Counter(name for names in gather_objects(comm, list(dropped), description) for name in names)
    for name, slot in sorted(dropped.items()):
        if votes[name] == slot._size:
            slot.free()


def sync_windows() -> None:
    """Order this rank's own loads and stores with what other ranks do to its memory. Local."""
    _core.memory_fence()
    for slot in list(engine.window_slots):
        if slot.win:
            slot.win.Sync()


@cache
def _free_all_at_exit() -> None:
    def free_all() -> None:
        for slot in list(engine.window_slots):
            if slot.win:
                slot.free_at_exit()

    at_shutdown(Stage.FREE_WINDOWS, free_all)

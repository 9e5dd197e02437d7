"""MPI's own room for buffered sends. We fill it for those that bypass us, as on a plain communicator."""

import resource
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import numpy as np
from mpi4py import MPI

from .overlong_messages import LARGEST_SILENT_CUT
from .world import world

SMALLEST_ROOM = 8 * MPI.BSEND_OVERHEAD  # once MPICH has refused a tiny buffer, it refuses all
LARGEST_ROOM = 2**31 - 1  # of an MPI without the large-count calls
ROOM_FOR_AUTOMATIC = 1 << 30  # where MPI has no automatic buffer. Pages that go unused cost nothing

_attach_to_process = MPI.Attach_buffer
_yardstick = _same_yardstick = object()  # has two names, as that function has if nobody imported it


class NativeRoom:
    """A buffer of ours in the place of a communicator, or else of the process, unless that is taken."""

    def __init__(self, comm: MPI.Comm | None) -> None:
        self._owner: Any = MPI if comm is None else MPI.Comm(comm)
        self._buffer: Any = None

    def open(self, capacity: float) -> None:
        # A communicator's room hides the process's, which may be the program's own and larger.
        if (capacity == float("inf") or self._owner is not MPI) and self._offer(MPI.BUFFER_AUTOMATIC):
            return
        if capacity == float("inf"):
            limit = resource.getrlimit(resource.RLIMIT_AS)[0]
            capacity = ROOM_FOR_AUTOMATIC if limit < 0 else min(ROOM_FOR_AUTOMATIC, limit // 32)
        with suppress(MemoryError):
            self._offer(np.empty(int(min(max(capacity, SMALLEST_ROOM), LARGEST_ROOM)), np.uint8))

    def close(self) -> None:
        """Returns once its messages have left."""
        if self._buffer is None:
            return
        self._buffer = None
        if self._owner is MPI and MPI.Attach_buffer == self._make_way:
            MPI.Attach_buffer = _attach_to_process
        with self._may_fail():  # the program has detached it
            self._owner.Detach_buffer()

    def flush(self) -> None:
        """By detaching, as Open MPI has no other call for it."""
        if (buffer := self._buffer) is not None:
            self.close()
            self._offer(buffer)

    def iflush(self) -> MPI.Request:
        if self._buffer is not None:
            with self._may_fail():
                request: MPI.Request = self._owner.Iflush_buffer()
                return request
        return MPI.Request()

    def _offer(self, buffer: Any) -> bool:
        # Without COMM_SELF, a place that is taken would be a fatal error.
        if self._owner is MPI and (world.session or _program_holds_attach()):
            return False
        with self._may_fail():
            (_attach_to_process if self._owner is MPI else self._owner.Attach_buffer)(buffer)
            self._buffer = buffer
            if self._owner is MPI and MPI.Attach_buffer is _attach_to_process:
                MPI.Attach_buffer = self._make_way
        return self._buffer is not None

    @contextmanager
    def _may_fail(self) -> Iterator[None]:
        """Ignores errors, also in a program that has made them fatal."""
        with ExitStack() as stack, suppress(MPI.Exception, NotImplementedError):
            for comm in (MPI.COMM_SELF, MPI.COMM_WORLD) if self._owner is MPI else (self._owner,):
                handler = comm.Get_errhandler()
                stack.callback(handler.Free)
                stack.callback(comm.Set_errhandler, handler)
                comm.Set_errhandler(MPI.ERRORS_RETURN)
            yield

    def _make_way(self, buf: Any) -> None:
        """Stands in for `MPI.Attach_buffer` meanwhile, since the program may yet attach one of its own."""
        self.close()
        _attach_to_process(buf)


def _program_holds_attach() -> bool:
    """As after `from mpi4py.MPI import Attach_buffer`. We could not make way for a call by that name."""
    holders, usual = map(sys.getrefcount, (_attach_to_process, _yardstick))
    return holders % (sys.maxsize // 8) > usual  # free-threaded Python adds that much to a function's count


def rehearse_bsend(alone: MPI.Intracomm, spec: Any, nbytes: int, scratch: Any) -> None:
    """Fail where it does no harm: Open MPI delivers nothing more to the peer of a `Bsend` that failed.

    `alone` has only this rank, and `scratch` can receive `spec`, which is `nbytes` long.
    """
    if nbytes > LARGEST_SILENT_CUT:
        alone.Bsend(spec, 0)
        alone.Recv(scratch, 0)
        return
    # A small message bypasses the buffer, even if there is none. MPI can only be asked by attaching another,
    # since detaching would wait for the receivers.
    try:
        MPI.Attach_buffer(bytearray(SMALLEST_ROOM))
    except MPI.Exception:
        return
    MPI.Detach_buffer()
    raise MPI.Exception(MPI.ERR_BUFFER)

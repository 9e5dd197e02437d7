"""Room in MPI itself for the buffered sends that bypass us: those of `pkl5`, or on a plain communicator."""

import resource
from contextlib import suppress
from typing import Any

import numpy as np
from mpi4py import MPI

LARGEST_ROOM = 2**31 - 1  # of an MPI without the large-count calls
ROOM_FOR_AUTOMATIC = 1 << 30  # where MPI has no automatic buffer. Pages that go unused cost nothing

_attach_to_process = MPI.Attach_buffer


class NativeRoom:
    """A buffer of ours in the place of a communicator, or else of the process, unless that is taken."""

    def __init__(self, comm: MPI.Comm | None) -> None:
        self._owner: Any = MPI if comm is None else MPI.Comm(comm)
        self._attach = _attach_to_process if comm is None else self._owner.Attach_buffer
        self._buffer: Any = None

    def open(self, capacity: float) -> None:
        if capacity == float("inf"):
            if self._offer(MPI.BUFFER_AUTOMATIC):
                return
            limit = resource.getrlimit(resource.RLIMIT_AS)[0]
            capacity = ROOM_FOR_AUTOMATIC if limit < 0 else min(ROOM_FOR_AUTOMATIC, limit // 32)
        with suppress(MemoryError):
            self._offer(np.empty(int(min(capacity, LARGEST_ROOM)), np.uint8))

    def close(self) -> None:
        """Returns once its messages have left."""
        if self._buffer is None:
            return
        self._buffer = None
        if self._owner is MPI and MPI.Attach_buffer == self._make_way:
            MPI.Attach_buffer = _attach_to_process
        with suppress(MPI.Exception):  # the program has detached it
            self._owner.Detach_buffer()

    def flush(self) -> None:
        """By detaching, as Open MPI has no other call for it."""
        if (buffer := self._buffer) is not None:
            self.close()
            self._offer(buffer)

    def iflush(self) -> MPI.Request:
        with suppress(MPI.Exception, NotImplementedError):
            if self._buffer is not None:
                request: MPI.Request = self._owner.Iflush_buffer()
                return request
        return MPI.Request()

    def _offer(self, buffer: Any) -> bool:
        try:
            self._attach(buffer)
        except (MPI.Exception, NotImplementedError):
            return False
        self._buffer = buffer
        if self._owner is MPI and MPI.Attach_buffer is _attach_to_process:
            MPI.Attach_buffer = self._make_way
        return True

    def _make_way(self, buf: Any) -> None:
        """Stands in for `MPI.Attach_buffer` meanwhile, since the program may yet attach one of its own."""
        self.close()
        _attach_to_process(buf)

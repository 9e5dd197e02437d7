"""An ordered stream of notes to and from one rank. A note is a few integers and perhaps some bytes."""

import struct
import threading
from collections import deque
from collections.abc import Iterable, Sequence

import numpy as np
from mpi4py import MPI

from . import background

NOTE_TAG = 0

Note = tuple[tuple[int, ...], memoryview]


class Wire:
    """Notes are copies, so their sender never has to wait until they are read."""

    def __init__(self, comm: MPI.Intracomm, peer: int) -> None:
        self.comm, self.peer = comm, peer
        self.error: MPI.Exception | None = None  # of a send, such as one to a failed rank
        self.leaving: deque[tuple[MPI.Request, bytes]] = deque()
        self._reaping = threading.Lock()
        self.arriving: list[tuple[MPI.Request, memoryview]] = []  # at most one
        self._status = MPI.Status()

    def send(self, words: Sequence[int], payload: Iterable[memoryview] = ()) -> None:
        """Safe from any thread."""
        note = b"".join([struct.pack(f"{len(words) + 1}q", len(words), *words), *payload])
        try:
            self.leaving.append((self.comm.Isend((note, MPI.BYTE), self.peer, NOTE_TAG), note))
        except MPI.Exception as error:
            self.error = error
        if self.reap():
            background.watch(self.reap)

    def reap(self) -> bool:
        """Advance the notes on their way out, and say whether any are left. Safe from any thread."""
        if self._reaping.acquire(blocking=False):
            try:
                while self.leaving and self.leaving[0][0].Test():
                    self.leaving.popleft()
            except MPI.Exception as error:
                self.error = error
                self.leaving.popleft()
            finally:
                self._reaping.release()
        return bool(self.leaving)

    def receive(self) -> Note | None:
        """The next note, if it is here. For one thread at a time."""
        if not self.arriving:
            message = self.comm.Improbe(self.peer, NOTE_TAG, self._status)
            if message is None:
                return None
            note = np.empty(self._status.count, np.uint8).data
            self.arriving.append((message.Irecv((note, MPI.BYTE)), note))
        request, note = self.arriving[0]
        if not request.Test():
            return None
        self.arriving.clear()
        (length,) = struct.unpack_from("q", note)
        return struct.unpack_from(f"{length}q", note, 8), note[8 * (length + 1) :]

    def abandon(self) -> None:
        """Give up the handles as MPI ends. It may still touch the notes, so they stay."""
        for request, _ in [*self.leaving, *self.arriving]:
            request.free()

"""The kinds of control message, and the queues of those to and from one rank."""

import struct
import threading
from collections import deque
from collections.abc import Iterable, Sequence
from contextlib import suppress
from enum import IntEnum, unique
from typing import Any, NamedTuple, Protocol

from mpi4py import MPI

from ..binding import _core
from .tags import CONTROL_TAG


@unique
class Kind(IntEnum):
    POST = 0
    SYNC = 1
    BARRIER = 2
    COMPARISON = 3
    MANIFEST = 4
    ADJOINT = 5  # one for which no tag was left
    PARTITIONED = 6
    ASK = 7  # only makes the sender a peer, who will be told when this rank leaves
    LEAVING = 8
    GOODBYE = 9  # then, for each set of nodes, its digest and how many collective calls the sender began
    PROFILE = 10
    ROUND = 11  # of a nonblocking collective call with derivatives
    GREETING = 12  # the sender uses a framework's sendrecv with this tag
    PROBE = 13  # for a deadlock


class ControlMessage(NamedTuple):
    sender: int
    words: tuple[int, ...]
    payload: memoryview


class Listener(Protocol):
    """Reads a peer's PARTITIONED messages as they arrive."""

    def read(self, message: ControlMessage) -> None: ...

    def close_all(self) -> None:
        """This rank is about to leave."""


class Peer:
    """The messages to and from one rank, which keep their order."""

    def __init__(self, comm: MPI.Intracomm, rank: int) -> None:
        self.comm, self.rank = comm, rank
        self.listener: Listener | None = None
        self.error: MPI.Exception | None = None  # of a message under way, such as one to a failed rank
        self.outgoing: deque[tuple[MPI.Request, bytes]] = deque()
        self.incoming: deque[tuple[MPI.Request, memoryview]] = deque()
        self.is_leaving = self.knows_we_leave = self.is_misread = False
        self.our_goodbye: tuple[MPI.Request, bytes] | None = None
        self.gone_at: float | None = None  # shortly after its goodbye
        self.calls_begun: dict[int, int] = {}
        self._testing = threading.RLock()

    def send(self, kind: Kind, words: Sequence[int], payload: Iterable[Any] = ()) -> bool:
        """Send a copy of `words` and the buffers of `payload`; then as `advance`. Safe from any thread."""
        data = _encode(kind, words, payload)
        sends = map(self.comm.Isend, [(data, MPI.BYTE)], [self.rank], [CONTROL_TAG])
        self.outgoing.extend(zip(sends, [data], strict=True))  # one call, which no signal splits
        return self.advance()

    def advance(self) -> bool:
        """Test the messages on their way out, and say whether any are left. Safe from any thread."""
        with self._testing:
            try:
                while self.outgoing and self.outgoing[0][0].Test():
                    self.outgoing.popleft()
            except MPI.Exception as error:
                self.error = error
                self.outgoing.popleft()
        return bool(self.outgoing)

    def say_goodbye(self, words: Sequence[int]) -> None:
        """The send is synchronous, so that its end proves that all earlier messages have been matched."""
        data = _encode(Kind.GOODBYE, words)
        self.our_goodbye = self.comm.Issend((data, MPI.BYTE), self.rank, CONTROL_TAG), data

    def has_parted(self) -> bool:
        return bool(not self.advance() and self.gone_at and self.our_goodbye and self.our_goodbye[0].Test())

    def abandon(self) -> None:
        """MPI may still touch unfinished messages, and Open MPI aborts if one is freed and then fails."""
        for message in filter(None, [*self.outgoing, *self.incoming, self.our_goodbye]):
            with suppress(MPI.Exception):
                if not message[0].Test():
                    _core.keep_forever(message)


def _encode(kind: Kind, words: Sequence[int], payload: Iterable[Any] = ()) -> bytes:
    return b"".join([struct.pack(f"{len(words) + 2}q", kind, len(words), *words), *payload])

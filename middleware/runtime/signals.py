"""Small notifications between ranks, kept until they are taken."""

from collections import defaultdict, deque
from collections.abc import Callable, Container, Iterator, Sequence
from contextlib import suppress
from enum import IntEnum
from functools import partial

import numpy as np
from mpi4py import MPI

from .comparisons import Comparer
from .context import Context, duplicate
from .lifetime import on_drop
from .waiting import NativeOperation

TAG = 0  # the comparer has another


class Kind(IntEnum):
    POST = 0
    SYNC = 1
    BARRIER = 2


Inbox = dict[int, deque[tuple[int, int]]]


class Signals:
    """A context's service. Making it is collective; all else is local."""

    def __init__(self, context: Context) -> None:
        self._comm = context.own(duplicate(context.comm))
        self._inbox: Inbox = defaultdict(deque)
        self.comparer = Comparer(self._comm)
        self.comparer.enrol(context.comm, range(context.size))
        # MPI would hand what nobody took to the next communicator with this one's number.
        on_drop(self, partial(_discard_all, self._comm))

    def send(self, rank: int, kind: Kind, tag: int = 0) -> None:
        native = self._comm.Isend(np.array([kind, tag], np.int64), rank, TAG)
        NativeOperation(native, f"a notification waiting for rank {rank} to receive it").Free()

    def take(self, kind: Kind, ranks: Container[int] | None, tag: int | None = 0) -> tuple[int, int] | None:
        """The sender and tag of the oldest notification that matches. None matches any."""
        _receive_all(self._comm, self._inbox)
        waiting = self._inbox[kind]
        for place, (sender, found) in enumerate(waiting):
            if (ranks is None or sender in ranks) and tag in (None, found):
                del waiting[place]
                return sender, found
        return None

    def barrier(self, ranks: Sequence[int], tag: int) -> Iterator[Callable[[], object]]:
        """Conditions to await in turn. Unlike MPI's, barriers with different tags start in any order."""
        me, distance = ranks.index(self._comm.rank), 1
        while distance < len(ranks):
            self.send(ranks[(me + distance) % len(ranks)], Kind.BARRIER, tag)
            yield partial(self.take, Kind.BARRIER, (ranks[me - distance],), tag)
            distance *= 2


def _discard_all(comm: MPI.Intracomm) -> None:
    status = MPI.Status()
    with suppress(MPI.Exception):  # a rank has failed
        while comm and (message := comm.Improbe(status=status)) is not None:
            message.Recv(bytearray(status.count))


def _receive_all(comm: MPI.Intracomm, inbox: Inbox) -> None:
    status = MPI.Status()
    while comm and (message := comm.Improbe(MPI.ANY_SOURCE, TAG, status)) is not None:
        words = np.empty(2, np.int64)
        message.Recv(words)
        inbox[int(words[0])].append((status.source, int(words[1])))

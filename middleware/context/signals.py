"""Small notifications between ranks, kept until they are taken; and word of ranks that have exited."""

import time
from collections import defaultdict, deque
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from contextlib import suppress
from enum import IntEnum
from functools import partial

import numpy as np
from mpi4py import MPI

from ..binding import _core
from ..requests.composite import Composite, each_of
from ..requests.diagnosis import name_ranks
from ..requests.errors import Error
from ..requests.failures import SURVIVABLE, failed_ranks, revoke
from ..requests.lifetime import Stage, at_shutdown, on_drop, stay_until
from ..requests.native import NativeOperation
from .agreement import digest
from .comparisons import Comparer
from .context import Context, duplicate
from .interrupts import Turns, turns_of
from .reclaiming import retirements

TAG = 0  # the comparer has another
MOST_RANKS_ASKED = 64
SECONDS_FOR_STRAGGLERS = 0.5  # that a rank sent before its goodbye, but on another communicator


class Kind(IntEnum):
    """The first word of a message."""

    POST = 0
    SYNC = 1
    BARRIER = 2
    ASK = 3  # "tell me when you leave"
    GOODBYE = 4  # then, for each set of nodes, its digest and how many collective calls the sender began


class Signals:
    """A context's service. Making it is collective; all else is local."""

    def __init__(self, context: Context) -> None:
        self._line = line = _Line(duplicate(context.comm))
        context.lifeline.tie(partial(revoke, [line.comm]))
        self.comparer = Comparer(line.comm, line.require_present)
        self.require_present = line.require_present
        self.enrol(context.comm, range(context.size))
        _lines.add(line)
        on_drop(self, partial(_unused.append, line))

    def enrol(self, comm: MPI.Intracomm, ranks: Sequence[int]) -> None:
        """Look after the collective calls on `comm`, a communicator of `ranks`."""
        self.comparer.enrol(comm, ranks)
        key = digest(list(ranks))
        self._line.turns[key] = turns = turns_of(comm)
        turns.check_peers = partial(self._line.check_members, ranks, key)

    def send(self, rank: int, kind: Kind, tag: int = 0) -> None:
        self._line.send(rank, kind, tag)

    def take(self, kind: Kind, ranks: Container[int] | None, tag: int | None = 0) -> tuple[int, int] | None:
        """The sender and tag of the oldest notification that matches. None matches any."""
        self._line.receive_all()
        waiting = self._line.inbox[kind]
        for place, (sender, found) in enumerate(waiting):
            if (ranks is None or sender in ranks) and tag in (None, found):
                del waiting[place]
                return sender, found
        return None

    def barrier(self, ranks: Sequence[int], tag: int) -> Iterator[Callable[[], object]]:
        """Conditions to await in turn. Unlike MPI's, barriers with different tags start in any order."""
        me, distance = ranks.index(self._line.comm.rank), 1
        while distance < len(ranks):
            self.send(ranks[(me + distance) % len(ranks)], Kind.BARRIER, tag)
            yield partial(self.take, Kind.BARRIER, (ranks[me - distance],), tag)
            distance *= 2


def _refuse_to_wait(gone: list[int], subject: object) -> None:
    if gone:
        raise Error(
            MPI.ERR_REQUEST,
            f"{subject}: {name_ranks(gone)} exited without making this call. Let every rank reach it, or end "
            "the job with an exception or comm.Abort() where it now calls sys.exit",
        )


class _Line:
    """The communicator of a `Signals`. It outlives that until all ranks have left it and it is drained."""

    def __init__(self, comm: MPI.Intracomm) -> None:
        self.comm = comm
        self.inbox: dict[int, deque[tuple[int, int]]] = defaultdict(deque)
        self.turns: dict[int, Turns] = {}
        self._asked: set[int] = set()
        self._goodbyes: dict[int, tuple[float, dict[int, int]]] = {}
        self._meeting: MPI.Request | None = None

    def send(self, rank: int, *words: int) -> None:
        native = self.comm.Isend(np.array(words, np.int64), rank, TAG)
        NativeOperation(native, f"a notification waiting for rank {rank} to receive it").Free()

    def receive_all(self) -> None:
        status = MPI.Status()
        while self.comm and (message := self.comm.Improbe(MPI.ANY_SOURCE, TAG, status)) is not None:
            message.Recv(received := np.empty(status.count // 8, np.int64))
            kind, *words = received.tolist()
            if kind == Kind.GOODBYE:
                begun = dict(zip(words[::2], words[1::2], strict=True))
                self._goodbyes[status.source] = time.monotonic() + SECONDS_FOR_STRAGGLERS, begun
            else:
                self.inbox[kind].append((status.source, words[0]))

    def gone_among(self, ranks: Iterable[int]) -> list[int]:
        """A rank says goodbye only to those that have asked, so that an exit costs little on many ranks."""
        others = set(ranks) - {self.comm.rank}
        with suppress(MPI.Exception):  # a failed rank is reported by the wait itself
            for rank in others - self._asked:
                self.send(rank, Kind.ASK, 0)
                self._asked.add(rank)
            self.receive_all()
        return [rank for rank in others & self._goodbyes.keys() if time.monotonic() > self._goodbyes[rank][0]]

    def require_present(self, ranks: Iterable[int], subject: object) -> None:
        """For a wait that stands still: raise if one of the `ranks` that it needs has exited."""
        _refuse_to_wait(self.gone_among(ranks), subject)

    def check_members(self, ranks: Sequence[int], key: int, number: int, subject: object) -> None:
        """A rank may leave a collective call before the others, but not before it has begun it."""
        me = ranks.index(self.comm.rank)
        gone = self.gone_among(ranks[me - k] for k in range(1, min(len(ranks), MOST_RANKS_ASKED)))
        _refuse_to_wait([rank for rank in gone if self._goodbyes[rank][1].get(key, 0) <= number], subject)

    def leave(self) -> bool:
        """Take a step towards leaving, without waiting. True once the communicator is freed.

        A rank joins the meeting when its questions are answered, and answers others until the meeting ends.
        """
        with suppress(MPI.Exception):  # a rank has failed, so there is no meeting
            if not self.comm:
                return True
            self.receive_all()
            self._say_goodbye()
            if self._meeting is None and self._asked <= self._goodbyes.keys():
                self._meeting = self.comm.Ibarrier()
            if self._meeting is None and self._has_broken_down():
                raise MPI.Exception(MPI.ERR_OTHER)
            if self._meeting is None or not self._meeting.Test():
                return False
            # MPI would hand what nobody took to the next communicator with this one's number.
            while (message := self.comm.Improbe(status=(status := MPI.Status()))) is not None:
                message.Recv(bytearray(status.count))
        self.comm.free()
        return True

    def _has_broken_down(self) -> bool:
        return SURVIVABLE and (self.comm.Is_revoked() or bool(failed_ranks(self.comm)))

    def _say_goodbye(self) -> None:
        """But not to a rank whose data is still on its way from or to this one."""
        if askers := self.inbox.pop(Kind.ASK, None):
            exchanges = [each for each in _core.in_flight() if isinstance(each, _core.Exchange)]
            busy = {rank for exchange in exchanges for rank in exchange._awaited()}
            begun = [word for key, turns in self.turns.items() for word in (key, turns.begun)]
            for asker, _ in askers:
                if asker in busy:
                    self.inbox[Kind.ASK].append((asker, 0))
                else:
                    self.send(asker, Kind.GOODBYE, *begun)


_lines: set[_Line] = set()
_unused: list[_Line] = []


def _retire_unused() -> None:
    for _ in range(len(_unused)):
        line = _unused.pop(0)
        (_lines.discard if line.leave() else _unused.append)(line)


def _have_all_left() -> bool:
    _lines.difference_update([line for line in list(_lines) if line.leave()])
    return not _lines


def _begin_to_leave() -> None:
    """Every wait of the later stages then answers the ranks that ask."""
    leaving = Composite(each_of([_have_all_left]), "exit waiting for the other ranks").begin()
    leaving._drive()
    began = time.monotonic()

    def has_ended() -> bool:
        if time.monotonic() > began + 1 and len(_core.in_flight()) == 1:
            time.sleep(0.002)  # nothing else is moving, so leave the core to the ranks that are at work
        return leaving.is_over()

    at_shutdown(Stage.MEET, partial(stay_until, has_ended, leaving))
    leaving.Free()


retirements.append(_retire_unused)
at_shutdown(Stage.SAY_GOODBYE, _begin_to_leave)

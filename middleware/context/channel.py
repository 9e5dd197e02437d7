"""A context's control messages: sent without waiting, sorted by kind as they arrive, and all read at the end.

A rank leaves a channel when it exits, or has no more use for the context:

1. It tells each *peer*, a rank that it has written to or heard from, that it is LEAVING, and then GOODBYE.
2. Once its goodbyes are received and answered, it joins a meeting of all ranks. It still answers new peers.
3. When the meeting ends, all control messages are read, and no rank sends any more. So the communicator and
   its siblings are drained and freed.
"""

import struct
import threading
import time
from collections import defaultdict, deque
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import partial

import numpy as np
from mpi4py import MPI

from ..binding import _core
from ..compat.world import free
from ..requests.composite import Composite, each_of
from ..requests.diagnosis import name_ranks
from ..requests.engine import engine
from ..requests.errors import Error
from ..requests.failures import SURVIVABLE, failed_ranks
from ..requests.shutdown import Stage, at_shutdown, stay_until
from .interrupts import Turns
from .peer import ControlMessage, Kind, Listener, Peer
from .tags import CONTROL_TAG, MEETING_TAG
from .unread import drain_and_free

LARGE_MESSAGE = 4 << 20
MOST_RANKS_ASKED = 64
SECONDS_FOR_STRAGGLERS = 0.5  # data that a rank sent before its goodbye, but by another way
NOTHING = (None, 0, MPI.BYTE)
_MISREAD = "a signal broke off the reading of a message from rank {}; end the job"
Turn = tuple[int, int]
"""A collective call: the key of its turns, and its number."""


class Channel:
    """It outlives its context until all ranks have left it. All its calls are local."""

    def __init__(self, comm: MPI.Intracomm) -> None:
        self.comm, self.lock = comm, threading.RLock()
        self.inbox: dict[int, deque[ControlMessage]] = defaultdict(deque)
        self.is_wrapped = False
        """By a `Comm`, whose sends may need this rank's full attention while it waits to exit."""
        self.is_spoiled = False
        """A data message may never be received, so the communicator must not be freed before exit."""
        self.siblings: list[MPI.Intracomm] = []
        """The context's other communicators, on which a rank may send until it has left the channel."""
        self.stands_still: Callable[[Sequence[int], Turn | None, object], None] = lambda *_: None
        """Told again and again of the ranks that such a wait needs, of its turn and of its subject."""
        self._peers: dict[int, Peer] = {}
        self._receiving: set[Peer] = set()
        self._status = MPI.Status()
        self._turns: dict[int, Turns] = {}
        self._meeting: list[MPI.Request] = []
        self._meeting_distance = 1
        self._has_left = False
        engine.channels.add(self)

    def peer(self, rank: int) -> Peer:
        return self._peers.get(rank) or self._peers.setdefault(rank, Peer(self.comm, rank))

    def send(self, rank: int, kind: Kind, label: int = 0, payload: bytes = b"") -> None:
        self.peer(rank).send(kind, (label,), (payload,))

    def receive(self, source: int = MPI.ANY_SOURCE) -> None:
        """Sort what has come. Only a named `source` can still be heard after another rank has failed."""
        with self.lock:
            if self._has_left:
                return
            if self._receiving and source in [self._sort_arrived(peer) for peer in list(self._receiving)]:
                return  # let the reader copy a large message out before the next piles up
            while self.comm.Iprobe(source, CONTROL_TAG, self._status):
                peer, data = self.peer(self._status.source), np.empty(self._status.count, np.uint8).data
                self._receiving.add(peer)
                receives = map(self.comm.Irecv, [(data, MPI.BYTE)], [peer.rank], [CONTROL_TAG])
                peer.incoming.extend(zip(receives, [data], strict=True))  # one call, which no signal splits
                self._sort_arrived(peer)
                if len(data) >= LARGE_MESSAGE:
                    return

    def _sort_arrived(self, peer: Peer) -> int:
        """Returns the peer's rank."""
        try:
            while peer.incoming and peer.incoming[0][0].Test():
                self._sort(peer, peer.incoming[0][1])
                del peer.incoming[0]  # only now, so that a message that a signal broke off is sorted again
        except MPI.Exception as error:
            peer.error = error
            peer.incoming.clear()
        if not peer.incoming:
            self._receiving.remove(peer)
        return peer.rank

    def _sort(self, peer: Peer, data: memoryview) -> None:
        kind, count = struct.unpack_from("2q", data)
        words = struct.unpack_from(f"{count}q", data, 16)
        message = ControlMessage(peer.rank, words, data[16 + 8 * count :])
        if kind == Kind.LEAVING:
            peer.is_leaving = True
        elif kind == Kind.GOODBYE:
            peer.calls_begun = dict(zip(words[::2], words[1::2], strict=True))
            peer.gone_at = time.monotonic() + SECONDS_FOR_STRAGGLERS
        elif kind == Kind.PARTITIONED and (peer.is_leaving or peer.is_misread):
            pass  # a late piece of a transfer that it has closed
        elif kind == Kind.PARTITIONED and peer.listener:
            try:
                peer.listener.read(message)
            except BaseException:
                peer.is_misread, peer.error = True, Error(MPI.ERR_OTHER, _MISREAD.format(peer.rank))
                raise
        else:
            self.inbox[kind] += [message]  # a signal could follow a call, but not this

    def take(self, kind: Kind, ranks: Container[int] | None, label: int | None = 0) -> ControlMessage | None:
        """The oldest message that matches, if one has come. None matches any rank or label."""
        with self.lock:
            self.receive()
            for place, message in enumerate(waiting := self.inbox[kind]):
                if (ranks is None or message.sender in ranks) and label in (None, message.words[0]):
                    del waiting[place]
                    return message
        return None

    def wait_for(
        self, kind: Kind, ranks: Container[int] | None, label: int | None, subject: object
    ) -> ControlMessage:
        """`take`, in our wait loop. A wait that is interrupted takes nothing."""
        taken: list[ControlMessage] = []

        def has_come() -> bool:
            taken.extend(filter(None, [self.take(kind, ranks, label)]))
            return bool(taken)

        try:
            _core.wait_until(has_come, subject)
        except BaseException:
            self.inbox[kind].extendleft(taken)
            raise
        return taken[0]

    def listen(self, rank: int, listener: Listener) -> None:
        """Give `listener` that rank's PARTITIONED messages, beginning with those that have come."""
        with self.lock:
            self.peer(rank).listener, waiting = listener, self.inbox.pop(Kind.PARTITIONED, ())
            for message in waiting:
                (listener.read if message.sender == rank else self.inbox[Kind.PARTITIONED].append)(message)

    def barrier(self, ranks: Sequence[int], label: int) -> Iterator[Callable[[], object]]:
        """Conditions to await in turn. Unlike MPI's, barriers with different labels start in any order."""
        me, distance = ranks.index(self.comm.rank), 1
        while distance < len(ranks):
            self.send(ranks[(me + distance) % len(ranks)], Kind.BARRIER, label)
            yield partial(self.take, Kind.BARRIER, (ranks[me - distance],), label)
            distance *= 2

    def require_present(self, ranks: Iterable[int], subject: object) -> None:
        """For a wait that stands still: raise if one of the `ranks` that it needs has exited."""
        _refuse_to_wait(self._gone_among(ranks := list(ranks)), subject)
        self.stands_still(ranks, None, subject)

    def watch(self, turns: Turns, ranks: Sequence[int], key: int) -> None:
        """Have the collective calls of `ranks` raise if one has exited. All of them give the same `key`."""
        self._turns[key] = turns
        turns.check_peers = partial(self._require_members, ranks, key)

    def _require_members(self, ranks: Sequence[int], key: int, number: int, subject: object) -> None:
        """A rank may leave a collective call before the others, but not before it has begun it."""
        me = ranks.index(self.comm.rank)
        gone = self._gone_among(ranks[me - k] for k in range(1, min(len(ranks), MOST_RANKS_ASKED)))
        _refuse_to_wait([peer for peer in gone if peer.calls_begun.get(key, 0) <= number], subject)
        self.stands_still(ranks, (key, number), subject)

    def has_begun(self, turn: Turn) -> bool:
        return turn[0] in self._turns and self._turns[turn[0]].begun > turn[1]

    def _gone_among(self, ranks: Iterable[int]) -> list[Peer]:
        others = set(ranks) - {self.comm.rank}
        with suppress(MPI.Exception):  # a failed rank is reported by the wait itself
            for rank in others - self._peers.keys():
                self.send(rank, Kind.ASK)
            self.receive()
        return [peer for peer in map(self.peer, others) if peer.gone_at and time.monotonic() > peer.gone_at]

    def leave(self) -> bool:
        """Take a step towards leaving, without waiting. True once no rank needs this one any more."""
        with self.lock:
            if not self._has_left and self._step_out():
                self._has_left = True
                for peer in self._peers.values():
                    peer.abandon()
        return self._has_left

    def _step_out(self) -> bool:
        with suppress(MPI.Exception):
            self.receive()
        peers = list(self._peers.values())
        self._say_goodbye([peer for peer in peers if not peer.our_goodbye])
        with suppress(MPI.Exception):
            if not (SURVIVABLE and (self.comm.Is_revoked() or failed_ranks(self.comm))):
                return bool(self._meeting or all(peer.has_parted() for peer in peers)) and self._meet()
        # A rank has failed, so there is no meeting; but the others may still await what we have sent.
        for peer in peers:
            with suppress(MPI.Exception):
                self.receive(peer.rank)
        return not any(peer.advance() and not (peer.is_leaving or peer.error) for peer in peers)

    def _say_goodbye(self, peers: list[Peer]) -> None:
        """But not yet to a rank that is at work, and whose data is on its way from or to this one."""
        exchanges = [each for each in _core.in_flight() if isinstance(each, _core.Exchange)] if peers else []
        busy = {rank for each in exchanges if each._context.channel is self for rank in each._awaited()}
        for peer in peers:
            with suppress(MPI.Exception):
                if not peer.knows_we_leave:
                    peer.knows_we_leave = True
                    if peer.listener:
                        peer.listener.close_all()
                    peer.send(Kind.LEAVING, ())
                if peer.is_leaving or peer.rank not in busy:
                    turns = self._turns.items()
                    peer.say_goodbye([word for key, each in turns for word in (key, each.begun)])

    def _meet(self) -> bool:
        """A barrier of plain messages: MPI's could match a collective call of a rank still at work."""
        comm = self.comm
        while MPI.Request.Testall(self._meeting):
            if (distance := self._meeting_distance) >= comm.size:
                return True
            self._meeting = [
                comm.Irecv(NOTHING, (comm.rank - distance) % comm.size, MEETING_TAG),
                comm.Isend(NOTHING, (comm.rank + distance) % comm.size, MEETING_TAG),
            ]
            self._meeting_distance *= 2
        return False

    def free_siblings(self) -> None:
        with self.lock:
            while self.siblings:
                drain_and_free(self.siblings.pop())

    def retire(self) -> None:
        """The context is gone. Safe in a finalizer."""
        engine.retiring_channels.append(self)


def _refuse_to_wait(gone: list[Peer], subject: object) -> None:
    if gone:
        raise Error(
            MPI.ERR_REQUEST,
            f"{subject}: {name_ranks(peer.rank for peer in gone)} exited without making this call. Let every "
            "rank reach it, or end the job with an exception or comm.Abort() where it now calls sys.exit",
        )


def free_retired_channels() -> None:
    """Take a step towards leaving each channel whose context is gone, and free those that all have left."""
    with suppress(IndexError):  # another thread may take the last
        for _ in range(len(engine.retiring_channels)):
            channel = engine.retiring_channels.popleft()
            if not channel.leave():
                engine.retiring_channels.append(channel)
                continue
            channel.free_siblings()
            if not channel.is_spoiled:
                engine.channels.discard(channel)
                drain_and_free(channel.comm)


def free_all_channels() -> None:
    while engine.channels:
        channel = engine.channels.pop()
        channel.free_siblings()
        free(channel.comm)


def _leave_all() -> None:
    """Every wait of the later stages then answers new peers, and keeps MPI moving the data that we owe."""
    staying, began = set(engine.channels), time.monotonic()

    def have_all_left() -> bool:
        staying.difference_update([channel for channel in list(staying) if channel.leave()])
        return not staying

    def has_ended() -> bool:
        is_quiet = len(_core.in_flight()) == 1 and not any(channel.is_wrapped for channel in list(staying))
        if is_quiet and time.monotonic() > began + 1:
            time.sleep(0.002)  # nothing else is moving, so leave the core to the ranks that are at work
        return leaving._is_over()

    leaving = Composite(each_of([have_all_left]), "exit waiting for the other ranks")._launch()
    leaving._drive()
    at_shutdown(Stage.MEET, partial(stay_until, has_ended, leaving))
    leaving.Free()


at_shutdown(Stage.SAY_GOODBYE, _leave_all)

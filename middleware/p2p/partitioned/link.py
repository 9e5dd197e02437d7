"""All the partitioned transfers between this rank and one other: matches them, and gives them tags."""

import time
from collections import deque
from collections.abc import Iterable, Sequence
from contextlib import suppress
from enum import IntEnum
from itertools import count

from mpi4py import MPI

from ...compat.world import free
from ...context.context import Context
from ...context.peer import ControlMessage, Kind
from ...context.tags import tag_ranges
from ...requests.errors import Error
from . import background
from .pairing import Pairing, Terms

SECONDS_FOR_TAGS = 0.1  # a message that frees some may be here before a probe shows it


class Topic(IntEnum):
    """The first word of a control message. The second is the serial of the side that wrote it."""

    HELLO = 0  # then the Terms
    PIECE = 1  # then the round, and where each run begins and ends; the payload is their bytes
    LANE = 2  # then the secret and the segment
    FREED = 3  # then the number of rounds it started


def link_to(context: Context, rank: int) -> "PeerLink":
    """`rank` is as the user names it: of the remote group, on an intercommunicator."""
    with context.channel.lock:
        link = context.channel.peer(context.peers[rank]).listener
        return link if isinstance(link, PeerLink) else PeerLink(context, rank)


class PeerLink:
    def __init__(self, context: Context, rank: int) -> None:
        self._channel, self._lock = context.channel, context.channel.lock
        self.peer = context.channel.peer(context.peers[rank])
        self._user_ranks = context.user_rank, rank
        self.dropped: deque[tuple[Pairing, int]] = deque()  # by finalizers, which must not take the lock
        self._tags = self._fresh_tags = tag_ranges(context.tag_ub).groups
        self._returned_tags: list[int] = []
        self._serials = count()
        self._open: set[Pairing] = set()
        self._unmatched: dict[tuple[bool, int], deque[Pairing]] = {}
        self._by_their_serial: dict[int, Pairing] = {}
        self._memory_in_doubt: list[object] = []
        context.channel.listen(self.peer.rank, self)

    @property
    def tags_left(self) -> int:
        return len(self._fresh_tags) + len(self._returned_tags)

    def open(self, terms: Terms, wanted_groups: int = 0) -> Pairing:
        """Begin the handshake for a new request. A sender's terms get their groups here."""
        with self._lock:
            with suppress(MPI.Exception):  # a failed rank is reported by the wait
                self.poll()
                deadline = time.monotonic() + SECONDS_FOR_TAGS
                while wanted_groups and not self.tags_left and time.monotonic() < deadline:
                    self.poll()
            if wanted_groups:
                terms = self._with_groups(terms, wanted_groups)
            pairing = self._match((terms.sends, terms.tag), "mine", terms)
            pairing.serial = next(self._serials)
            self._open.add(pairing)
            self.tell(pairing, Topic.HELLO, (*terms[:-1], *terms.group_tags))
            return pairing

    def _with_groups(self, terms: Terms, wanted: int) -> Terms:
        """Half of all tags are kept for requests that then get one each."""
        if not self.tags_left:
            raise Error(
                MPI.ERR_TAG,
                f"Psend_init: all {len(self._tags)} tags to that rank belong to live partitioned requests; "
                "free some, on both ranks",
            )
        groups = max(1, min(wanted, self.tags_left - len(self._tags) // 2))
        per_group = max(-(-terms.partitions // groups), terms.per_group)
        needed = -(-terms.partitions // per_group)
        reused = [self._returned_tags.pop() for _ in range(min(needed, len(self._returned_tags)))]
        fresh = self._fresh_tags[: needed - len(reused)]
        self._fresh_tags = self._fresh_tags[len(fresh) :]
        return terms._replace(per_group=per_group, group_tags=(*reused, *fresh))

    def tell(
        self, pairing: Pairing, topic: Topic, words: Sequence[int], payload: Iterable[memoryview] = ()
    ) -> None:
        """Safe from any thread. An error is kept for the waits."""
        try:
            if self.peer.send(Kind.PARTITIONED, (topic, pairing.serial, *words), payload):
                background.watch(self.peer.advance)
        except MPI.Exception as error:
            self.peer.error = error

    def poll(self) -> None:
        if self.dropped:
            self._close_dropped()
        if self.peer.outgoing:
            self.peer.advance()
        self._channel.receive(self.peer.rank)

    def failure(self, pairing: Pairing, round_number: int) -> Exception | None:
        """Why that round can never complete, as far as we know."""
        if pairing.error or self.peer.error:
            return pairing.error or self.peer.error
        if pairing.their_rounds is not None and round_number > pairing.their_rounds:
            reason = f"freed its partitioned request, or exited, after {pairing.their_rounds} rounds"
        elif self.peer.is_leaving and pairing.theirs is None:
            reason = "is done with this communicator, and made no matching partitioned request"
        else:
            return None
        return Error(
            MPI.ERR_REQUEST, f"rank {self._user_ranks[1]} {reason}, so round {round_number} cannot end"
        )

    def end_messages(self, pairing: Pairing, memory: object) -> None:
        if pairing.end_messages():
            self._memory_in_doubt.append(memory)

    def close(self, pairing: Pairing, rounds: int | None) -> None:
        """Our request is gone. It keeps its place in the matching order; its tags wait for the partner."""
        with self._lock:
            if pairing not in self._open:
                return
            self._open.remove(pairing)
            pairing.end_messages()
            while pairing.datatypes:
                free(pairing.datatypes.pop())
            pairing.pieces.clear()
            pairing.my_rounds = rounds or 0
            if rounds is not None:
                self.tell(pairing, Topic.FREED, (rounds,))
                self._recycle(pairing)

    def close_all(self) -> None:
        self._close_dropped()
        for pairing in list(self._open):
            request = pairing.request and pairing.request()
            self.close(pairing, None if request is None else request._round)

    def _close_dropped(self) -> None:
        with self._lock:
            while self.dropped:
                self.close(*self.dropped.popleft())

    def _match(self, key: tuple[bool, int], side: str, terms: Terms) -> Pairing:
        """The k-th init here meets the k-th there, so all that wait under one key lack the same side."""
        waiting = self._unmatched.setdefault(key, deque())
        if not waiting or getattr(waiting[0], side) is not None:
            waiting.append(pairing := Pairing())
        else:
            pairing = waiting.popleft()
            other = pairing.mine or pairing.theirs
            if other and other.nbytes != terms.nbytes:
                pairing.error = self._unequal_totals(key[0], terms, other)
            if not waiting:
                del self._unmatched[key]
        setattr(pairing, side, terms)
        return pairing

    def _unequal_totals(self, we_send: bool, one: Terms, other: Terms) -> Error:
        sender, receiver = (one, other) if one.sends else (other, one)
        source, dest = self._user_ranks if we_send else reversed(self._user_ranks)
        return Error(
            MPI.ERR_TRUNCATE,
            f"partitioned transfer with tag {one.tag}: rank {source} sends {sender.nbytes} bytes, but "
            f"rank {dest} receives {receiver.nbytes} bytes; give both sides the same total size",
        )

    def read(self, message: ControlMessage) -> None:
        _, words, payload = message
        topic, serial, rest = words[0], words[1], words[2:]
        if topic == Topic.HELLO:
            sends, tag, partitions, nbytes, host, per_group = rest[:6]
            terms = Terms(bool(sends), tag, partitions, nbytes, host, per_group, rest[6:])
            self._by_their_serial[serial] = self._match((not sends, tag), "theirs", terms)
            self._by_their_serial[serial].their_serial = serial
        elif topic == Topic.FREED:
            pairing = self._by_their_serial.pop(serial)
            pairing.their_rounds = rest[0]
            self._recycle(pairing)
        elif topic == Topic.LANE:
            self._by_their_serial[serial].lane = rest
        elif (pairing := self._by_their_serial[serial]).my_rounds is None and not pairing.error:
            pairing.pieces.append((rest, payload))

    def _recycle(self, pairing: Pairing) -> None:
        """Tags are free again once both sides are, and every message sent under them has been received."""
        if pairing.mine is None or pairing.my_rounds is None or pairing.their_rounds is None:
            return
        rounds = pairing.my_rounds, pairing.their_rounds
        sent, received = rounds if pairing.mine.sends else reversed(rounds)
        if sent > max(received, 1):
            self._channel.is_spoiled = True
        else:
            self._returned_tags += pairing.mine.group_tags

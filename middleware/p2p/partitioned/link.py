"""All the partitioned transfers between this rank and one other: matches them, and sorts their notes."""

import threading
import time
from collections import deque
from contextlib import suppress
from enum import IntEnum
from itertools import count

from mpi4py import MPI

from ...requests.errors import Error
from .pairing import Pairing, Terms
from .tags import Tags
from .wire import Wire

LARGEST_PIECE = 4 << 20
SECONDS_FOR_TAGS = 0.1  # a note that frees some may be here before a probe shows it


class Kind(IntEnum):
    """The first word of a note. The second is the serial of the side that wrote it."""

    HELLO = 0  # then the Terms
    PIECE = 1  # then the round, and where each run begins and ends; the payload is their bytes
    LANE = 2  # then the secret and the segment
    FREED = 3  # then the number of rounds it started
    BYE = 4  # the last note of this link


class Link:
    def __init__(self, comm: MPI.Intracomm, peer: int, tag_ub: int) -> None:
        self.wire, self.tags = Wire(comm, peer), Tags(tag_ub)
        self.dropped: deque[tuple[Pairing, int]] = deque()  # by finalizers, which must not take our lock
        self.said_bye = self.heard_bye = False
        self.spoiled = False  # a data message may never be received, so the communicator must not be reused
        self._lock = threading.RLock()
        self._serials = count()
        self._open: set[Pairing] = set()
        self._unmatched: dict[tuple[bool, int], deque[Pairing]] = {}
        self._by_their_serial: dict[int, Pairing] = {}
        self._memory_in_doubt: list[object] = []

    def open(self, terms: Terms, wanted_groups: int = 0) -> Pairing:
        """Begin the handshake for a new request. A sender's terms get their groups here."""
        with self._lock:
            with suppress(MPI.Exception):  # a failed rank is reported by the wait
                self.poll()
                deadline = time.monotonic() + SECONDS_FOR_TAGS
                while wanted_groups and not self.tags.left and time.monotonic() < deadline:
                    self.poll()
            if wanted_groups:
                per_group = -(-terms.partitions // self.tags.on_offer(wanted_groups))
                per_group = max(per_group, terms.per_group)
                tags = tuple(self.tags.take() for _ in range(0, terms.partitions, per_group))
                terms = terms._replace(per_group=per_group, group_tags=tags)
            pairing = self._match((terms.sends, terms.tag), "mine", terms)
            pairing.serial = next(self._serials)
            self._open.add(pairing)
            self.tell(pairing, Kind.HELLO, *terms[:-1], *terms.group_tags)
            return pairing

    def tell(self, pairing: Pairing, kind: Kind, *words: int) -> None:
        if not (self.heard_bye or self.said_bye):
            self.wire.send((kind, pairing.serial, *words))

    def poll(self) -> None:
        """Read the notes that have come, unless another thread is doing so."""
        if not self._lock.acquire(blocking=False):
            return
        try:
            self._close_dropped()
            if self.wire.leaving:
                self.wire.reap()
            while not self.heard_bye and (note := self.wire.receive()):
                self._read(*note)
                if len(note[1]) == LARGEST_PIECE:  # let the receiver copy it out before the next piles up
                    break
        finally:
            self._lock.release()

    def failure(self, pairing: Pairing, round_number: int) -> Exception | None:
        """Why that round can never complete, as far as we know."""
        if pairing.error or self.wire.error:
            return pairing.error or self.wire.error
        if pairing.their_rounds is not None and round_number > pairing.their_rounds:
            reason = f"freed its partitioned request, or exited, after {pairing.their_rounds} rounds"
        elif self.heard_bye and pairing.theirs is None:
            reason = "is done with this communicator, and made no matching partitioned request"
        else:
            return None
        return Error(MPI.ERR_REQUEST, f"rank {self.wire.peer} {reason}, so round {round_number} cannot end")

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
                pairing.datatypes.pop().free()
            pairing.pieces.clear()
            pairing.my_rounds = rounds or 0
            if rounds is not None:
                self.tell(pairing, Kind.FREED, rounds)
                self._recycle(pairing)

    def say_bye(self) -> None:
        with self._lock:
            self._close_dropped()
            for pairing in list(self._open):
                request = pairing.request and pairing.request()
                self.close(pairing, None if request is None else request._round)
            if not self.said_bye:
                self.said_bye = True
                self.wire.send((Kind.BYE, 0))

    def _close_dropped(self) -> None:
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
        ranks = self.wire.comm.rank, self.wire.peer
        source, dest = ranks if we_send else reversed(ranks)
        return Error(
            MPI.ERR_TRUNCATE,
            f"partitioned transfer with tag {one.tag}: rank {source} sends {sender.nbytes} bytes, but "
            f"rank {dest} receives {receiver.nbytes} bytes; give both sides the same total size",
        )

    def _read(self, words: tuple[int, ...], payload: memoryview) -> None:
        kind, serial, rest = words[0], words[1], words[2:]
        if kind == Kind.BYE:
            self.heard_bye = True
        elif kind == Kind.HELLO:
            sends, tag, partitions, nbytes, host, per_group = rest[:6]
            terms = Terms(bool(sends), tag, partitions, nbytes, host, per_group, rest[6:])
            self._by_their_serial[serial] = self._match((not sends, tag), "theirs", terms)
            self._by_their_serial[serial].their_serial = serial
        elif kind == Kind.FREED:
            pairing = self._by_their_serial.pop(serial)
            pairing.their_rounds = rest[0]
            self._recycle(pairing)
        elif kind == Kind.LANE:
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
            self.spoiled = True
        else:
            self.tags.give_back(pairing.mine.group_tags)

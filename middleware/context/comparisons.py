"""MIDDLEWARE_CHECK=1: the ranks of a collective call tell each other what they called, and with what.

An MPI collective will not do, since ranks may start calls on different arrays in different orders. Calls are
matched by stream, as exchanges are. Two ranks that each wait for a call that the other has not made are
deadlocked; they tell each other so, and then those two calls are matched.
"""

import pickle
import threading
from collections.abc import Hashable, Mapping, Sequence
from itertools import count
from typing import NamedTuple

from ..binding import _core
from ..requests.diagnosis import indispensable, name_ranks
from ..requests.engine import engine
from ..requests.request import Request
from .agreement import blame, difference, digest, portable, show
from .channel import Channel
from .peer import Kind

# Another thread may yet make the missing call, so it is given time.
SECONDS_UNTIL_STUCK, SECONDS_UNTIL_STUCK_WITH_THREADS = 0.2, 10.0


class Announcement(NamedTuple):
    """What a rank tells the others of its call."""

    serial: int
    stream: int
    world_rank: int
    shown: dict[str, str]
    error: Exception | None


class Unmatched:
    """Calls that only one of two ranks has made so far, oldest first."""

    def __init__(self) -> None:
        self.ours: list[Comparison] = []
        self.theirs: list[Announcement] = []
        self.our_stuck: Comparison | None = None
        self.their_stuck: int | None = None


class Comparer:
    """Matches the calls that the ranks of one context announce. Local."""

    def __init__(self, channel: Channel) -> None:
        self.channel, self.rank, self.world_rank = channel, channel.comm.rank, engine.world_rank
        self.serials = count()
        self._peers: dict[int, Unmatched] = {}

    def announce(self, comparison: "Comparison") -> None:
        with self.channel.lock:
            for rank in list(comparison.missing):
                peer = self._peers.setdefault(rank, Unmatched())
                peer.ours.append(comparison)
                self._send(rank, comparison.note)
                if early := next((n for n in peer.theirs if n.stream == comparison.note.stream), None):
                    _match(rank, peer, comparison, early)

    def announce_stuck(self, comparison: "Comparison") -> None:
        with self.channel.lock:
            for rank in list(comparison.missing):
                if (peer := self._peers[rank]).our_stuck is None:
                    peer.our_stuck = comparison
                    self._send(rank, comparison.note.serial)
                    _match_stuck(rank, peer)

    def read(self) -> None:
        with self.channel.lock:
            self.channel.receive()
            while waiting := self.channel.inbox[Kind.COMPARISON]:
                sender, _, pickled = waiting.popleft()
                self._file(sender, pickle.loads(pickled))

    def _file(self, rank: int, note: Announcement | int) -> None:
        peer = self._peers.setdefault(rank, Unmatched())
        if isinstance(note, int):
            peer.their_stuck = note
            return _match_stuck(rank, peer)
        peer.theirs.append(note)
        if waiting := next((each for each in peer.ours if each.note.stream == note.stream), None):
            _match(rank, peer, waiting, note)

    def _send(self, rank: int, note: Announcement | int) -> None:
        self.channel.send(rank, Kind.COMPARISON, payload=pickle.dumps(note))


def _match(rank: int, peer: Unmatched, comparison: "Comparison", note: Announcement) -> None:
    peer.ours.remove(comparison)
    peer.theirs.remove(note)
    if peer.our_stuck is comparison:
        peer.our_stuck = None
    comparison.notes[rank] = note
    comparison.missing.remove(rank)


def _match_stuck(rank: int, peer: Unmatched) -> None:
    note = next((note for note in peer.theirs if note.serial == peer.their_stuck), None)
    if note and peer.our_stuck is not None:
        _match(rank, peer, peer.our_stuck, note)


class ComparedCall(NamedTuple):
    ranks: Sequence[int]
    stream: Hashable
    operation: str
    name: str
    """The operation with its arrays, for messages."""
    arguments: Mapping[str, object]
    error: Exception | None = None


class Comparison(Request):
    """Its wait raises on every rank if one had an error, or if the calls differ. Its start never waits."""

    def __init__(self, comparer: Comparer, call: ComparedCall) -> None:
        self._comparer, self._call = comparer, call
        stream, shown = digest((call.stream, list(call.ranks))), show(call.operation, call.arguments)
        self.note = Announcement(
            next(comparer.serials), stream, comparer.world_rank, shown, portable(call.error)
        )
        self.notes, self.missing = {comparer.rank: self.note}, set(call.ranks) - {comparer.rank}
        self._open(persistent=False, driven=True)
        self._start()

    def _begin(self) -> None:
        self._comparer.announce(self)

    def _poll(self) -> bool:
        self._comparer.read()
        return not self.missing

    def _finish(self) -> None:
        if self._call.error is not None:
            return  # the caller raises it
        operation, notes = self._call.operation, [self.notes[rank] for rank in sorted(self.notes)]
        for note in notes:
            if note.error is not None:
                raise blame(note.error, note.shown["operation"], note.world_rank)
        if any(note.shown != self.note.shown for note in notes):
            raise difference(operation, [(note.world_rank, note.shown) for note in notes])

    def _check_stall(self, seconds: float) -> None:
        me = threading.current_thread()
        alone = all(thread.daemon or thread is me for thread in threading.enumerate())
        patience = SECONDS_UNTIL_STUCK if alone else SECONDS_UNTIL_STUCK_WITH_THREADS
        if seconds > patience and any(self in indispensable(wait) for wait in _core.long_waits()):
            self._comparer.announce_stuck(self)

    def _check_peers(self) -> None:
        self._comparer.channel.require_present(list(self.missing), self)

    def _describe(self) -> str:
        missing = list(self.missing)
        return self._call.name + (f" waiting for {name_ranks(missing)} to call it" if missing else "")

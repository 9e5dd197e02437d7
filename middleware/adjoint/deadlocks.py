"""Finds a derivative that waits for a rank which has skipped it, and which itself waits in another call.

A rank that stands still in a derivative sends a probe to those that it needs. Any that stands still too
passes it on. If it comes back in time, and by way of another call, no rank of that circle can ever go on.
"""

import logging
import pickle
import re
import sys
import threading
import time
from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

from ..binding import _core
from ..context.channel import MOST_RANKS_ASKED, Turn
from ..context.context import Context
from ..context.peer import Kind
from ..requests.diagnosis import indispensable
from .maps import EVERY_RANK

SECONDS_UNTIL_STUCK, SECONDS_UNTIL_WARNING, MOST_SECONDS_BETWEEN_PROBES = 1.0, 10.0, 30.0
_LONGEST_ROUND_TRIP = SECONDS_UNTIL_STUCK
"""So the wait in which a rank has passed a probe on had begun before that was sent."""
_LONGEST_GAP = 0.4
"""Between two checks of one wait. A new wait is first checked only after a longer time."""
_DERIVATIVE = re.compile(r"((reverse|tangent) of )(\w+ of |differentiated )*\w+")


class _Wait(threading.local):
    """The one in which this thread stands still."""

    name, began, checked, next_probe = "", 0.0, 0.0, 0.0

    def seconds_in(self, subject: object) -> float:
        now, self.name = time.monotonic(), str(subject)
        if now > self.checked + _LONGEST_GAP:
            self.began, self.next_probe = now, SECONDS_UNTIL_STUCK
        self.checked = now
        return now - self.began

    @property
    def derivative(self) -> str:
        return match[0] if (match := _DERIVATIVE.match(self.name)) else ""


_wait = _Wait()


def warn_if_stuck(subject: object) -> float:
    """A rank in a plain MPI call answers no probe, and may just be late. Gives the seconds of the wait."""
    seconds = _wait.seconds_in(subject)
    if seconds > SECONDS_UNTIL_WARNING and _wait.derivative:
        _warn_once()
    return seconds


@cache
def _warn_once() -> None:
    logging.getLogger("middleware").warning(
        "%s, for %g s now. If the job hangs, a rank has skipped this derivative. %s",
        _wait.name,
        SECONDS_UNTIL_WARNING,
        EVERY_RANK,
    )


class _Probe(NamedTuple):
    origin: int
    sent_at: float
    """By the clock of its origin."""
    derivative: str
    elsewhere: str
    """A rank on its way that waits in another call, and that call."""
    turn: Turn | None
    """If the sender waits in a collective call, it needs only the ranks that have not begun that."""


class Lookout:
    """A service of a context, on each rank that makes a framework's call there. Local."""

    def __init__(self, context: Context) -> None:
        self._channel, self._rank = context.channel, context.rank
        self._passed_on: dict[int, tuple[float, bool]] = {}
        context.channel.stands_still = self._look

    def _look(self, needed: Sequence[int], turn: Turn | None, subject: object) -> None:
        seconds = warn_if_stuck(subject)
        is_stuck = seconds >= SECONDS_UNTIL_STUCK and _has_nothing_else_to_do()
        if is_stuck and _wait.derivative and seconds >= _wait.next_probe:
            _wait.next_probe = seconds + min(seconds, MOST_SECONDS_BETWEEN_PROBES)
            self._send(_Probe(self._rank, time.monotonic(), _wait.derivative, "", turn), needed)
        while is_stuck and (message := self._channel.take(Kind.PROBE, None)):
            probe: _Probe = pickle.loads(message.payload)
            if not (probe.turn and self._channel.has_begun(probe.turn)):
                self._follow(probe._replace(turn=turn), needed)

    def _follow(self, probe: _Probe, needed: Sequence[int]) -> None:
        if probe.origin == self._rank:
            is_fresh = probe.sent_at > max(_wait.began, time.monotonic() - _LONGEST_ROUND_TRIP)
            if is_fresh and probe.elsewhere:  # as after any timeout, the call then lets go of its buffers
                raise TimeoutError(f"{_wait.name} is in a deadlock, since {probe.elsewhere}")
            return
        if not probe.elsewhere and _wait.derivative != probe.derivative:
            probe = probe._replace(elsewhere=f"rank {self._rank} stands still in ({_wait.name})")
        if (mark := (probe.sent_at, bool(probe.elsewhere))) > self._passed_on.get(probe.origin, (0, False)):
            self._passed_on[probe.origin] = mark
            self._send(probe, [probe.origin] if probe.elsewhere and probe.origin in needed else needed)

    def _send(self, probe: _Probe, ranks: Sequence[int]) -> None:
        """Of very many ranks, each asks its neighbours."""
        for rank in sorted(set(ranks) - {self._rank}, key=lambda r: abs(r - self._rank))[:MOST_RANKS_ASKED]:
            self._channel.send(rank, Kind.PROBE, payload=pickle.dumps(probe))


def _has_nothing_else_to_do() -> bool:
    """Another thread may yet make the missing call, and a transfer in flight may yet end a peer's wait."""
    me, waits = threading.current_thread(), _core.long_waits()
    is_a_frameworks = isinstance(me, threading._DummyThread)
    caller = threading.main_thread() if is_a_frameworks else me
    others = [each for each in threading.enumerate() if each not in (me, caller)]
    parts = {id(part) for wait in waits for part in indispensable(wait)}
    transfers = [each for each in _core.in_flight() if isinstance(each, _core.Exchange | _core.Tally)]
    return all(map(_is_idle, others)) and all(id(each) in parts for each in transfers)


def _is_idle(thread: threading.Thread) -> bool:
    """A pool's workers are no daemons, and PyTorch's compiler leaves some behind."""
    frame = sys._current_frames().get(thread.ident or 0)
    place = frame and (frame.f_globals.get("__name__"), frame.f_code.co_name)
    return thread.daemon or place == ("concurrent.futures.thread", "_worker")

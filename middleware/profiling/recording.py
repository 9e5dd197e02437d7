"""Times one rank's calls, and adds them up by the line of the program that makes them."""

import sys
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import wraps
from types import FrameType
from typing import Any, NamedTuple

from ..binding import _core

Function = Callable[..., Any]
BytesOf = Callable[[tuple[Any, ...], dict[str, Any], Any], int]
"""The bytes of a call that has succeeded, from its arguments, keywords and result."""

# A call that comes through one of these packages belongs to the line that called the package.
_LIBRARIES = {"middleware", "torch", "jax", "numba", "contextlib", "functools", "threading", "concurrent"}


class Site(NamedTuple):
    call: str
    file: str = ""
    """Empty in a thread that runs none of the program's Python, such as XLA's."""
    line: int = 0


@dataclass(slots=True)
class Cost:
    """Of all calls at one site, on one rank. Times are in seconds."""

    count: int = 0
    nbytes: int = 0
    moving: float = 0
    waiting: float = 0


class Event(NamedTuple):
    """One call, for the trace. `began` is by the wall clock, which is all that hosts have in common."""

    site: Site
    thread: int
    began: float
    seconds: float
    waiting: float
    nbytes: int


@dataclass
class Timings:
    """All that one rank has timed."""

    rank: int = 0
    seconds: float = 0
    costs: dict[Site, Cost] = field(default_factory=dict)
    events: list[Event] = field(default_factory=list)


class _Thread(threading.local):
    is_in_call = False
    # Of the program's own functions that the present call has run:
    away_seconds = away_waiting = 0.0
    away_bytes = 0


class Recorder:
    def __init__(self, most_events: int) -> None:
        self.most_events, self._record, self._thread = most_events, Timings(), _Thread()
        self._began = time.perf_counter()
        self._to_wall_clock = time.time() - self._began
        self._adding = threading.RLock()
        _core.engine.is_metering = True

    def finish(self, rank: int) -> Timings:
        with self._adding:
            record, self._record = self._record, Timings()
        record.rank, record.seconds = rank, time.perf_counter() - self._began
        return record

    def timed(
        self, function: Function, call: str | Callable[[Any], str], bytes_of: BytesOf | None
    ) -> Function:
        """`function`, recorded as `call`, or as `call(first argument)`, unless another call of ours makes it.

        Its bytes are those that its exchanges send. If they send none, `bytes_of` tells.
        """
        thread = self._thread

        @wraps(function)
        def timing(*args: Any, **kwargs: Any) -> Any:
            if thread.is_in_call:
                return function(*args, **kwargs)
            has_returned, (waiting_before, bytes_before) = False, _core.read_meter()
            thread.away_seconds = thread.away_waiting = thread.away_bytes = 0
            began = time.perf_counter()
            try:
                thread.is_in_call = True
                result, has_returned = function(*args, **kwargs), True
                return result
            finally:
                thread.is_in_call = False
                seconds, (waiting, nbytes) = time.perf_counter() - began, _core.read_meter()
                waiting -= waiting_before + thread.away_waiting
                nbytes -= bytes_before + thread.away_bytes
                if not nbytes and bytes_of and has_returned:
                    nbytes = bytes_of(args, kwargs, result)
                site = _site_of(call if isinstance(call, str) else call(args[0]), sys._getframe().f_back)
                self._add(site, began, seconds, thread.away_seconds, waiting, nbytes)

        return timing

    def untimed(self, function: Function) -> Function:
        """A function of the program's that a call of ours runs. Its own calls have their own sites."""
        thread = self._thread

        @wraps(function)
        def leaving(*args: Any, **kwargs: Any) -> Any:
            was_in_call, (waiting, nbytes) = thread.is_in_call, _core.read_meter()
            seconds = thread.away_seconds - time.perf_counter()
            waiting, nbytes = thread.away_waiting - waiting, thread.away_bytes - nbytes
            try:
                thread.is_in_call = False
                return function(*args, **kwargs)
            finally:
                thread.is_in_call, (waiting_after, bytes_after) = was_in_call, _core.read_meter()
                thread.away_seconds = seconds + time.perf_counter()
                thread.away_waiting, thread.away_bytes = waiting + waiting_after, nbytes + bytes_after

        return leaving

    def _add(
        self, site: Site, began: float, seconds: float, away: float, waiting: float, nbytes: int
    ) -> None:
        waiting = max(0.0, min(waiting, seconds - away))
        with self._adding:
            record = self._record
            cost = record.costs.get(site) or record.costs.setdefault(site, Cost())
            cost.count += 1
            cost.nbytes += nbytes
            cost.moving += seconds - away - waiting
            cost.waiting += waiting
            if len(record.events) < self.most_events:
                began += self._to_wall_clock
                record.events.append(Event(site, threading.get_native_id(), began, seconds, waiting, nbytes))


def _site_of(call: str, frame: FrameType | None) -> Site:
    # The code that PyTorch generates belongs to no module.
    while frame and str(frame.f_globals.get("__name__", "torch")).partition(".")[0] in _LIBRARIES:
        frame = frame.f_back
    return Site(call, frame.f_code.co_filename, frame.f_lineno) if frame else Site(call)

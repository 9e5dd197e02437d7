"""Says what a rank is waiting for: on a timeout, on a signal, and at exit."""

import _thread
import gc
import math
import os
import signal
import sys
import threading
import traceback
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any

from mpi4py import MPI

from ..binding import _core
from .engine import engine
from .failures import pass_on_revocations
from .settings import settings

_MOST_LISTED, _MOST_IN_A_LINE, _FRAMES_SHOWN = 20, 4, 6
_SECONDS_BEFORE_ASKING_PEERS = 0.5


def name_ranks(ranks: Iterable[int]) -> str:
    ordered = sorted(set(ranks))
    more = f" and {len(ordered) - _MOST_LISTED} more" if len(ordered) > _MOST_LISTED else ""
    return f"rank{'s' * (len(ordered) > 1)} {', '.join(map(str, ordered[:_MOST_LISTED]))}{more}"


def describe(subject: Any) -> str:
    """One line for the subject of a wait.

    That is a request, a pair of a call's name and its requests, or any object whose `str` says it.
    The name may itself be a pair of a function's name and its arguments.
    """
    if type(subject) is tuple:  # a named one has its own `str`
        name, entries = subject
        if isinstance(name, tuple):
            name = f"{name[0]}({', '.join(map(str, name[1]))})"
        awaited = _awaited(entries)
        shown = [describe(request) for request in awaited[:_MOST_IN_A_LINE]]
        more = f"; and {len(awaited) - len(shown)} more" if len(awaited) > len(shown) else ""
        return f"{name}: {'; '.join(shown)}{more}" if shown else str(name)
    if isinstance(subject, MPI.Request) and not hasattr(subject, "_describe"):
        return "a request of an unwrapped communicator or of another MPI object"
    return str(subject)


def _awaited(entries: list[Any]) -> list[Any]:
    moving = set(map(id, _core.in_flight()))
    return [entry for entry in entries if id(entry) in moving or (isinstance(entry, MPI.Request) and entry)]


def indispensable(subject: Any) -> Iterator[Any]:
    """The requests of ours without which a wait for `subject` cannot end."""
    entries = [subject]
    if isinstance(subject, tuple):
        entries = [] if str(subject[0]).endswith(("any", "some")) else subject[1]
    for entry in entries:
        if isinstance(entry, _core.Request):
            yield from entry._parts()  # type: ignore[attr-defined]


def is_interrupt(error: Exception) -> bool:
    """Whether a signal handler raised it, in whatever code of ours happened to run."""
    handlers: list[Any] = list(filter(callable, map(signal.getsignal, signal.valid_signals())))
    functions = [getattr(handler, "func", handler) for handler in handlers]
    codes = [getattr(call, "__code__", None) for each in functions for call in (each, each.__call__)]
    return any(frame.f_code in codes for frame, _ in traceback.walk_tb(error.__traceback__))


def check_stalled_wait(subject: Any, seconds: float) -> None:
    """Called many times a second by a wait that does not end, and with 0 seconds by a loop of tests."""
    pass_on_revocations()
    for request in _core.in_flight():
        request._check_stall(seconds)
    timeout = settings().timeout
    if seconds > min(_SECONDS_BEFORE_ASKING_PEERS, timeout or math.inf):
        for request in list(indispensable(subject)):
            request._check_peers()
    if timeout is None or seconds <= timeout:
        return
    awaited = [subject]
    if isinstance(subject, tuple):
        for entry in subject[1]:
            if isinstance(entry, _core.Request):
                entry._advance()  # so that those which are over go unnamed
        awaited = _awaited(subject[1])[:_MOST_IN_A_LINE]
    named = set(map(id, awaited))
    raise TimeoutError(
        f"{describe(subject)}: timed out on rank {engine.world_rank} (MIDDLEWARE_TIMEOUT={timeout:g})\n"
        + _list_requests("also pending", [request for request in _pending() if id(request) not in named])
    )


def _unwaited() -> list[Any]:
    """Started requests that nobody has ended. Searching the heap spares every start the cost of a list."""
    return [each for each in _core.every_request(gc.get_objects) if _is_listed(each)]


def _is_listed(request: Any) -> bool:
    return getattr(request, "_is_active", False) and not getattr(request, "_is_a_step", False)


def _pending() -> list[Any]:
    natives = [request for request in _unwaited() if isinstance(request, MPI.Request)]
    ours = [request for request in _core.in_flight() if not request._is_a_step]
    return sorted(ours, key=lambda request: request._start_serial) + natives


def _list_requests(heading: str, requests: list[Any]) -> str:
    lines = [f"{heading}: {len(requests) or 'nothing'}", *map(describe, requests[:_MOST_LISTED])]
    if len(requests) > _MOST_LISTED:
        lines.append(f"and {len(requests) - _MOST_LISTED} more")
    return "\n  ".join(lines)


def _print(text: str) -> None:
    """In one write, so that ranks do not interleave, and past a lock that a stuck thread may hold."""
    with suppress(OSError):
        os.write(2, f"middleware: rank {engine.world_rank}: {text}\n".encode(errors="replace"))


def report_left_active() -> None:
    if settings().check and (left := _unwaited()):
        _print(_list_requests("requests left active at exit", left))


def _report_state() -> None:
    lines = [_list_requests("pending", _pending())]
    lines += [f"in a wait: {describe(subject)}" for subject in _core.long_waits()]
    if frame := sys._current_frames().get(threading.main_thread().ident or 0):
        lines.append("main thread, most recent call last:")
        lines.append("".join(traceback.format_stack(frame, _FRAMES_SHOWN)).rstrip())
    _print("\n".join(lines))


def _answer_signals() -> None:
    while _core.await_signal():
        try:
            _report_state()
        except Exception as error:  # the other threads run on, and change what is being described
            _print(f"could not list what is pending ({error!r}); send the signal again")


def install() -> None:
    """Answer SIGUSR1 from a thread of our own. A handler that it has already, as in MPICH, still runs."""
    _core.catch_signal(signal.SIGUSR1)
    _thread.start_new_thread(_answer_signals, ())

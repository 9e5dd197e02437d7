"""Says what a rank is waiting for: on a timeout, on a signal, and at exit."""

import signal
import sys
import threading
from collections.abc import Iterable

from mpi4py import MPI

from ..kernels import _core
from .settings import settings

_MOST_LISTED = 20


def name_ranks(ranks: Iterable[int]) -> str:
    ordered = sorted(set(ranks))
    more = f" and {len(ordered) - _MOST_LISTED} more" if len(ordered) > _MOST_LISTED else ""
    return f"rank{'s' * (len(ordered) > 1)} {', '.join(map(str, ordered[:_MOST_LISTED]))}{more}"


def check_stalled_wait(subject: object, seconds: float) -> None:
    """Called a few times a second by a wait that does not end.

    `subject` is a request, or any object whose `str` says what is awaited.
    """
    for request in _core.in_flight():
        request._check_stall(seconds)
    timeout = settings().timeout
    if timeout is not None and seconds > timeout:
        others = [request for request in _core.in_flight() if request is not subject]
        raise TimeoutError(
            f"{subject}: timed out on rank {MPI.COMM_WORLD.rank} (MIDDLEWARE_TIMEOUT={timeout:g})\n"
            + _list_requests("also pending", others)
        )


def _list_requests(heading: str, requests: list[object]) -> str:
    lines = [f"{heading}: {len(requests) or 'nothing'}", *map(str, requests[:_MOST_LISTED])]
    if len(requests) > _MOST_LISTED:
        lines.append(f"and {len(requests) - _MOST_LISTED} more")
    return "\n  ".join(lines)


def _print_in_flight(heading: str) -> None:
    sys.stderr.write(
        _list_requests(f"middleware: rank {MPI.COMM_WORLD.rank}: {heading}", _core.in_flight()) + "\n"
    )
    sys.stderr.flush()


def report_left_active() -> None:
    if settings().check and _core.in_flight():
        _print_in_flight("requests left active at exit")


def install() -> None:
    """List what is pending on SIGUSR1, unless the program has its own use for that signal."""
    if (
        threading.current_thread() is threading.main_thread()
        and signal.getsignal(signal.SIGUSR1) == signal.SIG_DFL
    ):
        signal.signal(signal.SIGUSR1, lambda *_: _print_in_flight("pending"))

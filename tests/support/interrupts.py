"""Interrupts a blocking call on one rank, while the others are kept out of it."""

import signal
from contextlib import contextmanager

from middleware.binding import _core


class Alarm(Exception):
    """What a program's own signal handler might raise."""


@contextmanager
def interrupting(kind):
    """Raises `kind` from a signal handler, once a wait of ours stands still. For the main thread."""

    def handle(*_):
        if _core.long_waits():
            signal.setitimer(signal.ITIMER_REAL, 0)
            raise kind

    earlier = signal.signal(signal.SIGALRM, handle)
    signal.setitimer(signal.ITIMER_REAL, 0.003, 0.001)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, earlier)

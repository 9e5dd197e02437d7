"""A thread that sends what a rank has held back, if it makes no further call of ours."""

import threading
import time
from collections.abc import Callable

from mpi4py import MPI

from ...compat.world import world
from ...requests.shutdown import Stage, at_shutdown

TICK_SECONDS = 0.002

_tasks: set[Callable[[], bool]] = set()
_wake = threading.Event()
_stopped = threading.Event()
_starting = threading.Lock()


def watch(task: Callable[[], bool]) -> None:
    """Call `task` at every tick until it returns False. Does nothing below `THREAD_MULTIPLE`."""
    if world.thread_level() < MPI.THREAD_MULTIPLE or _stopped.is_set():
        return
    _tasks.add(task)
    _wake.set()
    if _starting.acquire(blocking=False):
        _thread.start()


def _stop() -> None:
    _stopped.set()
    _wake.set()
    if _thread.is_alive():
        _thread.join()
    _tasks.clear()


def _run() -> None:
    while not _stopped.is_set():
        if not _tasks:
            _wake.wait()
        _wake.clear()
        time.sleep(TICK_SECONDS)
        _sweep()


def _sweep() -> None:
    for task in list(_tasks):
        _tasks.discard(task)  # first, so that a `watch` during the call is not lost
        if task():
            _tasks.add(task)


_thread = threading.Thread(target=_run, name="middleware sweeper", daemon=True)
at_shutdown(Stage.DELIVER, _stop)

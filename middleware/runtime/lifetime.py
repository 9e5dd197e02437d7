"""Starts the engine at first use, and frees what the program left before MPI ends."""

import atexit
import sys
import threading
import weakref
from collections.abc import Callable
from functools import partial
from itertools import count
from types import TracebackType

from mpi4py import MPI
from mpi4py.run import set_abort_status

from ..kernels import _core
from . import diagnosis
from .errors import Error
from .failures import leave_without_the_failed
from .settings import settings

SECONDS_BEFORE_ABORT = 2.0

_cleanups: dict[int, Callable[[], object]] = {}
_cleanup_numbers = count()
_farewells: list[Callable[[], object]] = []
_started = False
_starting = threading.RLock()


def require_mpi(action: str) -> None:
    """Raise unless MPI can be used; the first call starts the engine. Local."""
    if _core.is_closed() or (not _started and MPI.Is_finalized()):
        raise Error(MPI.ERR_OTHER, f"{action} after MPI.Finalize(): finish all communication before it")
    if not _started:
        if not MPI.Is_initialized():
            raise Error(MPI.ERR_OTHER, f"{action} before MPI has started: call MPI.Init_thread() first")
        with _starting:
            if not _started:
                _start()


def on_drop(owner: object, cleanup: Callable[[], object]) -> Callable[[], object]:
    """Run `cleanup` once: when `owner` is dropped, when MPI ends, or when the result is called.

    It must be local, and must not refer to `owner`. At the end, the newest runs first.
    """
    number = next(_cleanup_numbers)
    _cleanups[number] = cleanup
    finalizer = weakref.finalize(owner, _clean_up, number)
    finalizer.atexit = False
    return finalizer


def before_shutdown(farewell: Callable[[], object], last: bool = False) -> None:
    """Run `farewell` as MPI ends, while requests can still be waited for.

    The newest runs first, an order that may differ between ranks. A `last` one comes after all of them.
    """
    _farewells.insert(0 if last else len(_farewells), farewell)


def _clean_up(number: int) -> None:
    if cleanup := _cleanups.pop(number, None):
        cleanup()


def _start() -> None:
    global _started
    settings()
    _started = True
    silent = MPI.COMM_SELF.Dup()
    _cleanups[next(_cleanup_numbers)] = silent.Free
    _core.configure(silent.Iprobe, diagnosis.check_stalled_wait)
    # MPI deletes this attribute first thing in an explicit Finalize; mpi4py's own comes too late for Python.
    keyval = MPI.Comm.Create_keyval(delete_fn=lambda *_: _shut_down())
    MPI.COMM_SELF.Set_attr(keyval, True)
    atexit.register(_exit, keyval)
    diagnosis.install()


def _abort_job_at_exit(
    report: Callable[..., object],
    kind: type[BaseException],
    error: BaseException,
    trace: TracebackType | None,
) -> None:
    """After an uncaught exception, `Finalize` would wait forever for ranks that wait for this one."""
    report(kind, error, trace)
    interactive = hasattr(sys, "ps1") or sys.flags.interactive
    if interactive or not MPI.Is_initialized() or MPI.Is_finalized() or MPI.COMM_WORLD.size == 1:
        return
    set_abort_status(error)
    _farewells.clear()
    _cleanups.clear()
    if any(thread is not threading.main_thread() and not thread.daemon for thread in threading.enumerate()):
        # Python joins these before it exits, and they too may be waiting for other ranks.
        timer = threading.Timer(SECONDS_BEFORE_ABORT, _abort_now)
        timer.daemon = True
        timer.start()


def _abort_now() -> None:
    try:
        sys.stdout.flush()
    finally:
        MPI.COMM_WORLD.Abort(1)


def _skip_shutdown_before_abort(request_abort: Callable[[int], object], status: int) -> None:
    """The abort comes after our farewells, which would wait forever for ranks that wait for this one."""
    request_abort(status)
    if status:
        _farewells.clear()
        _cleanups.clear()


def _exit(keyval: int) -> None:
    if not MPI.Is_finalized():
        _shut_down()
        MPI.COMM_SELF.Delete_attr(keyval)
        MPI.Comm.Free_keyval(keyval)


def _shut_down() -> None:
    if _core.is_closed():
        return
    try:
        while _farewells:
            _farewells.pop()()
        diagnosis.report_left_active()
        for request in _core.in_flight():
            request._abandon()
    finally:
        _core.close()
        leave_without_the_failed()
        while _cleanups:
            _cleanups.popitem()[1]()


sys.excepthook = partial(_abort_job_at_exit, sys.excepthook)
# `python -m mpi4py` asks for an abort after `sys.exit(1)` too, and offers no way to find that out.
if _request_abort := getattr(MPI, "_set_abort_status", None):
    vars(MPI)["_set_abort_status"] = partial(_skip_shutdown_before_abort, _request_abort)

"""Starts the engine at first use, and frees what the program left before MPI ends."""

import atexit
import threading
import weakref
from collections.abc import Callable
from itertools import count

from mpi4py import MPI

from ..kernels import _core
from . import diagnosis
from .aborting import abort_job_on_failure
from .errors import Error
from .failures import leave_without_the_failed
from .settings import settings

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


def _skip_shutdown() -> None:
    """The job is about to be aborted: wait for no other rank, and free nothing."""
    _farewells.clear()
    _cleanups.clear()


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


abort_job_on_failure(_skip_shutdown)

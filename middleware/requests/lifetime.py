"""Starts the engine at first use, and frees what the program left before MPI ends."""

import atexit
import os
import threading
import traceback
import weakref
from collections.abc import Callable
from contextlib import suppress
from enum import Enum, auto
from itertools import count

from mpi4py import MPI

from ..binding import _core
from . import diagnosis
from .aborting import abort_job_on_failure, abort_now, set_abort_status
from .early_exit import note_an_early_exit
from .errors import Error
from .failures import leave_without_the_failed
from .settings import settings


class Stage(Enum):
    """The steps of a shutdown, in the one order that all ranks keep. Requests can still be waited for."""

    DELIVER = auto()
    """Send what this rank still owes."""
    SAY_GOODBYE = auto()
    """From here on, ranks that wait for this one get an error."""
    FREE_WINDOWS = auto()
    MEET = auto()
    """Stay until the other ranks leave too, so that no message is left unread."""


_cleanups: dict[int, Callable[[], object]] = {}
_cleanup_numbers = count()
_farewells: dict[Stage, list[Callable[[], object]]] = {stage: [] for stage in Stage}
_started = _is_forked = False
in_forked_child: list[Callable[[], object]] = []
_keyvals: list[int] = []
_starting = threading.RLock()


def require_mpi(action: str, in_child_too: bool = False) -> None:
    """Raise unless MPI can be used; the first call starts the engine. Local.

    A query that only reads this process's own memory may be made `in_child_too`, after a fork.
    """
    if _core.is_closed() or (not _started and MPI.Is_finalized()):
        if _is_forked and in_child_too:
            return
        if _is_forked:
            message = "a forked child is no MPI rank; let it read arrays, and communicate in the parent"
            raise Error(MPI.ERR_OTHER, f"{action} after a fork: {message}")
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


def at_shutdown(stage: Stage, farewell: Callable[[], object]) -> None:
    _farewells[stage].append(farewell)


def stay_until(condition: Callable[[], object], subject: object) -> None:
    """A wait with no timeout: a rank may run on for as long as it likes after the others end."""
    while True:
        with suppress(TimeoutError):
            return _core.wait_until(condition, subject)


def _skip_shutdown() -> None:
    """Wait for no other rank, and free nothing."""
    for farewells in _farewells.values():
        farewells.clear()
    _cleanups.clear()


def _disown_in_child() -> None:
    """A forked child shares MPI's memory and connections with its parent, so it must leave them alone."""
    global _is_forked
    if MPI.Is_initialized():
        _is_forked = True
        _core.engine.closed = True
        _skip_shutdown()
        for step in in_forked_child:
            step()


def _clean_up(number: int) -> None:
    if cleanup := _cleanups.pop(number, None):
        cleanup()


def _start() -> None:
    global _started
    settings()
    silent = MPI.COMM_SELF.Dup()
    _started = True
    _cleanups[next(_cleanup_numbers)] = silent.Free
    _core.engine.stalled, _core.engine.is_interrupt = diagnosis.check_stalled_wait, diagnosis.is_interrupt
    _core.engine.poke = silent.Iprobe
    # MPI deletes this attribute first thing in an explicit Finalize; mpi4py's own comes too late for Python.
    _keyvals.append(MPI.Comm.Create_keyval(delete_fn=lambda *_: _shut_down(abort_now)))
    MPI.COMM_SELF.Set_attr(_keyvals[0], True)
    diagnosis.install()


def _exit() -> None:
    if _is_forked or not MPI.Is_initialized() or MPI.Is_finalized():
        return
    note_an_early_exit()  # its own hook comes after this one, which may wait
    if _started:
        _shut_down(lambda: set_abort_status(1))
        MPI.COMM_SELF.Delete_attr(_keyvals[0])
        MPI.Comm.Free_keyval(_keyvals.pop())


def _shut_down(abort: Callable[[], object]) -> None:
    """If it fails, data may be lost and other ranks may wait for ever, so the job is aborted."""
    if _core.is_closed():
        return
    try:
        for farewells in _farewells.values():
            while farewells:
                farewells.pop(0)()
        diagnosis.report_left_active()
        for request in _core.in_flight():
            request._abandon()
    except BaseException:
        traceback.print_exc()
        _skip_shutdown()
        abort()
    _core.engine.closed = True
    leave_without_the_failed()
    while _cleanups:
        _cleanups.popitem()[1]()


atexit.register(_exit)
os.register_at_fork(after_in_child=_disown_in_child)
abort_job_on_failure(_skip_shutdown)

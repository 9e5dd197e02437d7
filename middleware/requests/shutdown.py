"""The one sequence that ends the engine, and frees what the program left, before MPI ends."""

import atexit
import traceback
import weakref
from contextlib import suppress
from enum import Enum, auto

from mpi4py import MPI

from ..binding import _core
from ..compat.finalize import skip_meeting_in_finalize
from ..compat.world import world
from .aborting import abort_at_exit, abort_job_on_failure, abort_now
from .diagnosis import report_left_active
from .early_exit import note_an_early_exit
from .engine import Action, engine
from .failures import any_rank_has_failed


class Stage(Enum):
    """The steps of a shutdown, in the one order that all ranks keep. Requests can still be waited for."""

    DELIVER = auto()
    """Send what this rank still owes."""
    SAY_GOODBYE = auto()
    """From here on, ranks that wait for this one get an error."""
    FREE_WINDOWS = auto()
    MEET = auto()
    """Stay until the other ranks leave too, so that no message is left unread."""
    REPORT = auto()
    """Print what the others have sent."""


def at_shutdown(stage: Stage, farewell: Action) -> None:
    engine.farewells[stage].append(farewell)


def on_drop(owner: object, cleanup: Action) -> Action:
    """Run `cleanup` once: when `owner` is dropped, when MPI ends, or when the result is called.

    It must be local, and must not refer to `owner`. At the end, the newest runs first.
    """
    number = next(engine.cleanup_numbers)
    engine.cleanups[number] = cleanup
    finalizer = weakref.finalize(owner, _clean_up, number)
    finalizer.atexit = False
    return finalizer


def _clean_up(number: int) -> None:
    if cleanup := engine.cleanups.pop(number, None):
        cleanup()


def stay_until(condition: Action, subject: object) -> None:
    """A wait with no timeout: a rank may run on for as long as it likes after the others end."""
    while True:
        with suppress(TimeoutError):
            return _core.wait_until(condition, subject)


def shut_down_with_mpi() -> None:
    """MPI deletes this attribute first in an explicit `Finalize`; mpi4py's own comes too late for Python."""
    if engine.finalize_keyval == -1 and MPI.Is_initialized():
        engine.finalize_keyval = MPI.Comm.Create_keyval(delete_fn=lambda *_: _shut_down(abort_now))
        MPI.COMM_SELF.Set_attr(engine.finalize_keyval, True)


@atexit.register
def _exit() -> None:
    if engine.is_forked or not world.is_running():
        return
    note_an_early_exit()  # its own hook comes after this one, which may wait
    if engine.started:
        _shut_down(abort_at_exit)
    if engine.finalize_keyval != -1 and not MPI.Is_finalized():
        MPI.COMM_SELF.Delete_attr(engine.finalize_keyval)
        MPI.Comm.Free_keyval(engine.finalize_keyval)


def _shut_down(abort: Action) -> None:
    """If it fails, data may be lost and other ranks may wait for ever, so the job is aborted."""
    if _core.engine.closed:
        return
    try:
        for stage in Stage:
            while engine.farewells[stage]:
                engine.farewells[stage].pop(0)()
        report_left_active()
        for request in _core.in_flight():
            request._abandon()
    except BaseException:
        traceback.print_exc()
        engine.skip_shutdown()
        abort()
    _core.engine.closed = True
    if any_rank_has_failed():
        skip_meeting_in_finalize()
    while engine.cleanups:
        engine.cleanups.popitem()[1]()


abort_job_on_failure()

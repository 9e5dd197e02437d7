"""Makes a rank that fails end the job, rather than wait for ranks that wait for it."""

import sys
import threading
import time
import traceback
from collections.abc import Callable
from functools import partial
from types import TracebackType
from typing import Any

from mpi4py import MPI

from ..binding import _core
from ..compat.finalize import on_abort_request, set_abort_status
from ..compat.world import world
from .engine import engine

SECONDS_BEFORE_ABORT, SECONDS_FOR_OUTPUT = 2.0, 0.5


def abort_job_on_failure() -> None:
    """From now on, an uncaught exception aborts the job."""
    sys.excepthook = partial(_abort_job_at_exit, sys.excepthook)
    sys.unraisablehook = partial(_abort_job_after_exit_hook, sys.unraisablehook)
    # An abort at exit comes after our farewells, which would wait for ever for ranks that wait for this one.
    on_abort_request(engine.skip_shutdown)


def _abort_job_at_exit(
    report: Callable[..., object],
    kind: type[BaseException],
    error: BaseException,
    trace: TracebackType | None,
) -> None:
    """After an uncaught exception, `Finalize` would wait forever for ranks that wait for this one."""
    report(kind, error, trace)
    interactive = hasattr(sys, "ps1") or sys.flags.interactive
    if interactive or not _is_a_live_rank() or not world.has_company():
        return
    abort_at_exit(error)
    engine.skip_shutdown()
    if any(thread is not threading.main_thread() and not thread.daemon for thread in threading.enumerate()):
        # Python joins these before it exits, and they too may be waiting for other ranks.
        timer = threading.Timer(SECONDS_BEFORE_ABORT, abort_now)
        timer.daemon = True
        timer.start()


def _abort_job_after_exit_hook(report: Callable[[Any], object], lost: Any) -> None:
    """Python only prints what an exit hook raises. If a call of ours did not end, the job has failed."""
    report(lost)
    modules = [frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_tb(lost.exc_traceback)]
    is_ours = any(name.startswith("middleware.") for name in modules)
    unfinished = is_ours and isinstance(lost.exc_value, TimeoutError | MPI.Exception)
    if unfinished and "atexit" in (lost.err_msg or "") and _is_a_live_rank():
        abort_at_exit()
        engine.skip_shutdown()


def _is_a_live_rank() -> bool:
    return world.is_running() and not _core.engine.closed  # as in a forked child


def abort_at_exit(status: object = 1) -> None:
    """mpi4py does that only for a program that has `COMM_WORLD`, so any other is aborted at once."""
    set_abort_status(status) if MPI.Is_initialized() else abort_now()


def abort_now() -> None:
    try:
        sys.stdout.flush()
        time.sleep(SECONDS_FOR_OUTPUT)  # a launcher drops what it has not read by the abort
    finally:
        (MPI.COMM_WORLD if MPI.Is_initialized() else world.alone).Abort(1)

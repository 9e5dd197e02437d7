"""A rank that leaves by `sys.exit` says so if it is kept waiting: ranks in plain MPI calls cannot be told.

`import middleware` loads this, since a program may exit before its first call. So it must not start MPI.
"""

import atexit
import dis
import os
import sys
import threading
from types import FrameType

SECONDS_BEFORE_NOTE = 10


def _outermost_frame() -> FrameType | None:
    frame = sys._current_frames().get(threading.main_thread().ident or 0)
    while frame and frame.f_back:
        frame = frame.f_back
    return frame


_programs = {os.getpid(): _outermost_frame()}  # a forked child finds none


@atexit.register
def note_an_early_exit() -> None:
    """Python tells an exit hook nothing of `SystemExit`, but then the program did not end on its `return`."""
    frame = _programs.pop(os.getpid(), None)
    if not frame or dis.opname[frame.f_code.co_code[frame.f_lasti]].startswith("RETURN"):
        return
    if not sys.modules.get("mpi4py.MPI"):
        return
    from ..binding import _core
    from ..compat.world import world

    if world.has_company():
        rank = world.everyone.rank
        _core.print_later(
            SECONDS_BEFORE_NOTE,
            f"middleware: rank {rank}: left by sys.exit or an exception, and waits for the "
            "others. That is fine if they are still at work; if they wait for this rank, the job hangs.\n",
        )

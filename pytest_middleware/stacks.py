"""Says where the threads of this process are."""

import linecache
import re
import sys
import threading
import traceback
from pathlib import Path

from mpi4py import MPI

WATCHDOG = "middleware-test-watchdog"
_PYTEST_ITSELF = {"_pytest", "pytest", "pluggy"}
_COMPILED_CALLS = {*dir(MPI.Intracomm), *dir(MPI.Request), *dir(MPI.Win)}
_COMPILED_CALLS |= {"barrier", "bcast", "gmove", "reduce_shadow", "reduction", "reflect"}


def place_in_mpi() -> tuple[int, int] | None:
    """The main thread's frame and instruction, if it seems to be in a call that waits for other ranks.

    A compiled call has no frame, so the line that makes it is all there is to go by.
    """
    frame = sys._current_frames().get(threading.main_thread().ident or 0)
    if frame is None:
        return None
    line = linecache.getline(frame.f_code.co_filename, frame.f_lineno or 0)
    in_library = frame.f_globals.get("__name__", "").startswith(("middleware.", "mpi4py."))
    if in_library or _COMPILED_CALLS.intersection(re.findall(r"\.(\w+)\(", line)):
        return id(frame), frame.f_lasti
    return None


def describe_threads() -> str:
    """Every thread's stack, main thread first, without the frames of pytest that lead up to a test."""
    frames = sys._current_frames()
    parts = []
    for thread in threading.enumerate():
        if thread.name != WATCHDOG and thread.ident in frames:
            stack = traceback.extract_stack(frames[thread.ident])
            ours = [i for i, frame in enumerate(stack) if Path(frame.filename).parent.name in _PYTEST_ITSELF]
            shown = stack[max(ours, default=-1) + 1 :] or stack
            parts.append(f"  Thread {thread.name}:\n{''.join(traceback.format_list(shown))}")
    return "".join(parts)

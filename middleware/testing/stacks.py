"""Says where the threads of this process are."""

import sys
import threading
import traceback
from pathlib import Path

WATCHDOG = "middleware-test-watchdog"
_PYTEST_ITSELF = {"_pytest", "pytest", "pluggy"}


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

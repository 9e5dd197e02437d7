"""Work in a thread, and how it ended."""

import threading
from collections.abc import Callable


class Outcome:
    """Unlike a `Future`, it takes no lock to look at, so a signal in a wait cannot leave one held."""

    def __init__(self) -> None:
        self.error: Exception | None = None
        self._is_over, self._until_over = False, threading.Lock()
        self._until_over.acquire()

    def end(self, error: Exception | None = None) -> None:
        self.error, self._is_over = error, True
        self._until_over.release()

    def is_over(self) -> bool:
        return self._is_over

    def wait(self) -> None:
        if not self._is_over:
            with self._until_over:
                pass

    def raise_error(self) -> None:
        if self.error:
            raise self.error


def in_thread(action: Callable[[], object]) -> Outcome:
    """A daemon, since Python would wait for any other thread even when the job is to be aborted."""
    outcome = Outcome()

    def run() -> None:
        try:
            action()
        except Exception as error:
            outcome.end(error)
        else:
            outcome.end()

    try:
        threading.Thread(target=run, name="middleware writer", daemon=True).start()
    except RuntimeError:  # the process may have no more threads, or is exiting
        run()
    return outcome

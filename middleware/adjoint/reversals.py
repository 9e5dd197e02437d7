"""What a tape keeps of operations on distributed arrays. Their work is made when it is reversed."""

from collections.abc import Callable, Iterable

from ..requests.request import Request
from ..transfer.work import Work


class Reversal:
    """The reverse of one call, however often it was recorded."""

    __slots__ = "_started", "_work", "running"

    def __init__(self, work: Callable[[], Work]) -> None:
        self._work = work
        self._started: tuple[Request, ...] = ()
        self.running: Request | None = None

    @property
    def is_started(self) -> bool:
        return bool(self._started)

    def run(self) -> None:
        if self.running is None or not self.running._is_active:  # else it was interrupted
            self.running = request = self._work().claim()
            request.Start()
        try:
            self.running.Wait()
        finally:
            if not self.running._is_active:  # others may use that exchange next
                self.running = None

    def start(self) -> None:
        (request := self._work().claim()).Start()
        self._started += (request,)

    def finish(self) -> None:
        self._started[0].Wait()
        self._started = self._started[1:]


def started_among(steps: Iterable[object]) -> list[Reversal]:
    """The reversals that a sweep over `steps` left between their start and their finish."""
    owners = dict.fromkeys(
        owner for step in steps if isinstance(owner := getattr(step, "__self__", None), Reversal)
    )
    return [reversal for reversal in owners if reversal.is_started]

"""What a tape keeps of operations on distributed arrays. Their work is made when it is reversed."""

from collections.abc import Callable, Iterable

from ..requests.request import Request
from ..transfer.work import Work


class Reversal:
    """The reverse of one call, however often it was recorded."""

    __slots__ = "_started", "_work"

    def __init__(self, work: Callable[[], Work]) -> None:
        self._work = work
        self._started: tuple[Request, ...] = ()

    @property
    def is_started(self) -> bool:
        return bool(self._started)

    def run(self) -> None:
        """If it is interrupted, its round is held until it runs again."""
        self._work()()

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

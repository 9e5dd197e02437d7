"""A request made of steps, which a generator spells out."""

from collections.abc import Callable, Generator, Iterable
from typing import Any, Self, TypeVar

from mpi4py import MPI

from ..binding import _core
from .diagnosis import is_interrupt
from .errors import Error
from .failures import clarified
from .request import Request

T = TypeVar("T")

Awaited = Request | MPI.Request | Callable[[], object]
Steps = Generator[Awaited, None, T]
"""Yields each thing that it must wait for: a request that is under way, or a condition."""


class Composite(Request):
    """Runs `steps`. The `str` of `subject` says what they await.

    `deliver` gets their result at the wait, and makes it what `wait` returns. Steps run only when this
    request is polled, which after `_drive` every test and wait does; but `begin` takes the first at once.
    """

    def __init__(
        self,
        steps: Steps[Any],
        subject: object,
        deliver: Callable[[Any], object] | None = None,
        check_peers: Callable[[], object] = lambda: None,
    ) -> None:
        self._steps, self._subject, self.deliver, self._check = steps, subject, deliver, check_peers
        self._awaited: Awaited | None = lambda: True
        self.is_broken_off = False
        """By a signal, in the middle of a step, so that nobody knows which of its MPI calls were made."""
        self._open(persistent=False, driven=False)

    def begin(self) -> Self:
        self._step()
        self._start()
        return self

    def is_over(self) -> bool:
        """Whether no step is left. It also answers for a request that was freed."""
        self._advance()
        return self._awaited is None

    def _step(self) -> None:
        self.is_broken_off = True
        try:
            self._awaited = next(self._steps)
        except StopIteration as end:
            self._awaited, self._value = None, end.value
        except BaseException as error:
            self.is_broken_off = not isinstance(error, Exception) or is_interrupt(error)
            if self.is_broken_off:
                _core.keep_forever(error)  # its frames hold buffers that MPI may be using
            raise
        self.is_broken_off = False

    def _poll(self) -> bool:
        try:
            if self.is_broken_off:
                raise Error(MPI.ERR_OTHER, f"{self}: a signal broke it off half way; end the job")
            while self._awaited is not None and _has_come(self._awaited):
                self._step()
        except Exception as error:
            if is_interrupt(error):
                raise
            self._awaited = None
            raise (
                clarified(error, self._subject) if isinstance(error, MPI.Exception) else error
            ) from error.__cause__
        return self._awaited is None

    def _finish(self) -> None:
        if self and self.deliver:  # one that was freed writes nothing
            self._value = self.deliver(self._value)

    def _release(self) -> None:
        self.deliver = None

    def _check_peers(self) -> None:
        self._check()

    def _parts(self) -> Iterable[Request]:
        return [self, *(self._awaited._parts() if isinstance(self._awaited, Request) else ())]

    def _describe(self) -> str:
        return str(self._subject)


def each_of(awaited: Iterable[Awaited], buffers: object = None) -> Steps[None]:
    """`buffers` live until the end, even if a wait does not: mpi4py's reductions keep none."""
    yield from awaited


def _has_come(awaited: Awaited) -> object:
    if isinstance(awaited, MPI.Request):
        return MPI.Request.Test(awaited)
    if not isinstance(awaited, Request):
        return awaited()
    if over := awaited._settle():
        awaited._consume(None)
    return over

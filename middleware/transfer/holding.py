"""Blocking exchanges that a timeout or a signal breaks off; `context.interrupts` has the rule.

Such a round is *held*: its messages still travel, but it writes nothing until it is resumed. If another
exchange of its stream starts first, the program has gone on, and what arrives for the round is thrown away.
"""

from collections.abc import Callable
from contextlib import suppress
from typing import Any, Protocol

from mpi4py import MPI
from numpy.typing import NDArray

from ..binding import _core
from ..context.context import Context
from ..context.interrupts import say_pending
from ..gpu.devices import address_of, assign
from ..requests.engine import engine
from ..requests.request import Request
from .binding import Arrays
from .exchange import Label


class Resumable(Protocol):
    """What this needs of a `Work`."""

    context: Context
    label: Label

    @property
    def targets(self) -> Arrays: ...
    def values_read(self) -> list[bytes]: ...
    def cells_written_early(self) -> list[NDArray[Any]]: ...


def exchange_in(request: Any) -> Any:
    """The executor's own request, inside those that add checks or one-sided moves."""
    return request if isinstance(request, _core.Exchange) else exchange_in(request._exchange)


def run(request: Any, work: Resumable) -> None:
    """Start an inactive request, and wait for it."""
    try:
        request.Start()
        request.Wait()
    except BaseException as error:
        hold(request, work, error)
        raise


def hold(request: Any, work: Resumable, error: BaseException) -> None:
    """After `error` has ended the wait for `request`."""
    is_own = (
        isinstance(error, MPI.Exception) or not request._is_active or error is exchange_in(request)._fault
    )
    if not is_own:
        say_pending(error, Held(request, work))


def resume(work: Resumable) -> bool:
    """If `work` repeats a call that is held, finish that and return True."""
    held = engine.held_rounds.get((work.context, work.label.stream)) if engine.held_rounds else None
    if held is None:
        return False
    if not held.is_repeated_by(work):
        held.Free()
        return False
    # The call may be repeated with another ndarray, as each gather is. The first one is no longer ours.
    pairs = zip(work.targets, held.work.targets, strict=True)
    moved = [(new, old, old.copy()) for new, old in pairs if _place(new) != _place(old)]
    try:
        held.Wait()
    except BaseException as error:
        if held._is_active and not isinstance(error, MPI.Exception):
            held.hold()
            say_pending(error, held)
        raise
    for new, old, kept in moved:
        result = old.copy()
        assign(old, kept)
        assign(new, result)
    return True


def _place(array: NDArray[Any]) -> object:
    return address_of(array), array.strides


def go_on(work: Resumable) -> None:
    if held := engine.held_rounds.get((work.context, work.label.stream)):
        held.Free()


class Held(Request):
    """A held round, as its error carries it. Only a test or wait of this very request lets it write."""

    on_completion: Callable[[], object] | None = None

    def __init__(self, request: Any, work: Resumable) -> None:
        self._request, self._exchange, self.work = request, exchange_in(request), work
        self._values_read = work.values_read()
        self.hold()
        engine.held_rounds[work.context, work.label.stream] = self
        _core.engine.announces_starts = True
        self._open(persistent=False, driven=False)
        self._start()

    def hold(self) -> None:
        """The program may reset its target before it repeats the call, so what has come is put aside."""
        if not self._exchange._is_held:
            self._exchange._is_held = True
            self._written = [(cells, cells.copy()) for cells in self.work.cells_written_early()]

    def is_repeated_by(self, work: Resumable) -> bool:
        return work.label == self.work.label and work.values_read() == self._values_read

    def Free(self) -> None:
        """Go on without this round's result. Local."""
        if self._is_active and self._request is not None:
            self._exchange._is_held, self._exchange._is_discarded = False, True
            self._request._listen(end_quietly)
            self._forget()
        super().Free()

    def _forget(self) -> None:
        self._request, self._written = None, []
        engine.held_rounds.pop((self.work.context, self.work.label.stream), None)
        _core.engine.announces_starts = bool(engine.held_rounds)

    def _poll(self) -> bool:
        if self._request is None:
            return True
        if self._exchange._is_held and self._exchange._advance():  # or this wait, too, may be broken off
            for cells, values in self._written:
                assign(cells, values)
            self._exchange._is_held = False
        return not self._exchange._is_held and bool(self._request._advance())

    def _finish(self) -> None:
        if (request := self._request) is not None:
            self._forget()
            request.Wait()
            if self.on_completion:
                self.on_completion()

    def _parts(self) -> Any:
        return [self, *(self._request._parts() if self._request else ())]

    def _describe(self) -> str:
        return str(self._request or self._exchange)


def end_quietly(request: Request) -> None:
    with suppress(Exception):
        request._consume(None)

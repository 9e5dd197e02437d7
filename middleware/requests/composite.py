"""The one way to chain requests: a generator spells out the steps, and yields what each waits for."""

from collections.abc import Callable, Generator, Iterable, MutableSet
from typing import Any, Literal, Self, TypeVar

from mpi4py import MPI

from ..binding import _core
from .diagnosis import describe, is_interrupt
from .errors import Error
from .failures import clarified
from .lifetime import require_mpi
from .polling import is_over
from .request import Prequest, Request
from .statuses import copy_status
from .wait_functions import sleep_through, sleepers

T = TypeVar("T")


class OwnWait:
    """Yield it to leave the remaining steps to the composite's own wait or test.

    First the present rounds of `requests` must all be over, or one must have failed. None of them is ended.
    As a subject, it lists the pending ones after `name`.
    """

    def __init__(self, requests: Iterable[Any] = (), name: str = "") -> None:
        self.rounds, self._name = _core.rounds_of(requests), name
        self._over, self._has_failed = 0, False

    def requests(self) -> list[Any]:
        return [_request_of(each) for each in self.rounds]

    def has_come(self) -> bool:
        while self._over < len(self.rounds) and is_over(_request_of(self.rounds[self._over])):
            self._over += 1
        return self._over >= len(self.rounds) or self._has_failed

    def look_for_failures(self) -> None:
        """As in `Waitall`, a request that is pending must not hide the failure of a later one."""
        ours = [each for each in self.requests() if isinstance(each, Request)]
        self._has_failed = any(each._advance() and each._error for each in ours)

    def __str__(self) -> str:
        return describe((self._name, self.requests()[self._over :]))


Awaited = Request | MPI.Request | Callable[[], object] | OwnWait
Steps = Generator[Awaited, Any, T]
"""Yields a request that is under way, whose error the `yield` raises; or a condition; or an `OwnWait`."""


class Composite(Request):
    """Runs `steps`. `subject` says what they await, as for `describe`.

    `deliver` gets their result at the wait, and makes it what `wait` returns. Steps run only when this
    request is polled, which every test and wait does if it is `driven`; `_launch` takes the first at once.

    With `statuses`, each `yield` gives the status of its request, and the result is this request's status.
    The error of a request then has its status as `_status`.
    If it `cancels`, `Cancel` goes to the requests that it awaits. `unfinished` holds it while steps are left.
    """

    _is_broken_off = False
    """By a signal, in the middle of a step, so that nobody knows which of its MPI calls were made."""
    _status: MPI.Status | None = None
    _persistent = False

    def __init__(
        self,
        steps: Steps[Any],
        subject: object,
        deliver: Callable[[Any], object] | None = None,
        check_peers: Callable[[], object] = lambda: None,
        *,
        driven: bool = False,
        statuses: bool = False,
        cancels: bool = False,
        unfinished: MutableSet[Request] | None = None,
    ) -> None:
        self._steps, self._subject, self._deliver, self._check = steps, subject, deliver, check_peers
        self._statuses, self._cancels, self._unfinished = statuses, cancels, unfinished
        self._awaited: Awaited | None = _at_once
        self._open(self._persistent, driven)

    def _launch(self) -> Self:
        if self._awaited is _at_once:  # else `_start` refuses
            self._step()
        self._start()
        return self

    def _is_over(self) -> bool:
        """Whether no step is left. It also answers for a request that was freed."""
        require_mpi("is_over")
        self._advance()
        return self._awaited is None

    def Wait(self, status: Any = None) -> Literal[True]:
        """Wait until the operation is complete. Local."""
        if sleepers and self:
            sleep_through("Wait", [self])
        return _core.Request.Wait(self, status)

    def _step(self, failure: Exception | None = None) -> None:
        self._is_broken_off = True
        try:
            self._awaited = self._steps.send(self._status) if failure is None else self._steps.throw(failure)
            if self._statuses:
                self._status = MPI.Status()
        except StopIteration as end:
            self._end()
            if self._statuses:
                self._status = end.value
            else:
                self._value = end.value
        except BaseException as error:
            if not isinstance(error, Exception) or is_interrupt(error):
                _core.keep_forever(error)  # its frames hold buffers that MPI may be using
                raise
            self._end()
            self._is_broken_off = False
            if isinstance(error, MPI.Exception):
                raise clarified(error, self) from error.__cause__
            raise
        self._is_broken_off = False

    def _end(self) -> None:
        self._awaited = None
        if self._unfinished is not None:
            self._unfinished.discard(self)

    def _begin(self) -> None:
        if self._unfinished is not None and self._awaited is not None:
            self._unfinished.add(self)

    def _poll(self) -> bool:
        if self._is_broken_off:
            self._end()
            raise Error(MPI.ERR_OTHER, f"{self}: a signal broke it off half way; end the job")
        while (awaited := self._awaited) is not None:
            try:
                if isinstance(awaited, MPI.Request):  # if it is null, a signal followed its last test
                    if awaited and not MPI.Request.Test(awaited, self._status):
                        return False
                elif isinstance(awaited, Request):
                    if not awaited._settle():
                        return False
                    awaited._consume(self._status)
                elif isinstance(awaited, OwnWait):
                    return awaited.has_come()
                elif not awaited():
                    return False
            except Exception as error:
                if is_interrupt(error):
                    raise
                if self._statuses:
                    error._status = self._status  # type: ignore[attr-defined]
                self._step(error)
            else:
                self._step()
        return True

    def _finish(self) -> None:
        while self._awaited is not None:  # it is an `OwnWait`
            self._step()
            if self._awaited is not None:
                _core.wait_until(self._poll, self)
        if self and self._deliver:  # one that was freed writes nothing
            self._value = self._deliver(self._value)

    def _report(self, status: MPI.Status | None) -> None:
        if status is not None:
            copy_status(self._status or MPI.Status(), status)

    def _release(self) -> None:
        self._deliver = None

    def _children(self) -> list[Any]:
        awaited = self._awaited
        if isinstance(awaited, OwnWait):
            return awaited.requests()
        return [awaited] if isinstance(awaited, Request | MPI.Request) else []

    def _cancel(self) -> None:
        """A child that refuses, such as a send, does not keep the others from being cancelled."""
        if not self._cancels:
            return super()._cancel()
        self._advance()
        refusals = []
        for child in self._children():
            try:
                if not is_over(child):
                    child.Cancel()
            except MPI.Exception as refusal:
                refusals.append(refusal)
        self._advance()  # the steps may have more to cancel, before a later call can match it
        if refusals:
            raise refusals[0]

    def _check_stall(self, seconds: float) -> None:
        if isinstance(self._awaited, OwnWait):
            self._awaited.look_for_failures()

    def _check_peers(self) -> None:
        self._check()

    def _parts(self) -> Iterable[Request]:
        ours = (child for child in self._children() if isinstance(child, Request))
        return [self, *(part for child in ours for part in child._parts())]

    def _describe(self) -> str:
        return describe(self._subject)


class PersistentComposite(Composite, Prequest):
    """Each `Start` makes new steps, and takes the first at once. `release` runs when it becomes null."""

    _persistent = True

    def __init__(
        self,
        make_steps: Callable[[], Steps[Any]],
        subject: object,
        release: Callable[[], object] = lambda: None,
        **options: Any,
    ) -> None:
        self._make_steps, self._on_release = make_steps, release
        super().__init__(each_of(()), subject, **options)

    def _begin(self) -> None:
        self._steps, self._status = self._make_steps(), None
        self._step()
        super()._begin()

    def _release(self) -> None:
        self._on_release()
        del self._make_steps, self._on_release


def each_of(awaited: Iterable[Awaited], buffers: object = None) -> Steps[None]:
    """`buffers` live until the end, even if a wait does not: mpi4py's reductions keep none."""
    yield from awaited


def _request_of(round: tuple[Any, int]) -> Any:
    """The request, or a null one if that round has ended and another has begun."""
    return (_core.still_current([round]) or [MPI.REQUEST_NULL])[0]


def _at_once() -> bool:
    return True

"""Blocking calls that a timeout, Ctrl-C or another signal breaks off.

The other ranks will match the call that was begun. So making it again must resume it, and must not begin a
second one. It counts as made again if its arguments and the values that it sends are the same.
"""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from mpi4py import MPI
from numpy.typing import NDArray

from ..binding import _core
from ..requests.composite import Composite, Steps, each_of
from ..requests.errors import Error
from ..requests.polling import is_over
from ..requests.request import Request
from .attributes import attached

_STILL_PENDING = (
    "The call is still pending. Make it again with the same values to resume it, or with new values to go "
    "on without its result. This error's `request` is the call: Wait for it, or Free it to go on."
)
_ONLY_AGAIN = "The call is still pending. Make it again, before any other collective call, to resume it."
_BROKEN_OFF = "The call was broken off half way, so its ranks can make no more collective calls together."


def significant_bytes(values: NDArray[Any]) -> bytes:
    """Equal for equal values. Padding is left out, since NumPy leaves garbage there."""
    if values.dtype.names:
        return b"".join(significant_bytes(values[name]) for name in values.dtype.names)
    if values.dtype.char in "gG" and np.finfo(np.longdouble).nmant == 63:  # x86's, of 10 bytes
        native = np.ascontiguousarray(values, values.dtype.char)
        return native.view(np.uint8).reshape(-1, np.dtype(np.longdouble).itemsize)[:, :10].tobytes()
    return values.tobytes()


def say_pending(error: BaseException, request: Request | None) -> None:
    """Without a `request`, the call can be resumed but not left behind."""
    advice = _ONLY_AGAIN if request is None else _STILL_PENDING
    if type(error) is TimeoutError and len(error.args) == 1:
        error.args = (f"{error.args[0]}\n{advice}",)
    else:
        error.add_note(advice)
    if request is not None:
        with suppress(AttributeError):
            error.request = request  # type: ignore[attr-defined]


def say_only_again(error: BaseException) -> None:
    """For a call of several stages, in place of what the interrupted stage has said."""
    for advice in _STILL_PENDING, _ONLY_AGAIN:
        if advice in getattr(error, "__notes__", ()):
            error.__notes__.remove(advice)
        if type(error) is TimeoutError and len(error.args) == 1:
            error.args = (str(error.args[0]).removesuffix(f"\n{advice}"),)
    vars(error).pop("request", None)
    say_pending(error, None)


class Offer(NamedTuple):
    """A rank's part in a tally: a value to reduce by `op`, or to broadcast from `root`, or neither."""

    value: object = None
    op: str = ""
    root: int = -1
    signature: int = 0
    declines: bool = False


class _Pending(NamedTuple):
    request: Composite
    call: object
    sent: object
    is_whole: bool

    def can_resume(self) -> bool:
        return bool(self.request) and not self.request._is_broken_off


class Turns(_core.Turns):
    """Calls that match in the order of their starts, such as the collective calls of one communicator."""

    _pending: _Pending | None

    def __init__(self, comm: MPI.Comm | None = None) -> None:
        self.comm = MPI.Intracomm(comm if comm and comm.Is_intra() else None)
        self.name: object = "its ranks"
        self.start_tally: Callable[[Offer, bool], tuple[_core.Tally, bool]] | None = None
        """Set while the ranks are a team."""
        self.most_broadcast_bytes = 0
        """That their tallies carry."""
        self.check_peers: Callable[[int, object], object] = lambda number, subject: None
        """Raises if the call with that number is known never to end."""
        self.announce: Callable[[str], Request] | None = None
        """In check mode, an agreement first waits for `announce(operation)`."""
        self._duplications: list[MPI.Request] = []

    def tally(self, offer: Offer, is_async: bool = False) -> tuple[_core.Tally, bool]:
        """A started tally, and whether it carries the offer or has declined it."""
        assert self.start_tally is not None
        return self.start_tally(offer, is_async)

    def resumable_call(self) -> object:
        return self._pending.call if self._pending and self._pending.can_resume() else None

    def take_handed(self) -> _core.Tally | None:
        """The tally that a shortcut has started for the very call that comes next.

        It stays `handed` until `run` has started that call, so the shortcut sees if a signal comes between.
        """
        if self.handed is not None:
            self.handed._operation = None
        return self.handed

    def run(
        self,
        call: object,
        steps: Steps[Any],
        subject: object,
        sent: Callable[[], object] = lambda: None,
        deliver: Callable[[Any], object] | None = None,
        is_whole: bool = True,
    ) -> Any:
        """Make a blocking call, or resume the pending one if it has an equal `call` and `sent()`.

        `steps` may outlast the call, so they must not touch the user's memory; `deliver` does that.
        Unless `is_whole`, the caller has more to do with the other ranks, so nobody can go on without it.
        """
        pending = self._pending
        if pending and pending.can_resume() and pending.call == call and pending.sent == sent():
            request = pending.request
            request._deliver = deliver
        else:
            request = self._next(steps, subject, deliver)
        try:
            if not request._is_active:
                request._start()
                self.begun += 1
            self._pending = self.handed = None
            if self._interrupt is not None:
                raise self._take_interrupt()
            return request.wait()
        except BaseException as error:
            if request._is_active:
                self._leave(_Pending(request, call, sent(), is_whole))
                if request._is_broken_off:
                    error.add_note(_BROKEN_OFF)
                elif not isinstance(error, MPI.Exception):
                    say_pending(error, request if is_whole else None)
            raise

    def _take_interrupt(self) -> BaseException:
        """What broke off the wait for the handed tally."""
        interrupt, self._interrupt = self._interrupt, None
        assert interrupt is not None
        return interrupt

    def start(
        self, steps: Steps[Any], subject: object, deliver: Callable[[Any], object] | None = None
    ) -> Composite:
        """Start a call whose first step makes all its MPI calls, so that later calls need not wait for it."""
        self._finish_pending(subject)
        request = self._next(steps, subject, deliver)._launch()
        self.begun += 1
        return request

    def start_duplicate(self) -> tuple[MPI.Intracomm, MPI.Request]:
        """An `Idup`, which later calls wait for, and which the caller completes.

        Open MPI starts each of its rounds whenever it gets to it, so they would match those of other calls.
        """
        self._finish_pending("Idup")
        copy, request = self.comm.Idup()
        self._duplications = [*filter(None, self._duplications), request]
        return copy, request

    def has_no_duplicate_under_way(self) -> bool:
        self._duplications = [each for each in self._duplications if not is_over(each)]
        return not self._duplications

    def _finish_pending(self, subject: object) -> None:
        if pending := self._pending:
            Composite(self._leaving_behind(pending, subject), pending.request)._launch().Wait()
            self._pending = None

    def queue(self, steps: Steps[Any], subject: object) -> Composite:
        """Start a call that later ones wait behind, and which the caller completes."""
        request = self._next(steps, subject, None)._launch()
        self.begun += 1
        self._leave(_Pending(request, object(), None, is_whole=True))
        return request

    def _leave(self, pending: _Pending) -> None:
        """The other ranks may need its later steps while this one waits for something else."""
        self._pending = pending
        pending.request._drive()

    def _next(self, steps: Steps[Any], subject: object, deliver: Callable[[Any], object] | None) -> Composite:
        if self.is_out_of_step:
            raise Error(MPI.ERR_OTHER, f"{subject}: a signal broke an earlier call off half way; end the job")
        if self._duplications:
            steps = in_turn(each_of([self.has_no_duplicate_under_way]), steps)
        if self._pending:
            steps = in_turn(self._leaving_behind(self._pending, subject), steps)
        return Composite(steps, subject, deliver, partial(self.check_peers, self.begun, subject))

    def require_in_step(self, subject: object) -> None:
        """Raise if a pending call cannot be left behind."""
        if (pending := self._pending) and (pending.request._is_broken_off or not pending.is_whole):
            raise Error(
                MPI.ERR_OTHER,
                f"{subject}: this rank was interrupted in another call ({pending.request}), so the ranks are "
                "out of step. Repeat that call; if this is it, it was too far along, so end the job",
            )

    def _leaving_behind(self, pending: _Pending, subject: object) -> Steps[None]:
        self.require_in_step(subject)
        pending.request._deliver = None
        return each_of([pending.request._is_over])


def in_turn(first: Steps[Any], second: Steps[Any]) -> Steps[Any]:
    yield from first
    return (yield from second)


def turns_of(comm: MPI.Comm) -> Turns:
    """Those of our collective calls on `comm`. Local."""
    return attached(comm, Turns)


def run_step(comm: MPI.Comm, call: object, steps: Steps[Any], subject: object) -> Any:
    """One collective step of a longer call, such as `save`. Only the first can be resumed."""
    return turns_of(comm).run(call, steps, subject, is_whole=False)

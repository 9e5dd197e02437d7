"""Blocking calls of several stages, which an interrupt can break off in any of them.

The repeated call runs from the top, and gets the result of each finished stage from a journal. The other
ranks need its remaining stages, so it cannot be left behind.
"""

from collections.abc import Callable, Hashable, Sequence
from contextvars import ContextVar
from itertools import starmap
from typing import Any, NamedTuple, TypeVar

from mpi4py import MPI

from ..requests.diagnosis import is_interrupt
from ..requests.errors import Error
from ..requests.native import NativeOperation, wait_for
from .interrupts import say_only_again

T = TypeVar("T")

_stages: ContextVar[tuple[list[Any], list[Any]]] = ContextVar("stages")
"""The results that the running call has yet to replay, last first; and all that it has."""


def once(stage: Callable[..., T], *args: Any) -> T:
    """`stage(*args)`, unless an earlier attempt got past it. If it waits, running it again must resume it."""
    unread, results = _stages.get()
    if not unread:
        results.extend(starmap(stage, (args,)))  # no signal handler runs between a C call and this store
    result: T = unread.pop() if unread else results[-1]
    return result


def exchange(start: Callable[[], MPI.Request], description: str, result: T, given: object = None) -> T:
    """The `result` that the first attempt's nonblocking call fills."""
    operation, result = once(lambda: (NativeOperation(start(), description, (given, result)), result))
    wait_for(operation)
    return result


def breaks_off(error: BaseException) -> bool:
    """Whether it came from outside the call, which has therefore not failed."""
    return not isinstance(error, Exception) or isinstance(error, TimeoutError) or is_interrupt(error)


class _Pending(NamedTuple):
    name: str
    identity: object
    kept: Any
    finish: Callable[[], object] | None


class Journal:
    """The interrupted call of each lane. One in the lane None also bars the calls of the others."""

    def __init__(self, _context: object = None) -> None:
        self.pending: dict[Hashable, _Pending] = {}

    def run(
        self,
        name: str,
        identity: Callable[[], object],
        body: Callable[[], T],
        lane: Hashable = None,
        outlasts: bool = False,
        done: Sequence[object] = (),
    ) -> T:
        """`body()`, whose stages use `once`. A call with the same `name` and `identity()` repeats it.

        One that `outlasts` its caller writes none of the user's memory, so another call may finish it.
        `done` has the results of any first stages that the caller has taken itself.
        """
        results = (self.take(name, identity, lane) if self.pending else None) or [*done]
        token = _stages.set((results[::-1], results))
        try:
            return body()
        except BaseException as error:
            self.break_off(error, name, identity, body, lane, outlasts, results)
            raise
        finally:
            _stages.reset(token)

    def break_off(
        self,
        error: BaseException,
        name: str,
        identity: Callable[[], object],
        body: Callable[[], object],
        lane: Hashable,
        outlasts: bool,
        done: Sequence[object] = (),
    ) -> None:
        """Keep the call that `run` has these arguments for, unless `error` is its own failure."""
        if breaks_off(error) and (done or lane is None):
            finish = (lambda: self.run(name, lambda: kept, body, lane, True)) if outlasts else None
            self.pending[lane] = _Pending(name, kept := identity(), done, finish)
            say_only_again(error)

    def keep(self, name: str, identity: object, kept: object, error: BaseException) -> None:
        """For a call that keeps its own place."""
        self.pending[None] = _Pending(name, identity, kept, None)
        say_only_again(error)

    def take(self, name: str, identity: Callable[[], object], lane: Hashable = None) -> Any:
        """What was kept of the call that this one repeats, if any. Raises if another is pending."""
        if lane is not None:
            self.require_rest(name)
        pending = self.pending.get(lane)
        if pending and pending.name == name and pending.identity == identity():
            return self.pending.pop(lane).kept
        self.require_rest(name, lane)
        return None

    def require_rest(self, name: str, lane: Hashable = None) -> None:
        if pending := self.pending.get(lane):
            if pending.finish is None:
                raise Error(
                    MPI.ERR_OTHER,
                    f"{name}: this rank was interrupted in an earlier call ({pending.name}), which the other "
                    "ranks need. Repeat that call first, with the same arguments and values, or end the job",
                )
            pending.finish()


def start_over() -> None:
    """The running call has undone its stages."""
    for stages in _stages.get():
        stages.clear()

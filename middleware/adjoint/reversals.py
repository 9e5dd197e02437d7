"""What a tape keeps of operations on distributed arrays. Requests are bound when it is reversed."""

from collections.abc import Callable, Hashable, Iterable
from functools import partial
from typing import Any

from ..arrays.nodes import Nodes
from ..arrays.sections import Subscriptable
from ..transfer.cache import recent
from .transposes import MoveAdjoint

MOST_BOUND_MOVES = 64


class Reversal:
    """The reverse of one call, however often it was recorded."""

    __slots__ = "_bind", "_idle", "_started"

    def __init__(self, bind: Callable[[], Any]) -> None:
        self._bind = bind
        self._idle: Any = None
        self._started: tuple[Any, ...] = ()

    @property
    def is_started(self) -> bool:
        return bool(self._started)

    @property
    def is_running(self) -> bool:
        return self._idle is not None and self._idle._is_active

    def run(self) -> None:
        if self._idle is None:
            self._idle = self._bind()
        if not self._idle._is_active:  # else it was interrupted
            self._idle.Start()
        self._idle.Wait()

    def start(self) -> None:
        request, self._idle = self._bind() if self._idle is None else self._idle, None
        request.Start()
        self._started += (request,)

    def finish(self) -> None:
        self._started[0].Wait()
        self._idle, self._started = self._started[0], self._started[1:]


class MoveReversal:
    """One recorded gmove. A program may use any number of sections, so only recent ones stay bound."""

    __slots__ = "_bound", "_lane", "_nodes", "_request", "_source", "_target"

    def __init__(self, bound: dict[Hashable, Any], nodes: Nodes, target: Any, source: Any, lane: Hashable):
        self._bound, self._nodes, self._target, self._source, self._lane = bound, nodes, target, source, lane
        self._request: Any = None

    @property
    def is_started(self) -> bool:
        return self._request is not None

    def run(self) -> None:
        if self._request is None:  # else it was interrupted
            self.start()
        self.finish()

    def start(self) -> None:
        bind = partial(MoveAdjoint, self._nodes, self._target, self._source, self._lane)
        key = _key(self._target), _key(self._source), self._nodes._grid.ranks, self._lane
        request = recent(self._bound, key, bind, MOST_BOUND_MOVES)
        request = bind() if request._is_active else request
        request.Start()
        self._request = request

    def finish(self) -> None:
        self._request.Wait()
        self._request = None


def started_among(steps: Iterable[object]) -> list[Reversal | MoveReversal]:
    """The reversals that a sweep over `steps` left between their start and their finish."""
    owners = (getattr(step, "__self__", None) for step in steps)
    reversals = dict.fromkeys(owner for owner in owners if isinstance(owner, Reversal | MoveReversal))
    return [reversal for reversal in reversals if reversal.is_started]


def _key(side: Any) -> Hashable:
    """The tape keeps the side alive for as long as the key is in use."""
    if not isinstance(side, Subscriptable):
        return id(side)
    section = side._as_section()
    return id(section._array), section._selection

"""What gmove does on this rank around an exchange: casting before it, and broadcasting after it."""

from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..context.context import Context
from ..geometry.plan import Loop, Move, Plan, Section
from ..gpu.devices import allocate, device_of, may_share_memory, view_of
from ..gpu.streams import Queue
from ..requests.request import Prequest, Request
from ..transfer.device_staging import common_device
from ..transfer.exchange import Exchange, bind
from ..transfer.holding import Label

Copy = tuple[NDArray[Any], NDArray[Any]]


def bind_staged(
    plan: Plan,
    context: Context,
    source: NDArray[Any],
    target: NDArray[Any],
    label: Label,
    add: bool = False,
    disjoint: bool = False,
    blocking: bool = False,
) -> Prequest:
    """`bind` for one array on each side, whose dtypes may differ. Local.

    Cells travel in the target's dtype, and one that fills many travels once.
    """
    disjoint = disjoint or not may_share_memory(source, target)
    sources, targets = [source], [target]
    before: list[Copy] = []
    after: list[Copy] = []

    def read(section: Section) -> Section:
        if source.dtype == target.dtype:
            return section
        cells = view_of(source, _once(section))
        sources.append(allocate(cells.shape, target.dtype, "C", device_of(source)))
        before.append((sources[-1], cells))
        return _all_of(len(sources) - 1, section.loops)

    def sent(move: Move) -> Move:
        once = move.source if add else _once(move.source)
        return move._replace(source=read(once))

    def received(move: Move) -> Move:
        once = move.source if add else _once(move.source)
        if once == move.source:
            return move
        targets.append(allocate((1, *once.shape), target.dtype, "C", device_of(target)))
        after.append((view_of(target, move.target), targets[-1]))
        return move._replace(target=_all_of(len(targets) - 1, once.loops))

    copies = plan.copies
    if disjoint and not add and source.dtype != target.dtype and device_of(source) == device_of(target):
        before += [(view_of(target, move.target), view_of(source, move.source)) for move in copies]
        copies = ()
    staged = Plan(
        sends=tuple(map(sent, plan.sends)),
        receives=tuple(map(received, plan.receives)),
        copies=tuple(move._replace(source=read(move.source)) for move in copies),
    )
    apart = disjoint or source.dtype != target.dtype
    exchange = bind(staged, context, sources, targets, label, add, apart, blocking)
    if not before and not after:
        return exchange
    return StagedExchange(exchange, before, after, common_device(label.operation, [source, target]))


def _once(section: Section) -> Section:
    """The section without repeats."""
    return section._replace(loops=tuple(loop if loop.step else Loop(0, 0, 1) for loop in section.loops))


def _all_of(slot: int, loops: tuple[Loop, ...]) -> Section:
    """A staging array shaped like `view_of`, walked as `loops` walk the original."""
    walk = tuple(Loop(k, 1 if loop.step else 0, loop.length) for k, loop in enumerate(loops, 1))
    return Section(slot, (0,) * (len(loops) + 1), walk)


class StagedExchange(Prequest):
    """An exchange with NumPy's or CuPy's assignments before each start and after each completion."""

    def __init__(self, exchange: Exchange, before: list[Copy], after: list[Copy], device: int | None) -> None:
        self._exchange, self._before, self._after = exchange, before, after
        self._turn: Callable[[], AbstractContextManager[None]] = nullcontext
        if device is not None:
            queue = Queue(device)
            queue.memory += before, after
            self._turn = queue.turn
        self._open(persistent=True, driven=True)

    def _begin(self) -> None:
        # An error for an overflow would come on this rank alone, and leave the others waiting.
        with np.errstate(all="ignore"), self._turn():
            _assign(self._before)
        self._exchange.Start()

    def _poll(self) -> bool:
        return self._exchange._advance()

    def _finish(self) -> None:
        self._exchange.Wait()
        if not self._exchange._is_discarded:
            with self._turn():
                _assign(self._after)

    def _release(self) -> None:
        self._before, self._after, self._turn = [], [], nullcontext
        if self._exchange:
            self._exchange.Free()

    def _parts(self) -> Iterable[Request]:
        return self, self._exchange

    def _describe(self) -> str:
        return str(self._exchange)


def _assign(copies: list[Copy]) -> None:
    for target, source in copies:
        target[...] = source

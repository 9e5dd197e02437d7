"""Runs a plan on a framework's buffers. After the first run, binding/runner.c does that by itself."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import NDArray

from ..arrays.checks import ArgumentCheck, run_after
from ..arrays.nodes import Nodes
from ..arrays.tasks import require_members
from ..binding import _core
from ..context.agreement import digest
from ..requests.settings import settings
from ..transfer import holding
from ..transfer.binding import Planner
from ..transfer.exchange import Label
from ..transfer.work import Work
from .batches import View
from .deadlocks import Lookout
from .maps import Arrays, Map, Runner, only_thread

STREAM = "frameworks"
"""These calls all block, so they can share one. Ranks that differ in them then get an error, not a hang."""

_counts: WeakKeyDictionary[object, dict[Hashable, NDArray[np.uint32]]] = WeakKeyDictionary()


def count_of(owner: object, key: Hashable) -> NDArray[np.uint32]:
    """Of the calls on some arrays. It lasts as long as `owner`, and no rank may lose it sooner."""
    return _counts.setdefault(owner, {}).setdefault(key, np.zeros(1, np.uint32))


class Placed(NamedTuple):
    """A slot of a work that is one of the runner's buffers."""

    buffer: int
    view: View


Slot = Placed | NDArray[Any]


@dataclass
class Recipe:
    """A `Work`, but for its buffers. The stream of its `label` names the arrays."""

    node_sets: Sequence[Nodes]
    """The first has the context."""
    label: Label
    count: NDArray[np.uint32]
    planner: Planner
    sources: Sequence[Slot]
    targets: Sequence[Slot]
    operands: Arrays
    adds: bool
    signed: Arrays = ()
    profiles: Mapping[tuple[int, int], Slot] = field(default_factory=dict)

    @property
    def slots(self) -> list[Slot]:
        return [*self.sources, *self.targets, *self.operands, *self.profiles.values()]


class _BufferWork(Work):
    """Unless it `keeps_buffers`, it serves only a runner, which puts their addresses in."""

    def __init__(self, recipe: Recipe, buffers: Arrays, number: int, keeps_buffers: bool = True) -> None:
        def array(slot: Slot) -> NDArray[Any]:
            return slot.view(buffers[slot.buffer]) if isinstance(slot, Placed) else slot

        self._recipe, self._number, self._keeps_buffers = recipe, number, keeps_buffers
        super().__init__(
            recipe.node_sets[0]._context,
            recipe.label._replace(stream=STREAM),
            recipe.planner,
            list(map(array, recipe.sources)),
            list(map(array, recipe.targets)),
            recipe.operands,
            recipe.adds,
            disjoint=True,
            signed=recipe.signed,
            profiles={key: array(slot) for key, slot in recipe.profiles.items()},
        )

    def _take(self, label: Label, arrays: tuple[Any, ...], owners: list[object], runs_ahead: bool) -> None:
        self._call_digest ^= digest(self._recipe.label.stream) ^ self._number
        if not self._keeps_buffers:
            pairs = zip(self._recipe.slots, arrays, strict=True)
            arrays = tuple(None if isinstance(slot, Placed) else array for slot, array in pairs)
        super()._take(label, arrays, owners, runs_ahead)

    @property
    def is_compiled(self) -> bool:
        """Whether it takes no step by NumPy or on a GPU, which would need arrays."""
        programs = *self.binding.programs, *(leg.program for leg in self.binding.legs)
        return not self._gpus and all(isinstance(each, _core.Program | None) for each in programs)


class ExchangeRunner(Runner):
    def __init__(self, map: Map, recipe: Recipe) -> None:
        super().__init__(map)
        self._recipe = recipe
        self._idle: dict[object, Any] = {}
        """The exchange of the last run on the host, by its binding."""

    def _run(self, buffers: Arrays, number: int) -> int:
        recipe = self._recipe
        for nodes in recipe.node_sets:
            require_members(self.name, nodes)
        recipe.node_sets[0]._context.service(Lookout)
        work = _BufferWork(recipe, buffers, number if self.is_derivative else 0)
        if not holding.resume(work):
            recipe.count += not self.is_derivative
            work.exchange, checks = self._idle.pop(work.binding, None), self._checks(number)
            run_after([check.start() for check in checks], work.claim, work)
            if not work._gpus:
                self._idle = {work.binding: work.exchange}
            if work.is_compiled and not settings().check:
                self._teach(_BufferWork(recipe, buffers, 0, keeps_buffers=False), work.exchange)
        return number if self.is_derivative else int(recipe.count[0])

    def _checks(self, number: int) -> list[ArgumentCheck]:
        label = self._recipe.label
        assert isinstance(label.arguments, dict)
        arguments = {"array": label.subject, **label.arguments, "number of its call": number}
        node_sets = self._recipe.node_sets if settings().check else ()
        return [ArgumentCheck(nodes, label._replace(stream=STREAM), arguments) for nodes in node_sets]

    def _teach(self, work: Work, exchange: Any) -> None:
        work.exchange = exchange
        buffers = tuple(slot.buffer if isinstance(slot, Placed) else -1 for slot in self._recipe.slots)
        self._learn(work, buffers, self._recipe.count.ctypes.data, only_thread())

    def _hold(self, buffers: Arrays, number: int, exchange: Any, error: BaseException) -> None:
        self._idle = {}
        holding.hold(exchange, _BufferWork(self._recipe, buffers, 0), error)

"""gmove between two tensors."""

from math import prod
from typing import Any

import numpy as np

from ..arrays.assignment import assignment_of, parties, shares_among
from ..arrays.sections import ArraySection, Subscriptable
from ..geometry.assignment import plan_assignment
from ..geometry.plan import Plan
from .batches import View, batched
from .exchange_runner import ExchangeRunner, Placed, Recipe, count_of
from .halo_maps import batch_of
from .maps import Communication, Form, Map, Shape
from .transposes import reversed_move_plan


class Gmove(Communication):
    name, in_place = "gmove", 1

    def __init__(self, target: Form, source: Form, target_like: object, source_like: object) -> None:
        if target.dtype != source.dtype:
            raise TypeError(f"target has dtype {target.dtype} and source {source.dtype}; convert one of them")
        self.inputs, self.outputs = [target, source], [target]
        sides = ("target", target, target_like), ("source", source, source_like)
        batches = [_batch(*side) for side in sides if side[2] is not None]
        self._batch = batch = batches[0] if batches else ()
        if any(form.shape[: len(batch)] != batch for form in self.inputs) or len(set(batches)) > 1:
            raise ValueError(
                f"target has shape {target.shape} and source {source.shape}; give both the same batch axes"
            )
        taker, giver = (
            _side(name, Form(form.shape[len(batch) :], form.dtype), like) for name, form, like in sides
        )
        self._nodes = parties("gmove", taker, giver)
        assignment = assignment_of("gmove", self._nodes, taker, giver)
        self._label, self._arguments = assignment.label, assignment.planner[1:]
        self._blocks = assignment.target.memory.shape, assignment.source.memory.shape
        plan = plan_assignment(*self._arguments)  # it raises if the sides do not fit
        moved = sum(move.target.size for move in (*plan.sends, *plan.receives))
        self.nbytes = 2 * moved * prod(batch) * target.dtype.itemsize
        # All executing nodes take part in a gmove into a local tensor, so their ranks are part of the key.
        owner = [*shares_among(target_like, source_like), self._nodes._context][0]
        self._count = count_of(owner, (self._label.stream, self._nodes._grid.ranks))

    def runner(self, map: Map) -> ExchangeRunner:
        batch, dtype = (*map.stacked, *self._batch), self.inputs[0].dtype
        target, source = (View.of_block(batch, block) for block in self._blocks)
        if map.is_reverse:  # the buffers are the adjoint of the result, and then those of the two inputs
            sources, targets = [Placed(1, target)], [Placed(2, source), Placed(1, target)]
        else:
            sources, targets = [Placed(1, source)], [Placed(2, target)]
        assert isinstance(self._label.arguments, dict)
        label = self._label._replace(
            operation=repr(map), arguments=self._label.arguments | {"batch axes": batch}
        )
        planner, zeros = (_plan, map.is_reverse, batch, *self._arguments), [np.zeros(1, dtype)] * len(targets)
        recipe = Recipe([self._nodes], label, self._count, planner, sources, targets, zeros, map.is_reverse)
        return ExchangeRunner(map, recipe)


def _plan(is_reverse: bool, batch: Shape, *arguments: Any) -> Plan:
    plan = reversed_move_plan(True, *arguments) if is_reverse else plan_assignment(*arguments)
    return batched(plan, [batch, batch])


def _batch(name: str, form: Form, like: object) -> Shape:
    if not isinstance(like, Subscriptable):
        raise TypeError(
            f"{name}_like={like!r}: pass an mw.Array, a section of one, or None for a local tensor"
        )
    return batch_of(name, form, like._as_section()._array)


def _side(name: str, form: Form, like: Any) -> Any:
    """A side of `mw.gmove` with the tensor's dtype. Its memory is never touched."""
    if like is None:
        return np.empty(*form)
    section = like._as_section()
    return ArraySection(section._array._twin(name, np.empty(*form)), section._selection)

"""The adjoints of reflect, reduce_shadow and gmove: their plans, transposed, run with addition."""

from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from ..arrays.assignment import assignment_of
from ..arrays.halo import REFLECT, halo_label, halo_plan, halo_work, planner_of, values_of
from ..arrays.nodes import Nodes
from ..arrays.share import Share
from ..geometry.assignment import plan_assignment
from ..geometry.cutting import slab_plans
from ..geometry.halo_options import HaloOptions
from ..geometry.plan import Drain, Fill, Plan, Section
from ..gpu.devices import may_share_memory
from ..transfer.work import Work


def _written(plan: Plan) -> list[Section]:
    return [*(move.target for move in (*plan.receives, *plan.copies)), *(fill.target for fill in plan.fills)]


def _halo_adjoint_plan(operation: str, *arguments: Any) -> Plan:
    return reversed_halo_plan(operation, halo_plan(operation, *arguments))


def reversed_halo_plan(operation: str, forward: Plan) -> Plan:
    zeroed = _written(forward) if operation == REFLECT else ()
    return replace(forward.transposed(), fills=tuple(Drain(section, 0) for section in zeroed))


def halo_adjoint(
    adjoints: Sequence[Share], operation: str, options: Sequence[HaloOptions], overlaps: bool
) -> Work:
    """For zeroed `options`. With `overlaps`, the user's adjoint work runs between the start and the wait."""
    label = halo_label(f"reverse of {operation}", adjoints, options)
    # Reverse starts come in the order of the forward waits, which may differ between ranks.
    label = label._replace(stream=(label.stream, operation, options))
    # Until its wait, reduce_shadow lets the user write the cells whose adjoints it reads.
    disjoint = operation == REFLECT or not overlaps
    return halo_work(operation, adjoints, options, _halo_adjoint_plan, label, adds=True, disjoint=disjoint)


def slab_adjoints(
    adjoints: Sequence[Share], options: Sequence[HaloOptions], axis: int, slabs: int
) -> dict[int, Work]:
    """Of a partitioned reflect, by slab, if it has moves here. Number `slabs` is what leaves at `Start`."""
    context, cells = adjoints[0].nodes._context, [each.padded for each in adjoints]
    plan = halo_plan(*planner_of(halo_plan, REFLECT, adjoints, options)[1:])
    sends, receives, copies = (
        tuple(move for move in moves if move.source.slot)
        for moves in (plan.sends, plan.receives, plan.copies)
    )
    parts = [
        *slab_plans(plan, adjoints[0].layout, context.rank, axis, slabs),
        Plan(sends, receives, copies, plan.fills),
    ]
    label, values = (
        halo_label("reverse of partitioned reflect", adjoints, options),
        values_of(adjoints, options),
    )

    def work(slab: int, part: Plan) -> Work:
        own = label._replace(stream=(label.stream, options, axis, slabs, slab))
        return Work(
            context, own, reversed_halo_plan(REFLECT, part), cells, cells, adds=True, disjoint=True, **values
        )

    return {slab: work(slab, part) for slab, part in enumerate(parts) if part != Plan()}


def reversed_move_plan(has_source: bool, *arguments: Any) -> Plan:
    """Its targets are the adjoints of the source and of the target."""
    forward = plan_assignment(*arguments)
    fills = tuple(Fill(section._replace(slot=1), 0) for section in _written(forward))
    return replace(forward.transposed() if has_source else Plan(), fills=fills)


def move_adjoint(nodes: Nodes, target: Any, source: Any, lane: Hashable) -> Work:
    """Adds the adjoint of a gmove's target to that of its source, if it has one, and zeroes it."""
    forward = assignment_of("reverse of gmove", nodes, target, 0 if source is None else source)
    label = forward.label._replace(stream=("reverse", forward.label.stream, repr(forward.arguments), lane))
    given, taken = forward.target.memory, forward.source.memory
    targets, terms = [taken, given], given if taken.dtype.kind == "c" else given.real
    planner = reversed_move_plan, source is not None, *forward.planner[1:]
    zeros = [np.zeros(1, each.dtype) for each in targets]
    return Work(
        nodes._context, label, planner, [terms], targets, zeros, True, not may_share_memory(given, taken)
    )

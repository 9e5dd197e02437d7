"""The adjoints of reflect, reduce_shadow and gmove: their plans, transposed, run with addition."""

from collections.abc import Callable, Hashable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from ..arrays.array import Array
from ..arrays.assignment import assignment_of
from ..arrays.halo import REFLECT, Halo, halo_label
from ..arrays.nodes import Nodes
from ..arrays.staging import bind_staged
from ..geometry.halo_options import Constant, HaloOptions
from ..geometry.plan import Drain
from ..gpu.devices import may_share_memory
from ..requests.request import Prequest
from ..transfer.exchange import bind


def linear_part(options: HaloOptions) -> HaloOptions:
    """The options with every constant wall at zero."""

    def zeroed(side: Any) -> Any:
        return Constant(bytes(side.dtype.itemsize), side.dtype) if isinstance(side, Constant) else side

    return options._replace(wall=tuple((zeroed(lo), zeroed(hi)) for lo, hi in options.wall))


def halo_call(
    array: Array, operation: str, options: HaloOptions, async_id: int | None
) -> Callable[[], object]:
    """The plain operation, for options that have been checked."""
    width, periodic, orthogonal, walls = options
    wall = tuple(tuple(_spelled(side) for side in sides) for sides in walls)
    return partial(getattr(array, operation), width, periodic, orthogonal, async_id, wall)


def _spelled(side: Any) -> Any:
    return np.asarray(side.value).item() if isinstance(side, Constant) else side


def bind_halo_adjoint(adjoint: Halo, operation: str, options: HaloOptions, overlaps: bool) -> Prequest:
    """With `overlaps`, the user's adjoint work runs between the start and the wait. Local."""
    forward = adjoint.plan(operation, options)
    plan = forward.transposed()
    if operation == REFLECT:
        written = [each.target for each in (*forward.receives, *forward.copies)]
        written += [fill.target for fill in forward.fills]
        plan = replace(plan, fills=tuple(Drain(section, 0) for section in written))
    label = halo_label(f"reverse of {operation}", [adjoint], [options])
    # Reverse starts come in the order of the forward waits, which may differ between ranks.
    label = label._replace(stream=(label.stream, operation, options))
    # Until its wait, reduce_shadow lets the user write the cells whose adjoints it reads.
    disjoint = operation == REFLECT or not overlaps
    return bind(plan, adjoint.nodes._context, [adjoint.padded], [adjoint.padded], label, True, disjoint)


class MoveAdjoint:
    """Adds the adjoint of a gmove's target to that of its source, if it has one, and zeroes it. Local."""

    def __init__(self, nodes: Nodes, target: Any, source: Any, lane: Hashable) -> None:
        self._zeroing = assignment_of("gmove", nodes, target, 0).bind()
        self._sum, self._zeroes_early = None, False
        if source is None:
            return
        forward = assignment_of("reverse of gmove", nodes, target, source)
        given, taken = forward.target.memory, forward.source.memory
        label = forward.label._replace(
            stream=("reverse", forward.label.stream, repr(forward.arguments), lane)
        )
        given = given if taken.dtype.kind == "c" else given.real
        self._sum = bind_staged(forward.plan.transposed(), nodes._context, given, taken, label, add=True)
        # Where a cell may be on both sides, the start copies all that it reads, and the wait adds.
        self._zeroes_early = may_share_memory(given, taken)

    @property
    def _is_active(self) -> bool:
        return self._sum is not None and self._sum._is_active

    def Start(self) -> None:
        if self._sum is not None:
            self._sum.Start()
        if self._zeroes_early:
            self._zero()

    def Wait(self) -> None:
        if self._sum is not None:
            self._sum.Wait()
        if not self._zeroes_early:
            self._zero()

    def _zero(self) -> None:
        self._zeroing.Start()
        self._zeroing.Wait()

"""From an array's halo options to a plan, and from plans to a bound request."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from numpy.typing import NDArray

from ..geometry.halo import reflect_plan
from ..geometry.halo_options import HaloOptions, halo_options
from ..geometry.layout import Layout
from ..geometry.plan import Plan
from ..transfer.exchange import Exchange, bind
from ..transfer.holding import Label
from .nodes import Nodes

REFLECT, REDUCE_SHADOW = "reflect", "reduce_shadow"

# The fields of one simulation mostly share a layout.
_reflect_plan = lru_cache(maxsize=64)(reflect_plan)


@dataclass(frozen=True, eq=False)
class Halo:
    """What exchanges need of an array. Requests keep this, never the array, which keeps them."""

    layout: Layout
    nodes: Nodes
    padded: NDArray[Any]
    identity: Hashable
    order: str
    subject: str

    def options(
        self, operation: str, width: object, periodic: object, orthogonal: object, wall: object
    ) -> HaloOptions:
        dtype = self.padded.dtype
        if operation == REDUCE_SHADOW and dtype.kind not in "iufcm":
            raise TypeError(
                f"reduce_shadow adds cells, which dtype={dtype} does not allow; use a numeric dtype"
            )
        return halo_options(self.layout, dtype, width, periodic, orthogonal, wall)

    def plan(self, operation: str, options: HaloOptions) -> Plan:
        plan = _reflect_plan(self.layout, self.nodes._context.rank, options, self.order)
        return plan.transposed() if operation == REDUCE_SHADOW else plan


def halo_label(operation: str, halos: Sequence[Halo], options: Sequence[HaloOptions]) -> Label:
    subject = " and ".join(halo.subject for halo in halos)
    return Label(operation, subject, tuple(halo.identity for halo in halos), tuple(options))


def bind_halos(
    operation: str, halos: Sequence[Halo], options: Sequence[HaloOptions], blocking: bool = False
) -> Exchange:
    """One inactive request for several arrays, each with its own options. Local."""
    plan = Plan.join(halo.plan(operation, each) for halo, each in zip(halos, options, strict=True))
    arrays, context = [halo.padded for halo in halos], halos[0].nodes._context
    label = halo_label(operation, halos, options)
    return bind(
        plan, context, arrays, arrays, label, add=operation == REDUCE_SHADOW, disjoint=True, blocking=blocking
    )

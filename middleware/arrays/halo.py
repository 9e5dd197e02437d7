"""From a call of reflect or reduce_shadow to its work, and to the way of running that."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import partial
from itertools import product
from operator import attrgetter
from typing import Any

from ..geometry.boundaries import boundary_plan
from ..geometry.ghosts import ghost_plan
from ..geometry.halo import reflect_plan
from ..geometry.halo_options import HaloOptions, halo_options
from ..geometry.layout import Layout
from ..geometry.plan import Plan
from ..geometry.remembering import remembered
from ..requests.async_ids import checked_async_id
from ..requests.settings import settings
from ..transfer.binding import Planner
from ..transfer.exchange import Label
from ..transfer.work import Work
from .checks import ArgumentCheck, run_checked, sharing_errors
from .profiles import profile_views, require_apart
from .seams import with_seams
from .share import Share
from .tasks import require_members

REFLECT, REDUCE_SHADOW = "reflect", "reduce_shadow"
_IDENTITY, _SUBJECT, _PADDED, _NODES = map(attrgetter, ("identity", "subject", "padded", "nodes"))


def checked_options(
    operation: str, shares: Sequence[Share], arguments: Sequence[object], blocking: bool = True
) -> tuple[list[Share], list[HaloOptions]]:
    """The arrays of a call, followed by those that only its seams name, and the options of each.

    The arguments are (width, periodic, orthogonal, wall, seams), where `...` stands for an array's default.
    In check mode, the other ranks learn of an error.
    """
    for share in shares:
        require_members(operation, share.nodes)
    if operation == REDUCE_SHADOW and len(set(shares)) < len(shares):
        raise ValueError(
            "reduce_shadow names an array twice, whose shadows would be added twice; name it once"
        )
    stream, node_sets, seams = tuple(map(_IDENTITY, shares)), list(map(_NODES, shares)), arguments[-1]
    with sharing_errors(node_sets, operation, stream, blocking) if settings().check else nullcontext():
        options = [_options_of(operation, share, shares, arguments) for share in shares]
        if seams is None:
            return list(shares), options
        everything, options = with_seams(shares, options, seams)
    for share in everything[len(shares) :]:
        require_members(operation, share.nodes)
    return everything, options


def with_defaults(share: Share, arguments: Sequence[object]) -> tuple[object, ...]:
    """All but the seams."""
    width, periodic, orthogonal, wall, _ = arguments
    return (
        width,
        share.periodic if periodic is ... else periodic,
        orthogonal,
        share.wall if wall is ... else wall,
    )


def _options_of(
    operation: str, share: Share, shares: Sequence[Share], arguments: Sequence[object]
) -> HaloOptions:
    if (dtype := share.padded.dtype).kind not in "iufcm" and operation == REDUCE_SHADOW:
        raise TypeError(f"reduce_shadow adds cells, which dtype={dtype} does not allow; use a numeric dtype")
    options = remembered(halo_options, (share.layout, dtype), with_defaults(share, arguments))
    if options.profiles and share.nodes.is_member:
        for profile, other in product(profile_views(share.layout, share.padded, options).values(), shares):
            require_apart(profile, other.padded)
    return options


def halo_plan(operation: str, rank: int, *arrays: tuple[Layout, HaloOptions, str]) -> Plan:
    plans = [
        (ghost_plan if layout.has_ghosts else reflect_plan)(layout, rank, options, order)
        for layout, options, order in arrays
    ]
    plan = Plan.join(plans) if len(plans) > 1 else plans[0]
    for slot, (_, options, order) in enumerate(arrays):
        if options.boundary_sides:
            plan += boundary_plan([layout for layout, *_ in arrays], slot, rank, options, order)
    return plan.transposed() if operation == REDUCE_SHADOW else plan


def planner_of(
    plan: Callable[..., Plan], operation: str, shares: Sequence[Share], options: Sequence[HaloOptions]
) -> Planner:
    arrays = [(share.layout, own.zeroed, share.order) for share, own in zip(shares, options, strict=True)]
    return plan, operation, shares[0].nodes._context.rank, *arrays


def values_of(shares: Sequence[Share], options: Sequence[HaloOptions]) -> dict[str, Any]:
    """What a work needs of the walls. They are its operands, so walls that differ in them share a binding."""
    values: dict[str, Any] = {"operands": [], "signed": [], "profiles": {}}
    for slot, (share, own) in enumerate(zip(shares, options, strict=True)):
        values["operands"].append(own.operands)
        values["signed"].append(own.signed)
        if own.profiles and share.nodes.is_member:
            views = profile_views(share.layout, share.padded, own)
            values["profiles"] |= {(slot, operand): view for operand, view in views.items()}
    return values


def halo_work(
    operation: str,
    shares: Sequence[Share],
    options: Sequence[HaloOptions],
    plan: Callable[..., Plan] = halo_plan,
    label: Label | None = None,
    adds: bool = False,
    disjoint: bool = True,
) -> Work:
    """For several arrays, each with its own options."""
    context, arrays = shares[0].nodes._context, list(map(_PADDED, shares))
    planner, values = planner_of(plan, operation, shares, options), values_of(shares, options)
    label, adds = label or halo_label(operation, shares, options), adds or operation == REDUCE_SHADOW
    return Work(
        context, label, planner, arrays, arrays, adds=adds, disjoint=disjoint, owners=shares, **values
    )


def halo_label(operation: str, shares: Sequence[Share], options: Sequence[HaloOptions]) -> Label:
    """The values of walls are no part of it. The work signs them, as its operands.

    Nor are the seams part of the stream, so that ranks which differ in them get an error.
    """
    named, outlines = [], []
    for share, own in zip(shares, options, strict=True):
        named += [share] * (not own.is_only_a_source)
        outlines.append(f"a seam from {share.subject}" if own.is_only_a_source else own.outline)
    return Label(
        operation, " and ".join(map(_SUBJECT, named)), tuple(map(_IDENTITY, named)), " and ".join(outlines)
    )


def halo_checks(
    operation: str, shares: Sequence[Share], options: Sequence[HaloOptions]
) -> list[ArgumentCheck]:
    label = halo_label(operation, shares, options)
    return [
        ArgumentCheck(share.nodes, label, {"array": label.subject, **own.arguments})
        for share, own in zip(shares, options, strict=True)
        if not own.is_only_a_source
    ]


def halo_action(
    operation: str, shares: Sequence[Share], options: Sequence[HaloOptions], async_id: int | None
) -> Callable[[], object]:
    """What to call, each time that the program makes this call."""
    async_id = None if async_id is None else checked_async_id(async_id)
    work = halo_work(operation, shares, options)
    if settings().check:
        return partial(run_checked, work, halo_checks(operation, shares, options), async_id)
    return action_of(work, async_id)


def action_of(work: Work, async_id: int | None) -> Callable[[], object]:
    if async_id is None:
        return work
    vars(action := partial(work.start, async_id))["varied"] = work.varied
    return action

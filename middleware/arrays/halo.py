"""From a call of reflect or reduce_shadow to its work, and to the way of running that."""

from collections.abc import Callable, Sequence
from functools import partial
from operator import attrgetter

from ..geometry.halo import reflect_plan
from ..geometry.halo_options import HaloOptions, halo_options
from ..geometry.layout import Layout
from ..geometry.plan import Plan
from ..geometry.remembering import remembered
from ..requests.async_ids import checked_async_id
from ..requests.settings import settings
from ..transfer.exchange import Label
from ..transfer.work import Work
from .checks import ArgumentCheck, run_checked, sharing_errors
from .share import Share
from .tasks import require_members

REFLECT, REDUCE_SHADOW = "reflect", "reduce_shadow"
_IDENTITY, _SUBJECT, _OUTLINE = attrgetter("identity"), attrgetter("subject"), attrgetter("outline")


def checked_options(
    operation: str, shares: Sequence[Share], arguments: Sequence[object], blocking: bool = True
) -> list[HaloOptions]:
    """Each array's (width, periodic, orthogonal, wall), where `...` stands for the array's default.

    In check mode, the other ranks learn of an error.
    """
    for share in shares:
        require_members(operation, share.nodes)
    if not settings().check:
        return [_options_of(operation, share, arguments) for share in shares]
    with sharing_errors(shares[0].nodes, operation, tuple(map(_IDENTITY, shares)), blocking):
        return [_options_of(operation, share, arguments) for share in shares]


def with_defaults(share: Share, arguments: Sequence[object]) -> tuple[object, ...]:
    width, periodic, orthogonal, wall = arguments
    return (
        width,
        share.periodic if periodic is ... else periodic,
        orthogonal,
        share.wall if wall is ... else wall,
    )


def _options_of(operation: str, share: Share, arguments: Sequence[object]) -> HaloOptions:
    if (dtype := share.padded.dtype).kind not in "iufcm" and operation == REDUCE_SHADOW:
        raise TypeError(f"reduce_shadow adds cells, which dtype={dtype} does not allow; use a numeric dtype")
    return remembered(halo_options, (share.layout, dtype), with_defaults(share, arguments))


def halo_plan(operation: str, rank: int, *arrays: tuple[Layout, HaloOptions, str]) -> Plan:
    plans = [reflect_plan(layout, rank, options, order) for layout, options, order in arrays]
    plan = Plan.join(plans) if len(plans) > 1 else plans[0]
    return plan.transposed() if operation == REDUCE_SHADOW else plan


def halo_work(
    operation: str,
    shares: Sequence[Share],
    options: Sequence[HaloOptions],
    plan: Callable[..., Plan] = halo_plan,
    label: Label | None = None,
    adds: bool = False,
    disjoint: bool = True,
) -> Work:
    """For several arrays, each with its own options. Wall values are operands, so they share a binding."""
    context, arrays, operands, plan_arguments = shares[0].nodes._context, [], [], []
    for share, own in zip(shares, options, strict=True):
        arrays.append(share.padded)
        operands.append(own.operands)
        plan_arguments.append((share.layout, own.zeroed, share.order))
    planner = plan, operation, context.rank, *plan_arguments
    label, adds = label or halo_label(operation, shares, options), adds or operation == REDUCE_SHADOW
    return Work(context, label, planner, arrays, arrays, operands, adds, disjoint, owners=shares)


def halo_label(operation: str, shares: Sequence[Share], options: Sequence[HaloOptions]) -> Label:
    """The values of walls are no part of it. The work signs them, as its operands."""
    subject = " and ".join(map(_SUBJECT, shares))
    return Label(operation, subject, tuple(map(_IDENTITY, shares)), " and ".join(map(_OUTLINE, options)))


def halo_checks(
    operation: str, shares: Sequence[Share], options: Sequence[HaloOptions]
) -> list[ArgumentCheck]:
    label = halo_label(operation, shares, options)
    return [
        ArgumentCheck(share.nodes, label, {"array": label.subject, **own.arguments})
        for share, own in zip(shares, options, strict=True)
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

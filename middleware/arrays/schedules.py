"""The bound halo requests that an array keeps, and how a call of reflect or reduce_shadow runs one."""

from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial

from ..binding.replay import Action
from ..geometry.halo_options import HaloOptions
from ..requests.async_ids import checked_async_id, join_async
from ..requests.request import Prequest
from ..requests.settings import settings
from ..transfer.cache import recent
from ..transfer.holding import Work, resume
from .async_checks import ArgumentCheck, Checked, SourceWatch, run_after, sharing_errors
from .halo import REDUCE_SHADOW, Halo, bind_halos, halo_label
from .tasks import require_members

MOST_SCHEDULES = 8
MOST_REQUESTS_PER_SCHEDULE = 2


class Schedule:
    """One operation with one set of options on one array."""

    def __init__(self, halo: Halo, operation: str, options: HaloOptions) -> None:
        self.halo, self.operation, self.options = halo, operation, options
        self._requests: list[Prequest] = []
        label, plan, cells = (
            halo_label(operation, [halo], [options]),
            halo.plan(operation, options),
            halo.padded,
        )
        self.work = Work(halo.nodes._context, label, plan, cells, cells, adds=operation == REDUCE_SHADOW)

    def idle_request(self) -> Prequest:
        for kept in self._requests:
            if not kept._is_active:
                return kept
        request = bind_halos(self.operation, [self.halo], [self.options], blocking=True)
        request.work = self.work
        if len(self._requests) < MOST_REQUESTS_PER_SCHEDULE:
            self._requests.append(request)
        return request

    def start(self, async_id: int) -> None:
        request = self.idle_request()
        request.Start()
        join_async(async_id, request)

    def run_checked(self) -> None:
        if not resume(self.work):
            (check,) = _checks(self.operation, [self.halo], [self.options])
            run_after(check.start(), self.idle_request(), self.work)

    def start_checked(self, async_id: int) -> None:
        request = checked(self.idle_request(), self.operation, [self.halo], [self.options], persistent=False)
        join_async(async_id, request)


class Schedules:
    """An array's most recently used schedules."""

    def __init__(self, halo: Halo) -> None:
        self._halo = halo
        self._recent: dict[tuple[str, HaloOptions], Schedule] = {}

    def action(self, operation: str, async_id: int | None, *arguments: object) -> Action:
        """What the call comes to, each time it is made with these arguments."""
        (options,) = checked_options(operation, [self._halo], arguments, share_errors=async_id is None)
        schedule, check = self._schedule(operation, options), settings().check
        if async_id is None:
            return (
                schedule.run_checked if check else None if resume(schedule.work) else schedule.idle_request()
            )
        return partial(schedule.start_checked if check else schedule.start, checked_async_id(async_id))

    def _schedule(self, operation: str, options: HaloOptions) -> Schedule:
        key = operation, options
        return recent(self._recent, key, partial(Schedule, self._halo, *key), MOST_SCHEDULES)


def checked_options(
    operation: str, halos: Sequence[Halo], arguments: Sequence[object], share_errors: bool = True
) -> list[HaloOptions]:
    """Each array's (width, periodic, orthogonal, wall). In check mode, the other ranks learn of an error."""
    for halo in halos:
        require_members(operation, halo.nodes)
    with ExitStack() as stack:
        if settings().check:
            stream = tuple(halo.identity for halo in halos)
            stack.enter_context(sharing_errors(halos[0].nodes, operation, stream, share_errors))
        return [halo.options(operation, *arguments) for halo in halos]


def _checks(operation: str, halos: Sequence[Halo], options: Sequence[HaloOptions]) -> list[ArgumentCheck]:
    label = halo_label(operation, halos, options)
    return [
        ArgumentCheck(halo.nodes, label, {"array": label.subject, **each._asdict()})
        for halo, each in zip(halos, options, strict=True)
    ]


def compare_calls(operation: str, halos: Sequence[Halo], options: Sequence[HaloOptions]) -> None:
    """Collective over each array's nodes."""
    for check in _checks(operation, halos, options):
        check.start().Wait()


def checked(
    request: Prequest, operation: str, halos: Sequence[Halo], options: Sequence[HaloOptions], persistent: bool
) -> Prequest:
    """`request` for these halos, with its calls compared and its source cells watched."""
    pairs = zip(halos, options, strict=True)
    watches = [SourceWatch(halo.plan(operation, each), [halo.padded]) for halo, each in pairs]
    return Checked(
        request, [check.start for check in _checks(operation, halos, options)], watches, persistent
    )

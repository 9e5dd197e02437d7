"""The bound halo requests that an array keeps, and how a call of reflect or reduce_shadow runs one."""

from collections.abc import Sequence
from functools import partial

from ..geometry.halo_options import HaloOptions
from ..kernels.replay import Action
from ..runtime.agreement import agree
from ..runtime.async_table import checked_async_id, join_async
from ..runtime.request import Prequest
from ..runtime.settings import settings
from .async_checks import ArgumentCheck, SourceWatch
from .halo import Halo, bind_halos, halo_label
from .tasks import require_members

MOST_SCHEDULES = 8
MOST_REQUESTS_PER_SCHEDULE = 2


class Schedule:
    """One operation with one set of options on one array."""

    def __init__(self, halo: Halo, operation: str, options: HaloOptions) -> None:
        self.halo, self.operation, self.options = halo, operation, options
        self._requests: list[Prequest] = []

    def idle_request(self) -> Prequest:
        for request in self._requests:
            if not request._is_active:
                return request
        request = bind_halos(self.operation, [self.halo], [self.options])
        if len(self._requests) < MOST_REQUESTS_PER_SCHEDULE:
            self._requests.append(request)
        return request

    def start(self, async_id: int) -> None:
        request = self.idle_request()
        request.Start()
        join_async(async_id, request)

    def run_checked(self) -> None:
        compare_calls(self.operation, [self.halo], [self.options])
        request = self.idle_request()
        request.Start()
        request.Wait()

    def start_checked(self, async_id: int) -> None:
        halo, label = self.halo, halo_label(self.operation, [self.halo], [self.options])
        join_async(async_id, ArgumentCheck(halo.nodes, label, self.options._asdict()))
        plan = halo.plan(self.operation, self.options)
        join_async(async_id, SourceWatch(self.idle_request(), plan, [halo.padded]))


class Schedules:
    """An array's most recently used schedules."""

    def __init__(self, halo: Halo) -> None:
        self._halo = halo
        self._recent: dict[tuple[str, HaloOptions], Schedule] = {}

    def action(self, operation: str, async_id: int | None, *arguments: object) -> Action:
        """What the call comes to, each time it is made with these arguments."""
        blocking = async_id is None
        (options,) = checked_options(operation, [self._halo], arguments, share_errors=blocking)
        schedule, check = self._schedule(operation, options), settings().check
        if async_id is None:
            return schedule.run_checked if check else schedule.idle_request()
        return partial(schedule.start_checked if check else schedule.start, checked_async_id(async_id))

    def _schedule(self, operation: str, options: HaloOptions) -> Schedule:
        key = operation, options
        schedule = self._recent.pop(key) if key in self._recent else Schedule(self._halo, *key)
        self._recent[key] = schedule
        if len(self._recent) > MOST_SCHEDULES:
            del self._recent[next(iter(self._recent))]
        return schedule


def checked_options(
    operation: str, halos: Sequence[Halo], arguments: Sequence[object], share_errors: bool = True
) -> list[HaloOptions]:
    """Each array's (width, periodic, orthogonal, wall). In check mode, the other ranks learn of an error."""
    for halo in halos:
        require_members(operation, halo.nodes)
    try:
        return [halo.options(operation, *arguments) for halo in halos]
    except (TypeError, ValueError) as error:
        nodes = halos[0].nodes
        if share_errors and settings().check and nodes.is_member:
            agree(nodes._private_comm(), operation, {}, error)
        raise


def compare_calls(operation: str, halos: Sequence[Halo], options: Sequence[HaloOptions]) -> None:
    """Collective over each array's nodes."""
    for halo, each in zip(halos, options, strict=True):
        if halo.nodes.is_member:
            arguments = {"array": [other.subject for other in halos], **each._asdict()}
            agree(halo.nodes._private_comm(), operation, arguments)

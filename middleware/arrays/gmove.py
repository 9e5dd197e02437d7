"""gmove: NumPy's assignment between sections of distributed and local arrays."""

from contextlib import nullcontext
from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary

from ..geometry.selection import Selection
from ..requests.async_ids import checked_async_id, join_async
from ..requests.request import Prequest
from ..requests.settings import settings
from ..transfer.cache import recent
from ..transfer.holding import Work, resume, run
from .assignment import assignment_of, likely_stream, parties
from .async_checks import ArgumentCheck, Checked, run_after, sharing_errors
from .onesided_gmove import OneSidedMove, one_sided_parties
from .sections import ArraySection, Subscriptable
from .tasks import require_members

if TYPE_CHECKING:
    from .array import Array

MOST_SOURCES_PER_TARGET = 8
MOST_SCHEDULES_PER_PAIR = 8

Schedules = dict[tuple[Selection, Selection], tuple[Prequest, Work]]

# By target, then by source. A request holds the arrays' memory but not the arrays, so it goes with either.
_schedules: "WeakKeyDictionary[Array, WeakKeyDictionary[Array, Schedules]]" = WeakKeyDictionary()


def gmove(target: Any, source: Any, async_id: int | None = None, *, mode: str | None = None) -> None:
    """`target[...] = source` as in NumPy, between any distributions and nodes.

    A side is an `Array`, a section such as `u[::2, 3]`, or an ndarray that each rank has; the source may
    also be a scalar. Shadows are neither read nor written. With an `async_id` the call returns at once,
    and both sides are off limits until `wait_async`.

    Collective over the nodes of both sides; with an ndarray as the target, over all executing nodes.
    With `mode` "in" or "out" it is collective over the executing nodes, and the owners of the source ("in")
    or the target ("out") may lie outside them, if the array was exposed: see `Array.expose`.
    """
    if async_id is not None:
        async_id = checked_async_id(async_id)
    blocking, check = async_id is None, None
    if (
        mode is None
        and not settings().check
        and isinstance(target, Subscriptable)
        and isinstance(source, Subscriptable)
    ):
        request, work = _scheduled(target._as_section(), source._as_section())
    else:
        request, work, check = _bind(target, source, mode, "gmove", blocking, blocking)
    if async_id is not None:
        if check:
            join_async(async_id, check.start())
        request.Start()
        join_async(async_id, request)
    elif not resume(work):
        run_after(check.start(), request, work) if check else run(request, work)


def gmove_init(target: Any, source: Any, *, mode: str | None = None) -> Prequest:
    """A persistent request that does `gmove(target, source)` at each `Start`, with the values they have then.

    Collective over the same nodes as `gmove`, as is each `Start`.
    """
    request, work, check = _bind(target, source, mode, "gmove" if mode else "gmove_init", True, False)
    if check is None:
        return request
    check.start().Wait()
    return (
        request if mode else Checked(request, [ArgumentCheck(check.nodes, work.label, check.arguments).start])
    )


def _bind(
    target: object, source: object, mode: str | None, name: str, shares_errors: bool, blocking: bool
) -> tuple[Prequest, Work, ArgumentCheck | None]:
    """In check mode every party raises if the arguments of one are bad, and the check is called `name`."""
    nodes = parties("gmove", target, source) if mode is None else one_sided_parties(mode, target, source)
    checks = settings().check
    with (
        sharing_errors(nodes, "gmove", likely_stream(target, source), shares_errors)
        if checks
        else nullcontext()
    ):
        assignment = assignment_of("gmove", nodes, target, source)
        request = (
            assignment.bind(blocking) if mode is None else OneSidedMove(assignment, mode, target, source)
        )
    arguments = assignment.arguments | ({"mode": mode} if mode else {})
    check = ArgumentCheck(nodes, assignment.label._replace(operation=name), arguments) if checks else None
    return request, assignment.work, check


def _scheduled(target: ArraySection, source: ArraySection) -> tuple[Prequest, Work]:
    """An idle request for two distributed sides: the one kept from an earlier call, if it can be."""
    for section in (target, source):
        require_members("gmove", section._array.nodes)
    if target._array not in _schedules:
        _schedules[target._array] = WeakKeyDictionary()
    requests = recent(_schedules[target._array], source._array, dict, MOST_SOURCES_PER_TARGET)
    key = target._selection, source._selection

    def bind() -> tuple[Prequest, Work]:
        return _bind(target, source, None, "gmove", True, True)[:2]

    kept = recent(requests, key, bind, MOST_SCHEDULES_PER_PAIR)
    return bind() if kept[0]._is_active else kept

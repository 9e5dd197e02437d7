"""gmove: NumPy's assignment between sections of distributed and local arrays."""

from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary

from ..geometry.selection import Selection
from ..runtime.async_table import checked_async_id, join_async
from ..runtime.recency import recent
from ..runtime.request import Prequest
from ..runtime.settings import settings
from .assignment import Assignment, assignment_of, likely_stream, parties
from .async_checks import ArgumentCheck, Checked, sharing_errors
from .onesided import bind_one_sided
from .sections import ArraySection, Subscriptable
from .tasks import require_members

if TYPE_CHECKING:
    from .array import Array

MOST_SOURCES_PER_TARGET = 8
MOST_SCHEDULES_PER_PAIR = 8

Schedules = dict[tuple[Selection, Selection], Prequest]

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
    if mode is not None:
        request = bind_one_sided(mode, target, source, async_id)
    elif settings().check:
        request = _bind_checked(target, source, async_id)
    elif isinstance(target, Subscriptable) and isinstance(source, Subscriptable):
        request = _scheduled(target._as_section(), source._as_section())
    else:
        request = _bind(target, source)
    request.Start()
    if async_id is None:
        request.Wait()
    else:
        join_async(async_id, request)


def gmove_init(target: Any, source: Any, *, mode: str | None = None) -> Prequest:
    """A persistent request that does `gmove(target, source)` at each `Start`, with the values they have then.

    Collective over the same nodes as `gmove`, as is each `Start`.
    """
    if mode is not None:
        return bind_one_sided(mode, target, source, None)
    return _init_checked(target, source) if settings().check else _bind(target, source)


def _bind(target: object, source: object) -> Prequest:
    return assignment_of("gmove", parties("gmove", target, source), target, source).bind()


def _bind_checked(target: object, source: object, async_id: int | None) -> Prequest:
    assignment = _assignment_for_all(target, source, blocking=async_id is None)
    ArgumentCheck(assignment.nodes, assignment.label, assignment.arguments).run(async_id)
    return assignment.bind()


def _init_checked(target: object, source: object) -> Prequest:
    assignment = _assignment_for_all(target, source, blocking=True)
    nodes, label, arguments = assignment.nodes, assignment.label, assignment.arguments
    ArgumentCheck(nodes, label._replace(operation="gmove_init"), arguments).run(None)
    return Checked(assignment.bind(), [ArgumentCheck(nodes, label, arguments)])


def _assignment_for_all(target: object, source: object, blocking: bool) -> Assignment:
    """Every party raises if the arguments of one are bad."""
    nodes = parties("gmove", target, source)
    with sharing_errors(nodes, "gmove", likely_stream(target, source), blocking):
        return assignment_of("gmove", nodes, target, source)


def _scheduled(target: ArraySection, source: ArraySection) -> Prequest:
    """An idle request for two distributed sides: the one kept from an earlier call, if it can be."""
    for section in (target, source):
        require_members("gmove", section._array.nodes)
    if target._array not in _schedules:
        _schedules[target._array] = WeakKeyDictionary()
    requests = recent(_schedules[target._array], source._array, dict, MOST_SOURCES_PER_TARGET)
    key = target._selection, source._selection
    request = recent(requests, key, lambda: _bind(target, source), MOST_SCHEDULES_PER_PAIR)
    return _bind(target, source) if request._is_active else request

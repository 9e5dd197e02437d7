"""gather and scatter: assignments between an array or section and an ndarray on one node, or on all."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..context.agreement import agreement, awaiting_all
from ..context.interrupts import run_step, turns_of
from ..geometry.arguments import integer, require_writable
from ..geometry.grid import Grid
from ..geometry.selection import Selection
from ..requests.composite import Steps
from ..requests.settings import settings
from ..transfer.holding import resume
from .assignment import Assignment, PlacedSide, kept_work, local_values
from .checks import run_after
from .nodes import Nodes
from .share import Share
from .tasks import require_members


def gather(array: Share, selection: Selection, root: int | None) -> NDArray[Any] | None:
    nodes = array.nodes
    require_members("gather", nodes)
    if not nodes.is_member:
        return None
    with _sharing_errors("gather", array) if settings().check else nullcontext():
        holders = _holders(nodes, root)
        whole = (
            np.empty(selection.shape, array.padded.dtype) if nodes._context.rank in holders.ranks else None
        )

    def assignment() -> Assignment:
        target = _whole(array, whole, holders, selection.shape)
        return _labelled(array, Assignment("gather", nodes, target, _spread(array, selection)))

    if settings().check:
        _run(array, selection, assignment(), holders)
    else:
        key = gather, id(array), selection, holders.ranks, array.refusals
        kept_work(key, assignment, [array], None if whole is None else 1, whole)()
    return whole


def scatter(array: Share, whole: object, root: int | None) -> None:
    """Only the root can tell whether `whole` is good, so the ranks always agree first."""
    nodes = array.nodes
    require_members("scatter", nodes)
    if not nodes.is_member:
        return
    with _sharing_errors("scatter", array):
        holders = _holders(nodes, root)
        require_writable(array.subject, array.padded)
        values = _checked_whole(array, whole) if nodes._context.rank in holders.ranks else None
    selection = Selection.whole(array.layout.shape)
    assignment = Assignment(
        "scatter", nodes, _spread(array, selection), _whole(array, values, holders, selection.shape)
    )
    _run(array, selection, _labelled(array, assignment), holders)


def _holders(nodes: Nodes, root: int | None) -> Grid:
    if root is None:
        return nodes._grid
    number = integer("root", root)
    if not 0 <= number < nodes.size:
        raise ValueError(
            f"root={root} is none of the array's nodes; pass 0 to {nodes.size - 1}, or None for all"
        )
    rank = nodes._grid.ranks[number]
    return Grid((1,), range(rank, rank + 1))


def _checked_whole(array: Share, whole: object) -> NDArray[Any]:
    values = local_values("whole", whole, array.padded.dtype)
    if values.shape != array.layout.shape:
        raise ValueError(
            f"whole has shape {values.shape}; pass the array's global shape, {array.layout.shape}"
        )
    return values


def _described(array: Share, selection: Selection, holders: Grid) -> dict[str, object]:
    root = array.nodes._grid.ranks.index(holders.ranks[0]) if holders.size == 1 else None
    return {"array": array.subject, "section": str(selection), "root": root}


def _spread(array: Share, selection: Selection) -> PlacedSide:
    return PlacedSide.distributed(array, selection, array.nodes)


def _whole(array: Share, values: NDArray[Any] | None, holders: Grid, shape: tuple[int, ...]) -> PlacedSide:
    stand_in = np.empty(0 if shape else (), array.padded.dtype)
    return PlacedSide.local(stand_in if values is None else values, holders, shape)


def _agreement(
    operation: str, array: Share, arguments: dict[str, object], error: Exception | None
) -> Steps[None]:
    try:
        yield from agreement(array.nodes._private_comm(), operation, arguments, error)
    except Exception:
        array.refusals += 1
        raise


@contextmanager
def _sharing_errors(operation: str, array: Share) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        comm = array.nodes._private_comm()
        run_step(comm, repr(error), _agreement(operation, array, {}, error), awaiting_all(comm, operation))
        raise


def _labelled(array: Share, assignment: Assignment) -> Assignment:
    """A rank that is interrupted sends before it knows. If the call is refused, the next must drop that."""
    arguments = assignment.arguments | {"earlier refusals": array.refusals}
    assignment.label = assignment.label._replace(arguments=arguments)
    return assignment


def _run(array: Share, selection: Selection, assignment: Assignment, holders: Grid) -> None:
    """Once the nodes have agreed."""
    operation, work = assignment.label.operation, assignment.work()
    if not resume(work):
        comm, steps = (
            array.nodes._private_comm(),
            _agreement(operation, array, _described(array, selection, holders), None),
        )
        run_after([turns_of(comm).queue(steps, awaiting_all(comm, operation))], work.claim, work)

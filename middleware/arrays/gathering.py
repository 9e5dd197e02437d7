"""gather and scatter: assignments between an array and an ndarray on one of its nodes, or on all."""

from contextlib import nullcontext
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from ..geometry.arguments import integer
from ..geometry.grid import Grid
from ..runtime.agreement import agreeing
from ..runtime.settings import settings
from .assignment import Assignment, Operand, local_values
from .nodes import Nodes
from .tasks import require_members

if TYPE_CHECKING:
    from .array import Array


def gather(array: "Array", root: int | None) -> NDArray[Any] | None:
    nodes = array.nodes
    require_members("gather", nodes)
    if not nodes.is_member:
        return None
    unchecked: dict[str, object] = {}
    with agreeing(nodes._private_comm(), "gather") if settings().check else nullcontext(unchecked) as shown:
        holders = _holders(nodes, root)
        whole = np.empty(array.shape, array.dtype) if nodes._context.rank in holders.ranks else None
        shown.update(_described(array, holders))
    _run(Assignment("gather", nodes, _whole(array, whole, holders), _spread(array)))
    return whole


def scatter(array: "Array", whole: object, root: int | None) -> None:
    """Only the root can tell whether `whole` is good, so the ranks always agree first."""
    nodes = array.nodes
    require_members("scatter", nodes)
    if not nodes.is_member:
        return
    with agreeing(nodes._private_comm(), "scatter") as shown:
        holders = _holders(nodes, root)
        values = _checked_whole(array, whole) if nodes._context.rank in holders.ranks else None
        shown.update(_described(array, holders))
    _run(Assignment("scatter", nodes, _spread(array), _whole(array, values, holders)))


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


def _checked_whole(array: "Array", whole: object) -> NDArray[Any]:
    values = local_values("whole", whole, array.dtype)
    if values.shape != array.shape:
        raise ValueError(f"whole has shape {values.shape}; pass the array's global shape, {array.shape}")
    return values


def _described(array: "Array", holders: Grid) -> dict[str, object]:
    root = array._number(holders.ranks[0]) if holders.size == 1 else None
    return {"array": array._halo.subject, "root": root}


def _spread(array: "Array") -> Operand:
    return Operand.distributed(array._as_section(), array.nodes)


def _whole(array: "Array", values: NDArray[Any] | None, holders: Grid) -> Operand:
    return Operand.local(np.empty(0, array.dtype) if values is None else values, holders, array.shape)


def _run(assignment: Assignment) -> None:
    with assignment.bind() as request:
        request.Start()
        request.Wait()

"""From the two sides of a gmove, as the user wrote them, to a checked plan and its work."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from mpi4py import MPI
from numpy.typing import NDArray

from ..compat.world import world
from ..geometry.assignment import Side, plan_assignment
from ..geometry.grid import Grid, as_ranks
from ..geometry.layout import Layout
from ..geometry.selection import Selection
from ..requests.lifetime import require_mpi
from ..transfer.binding import Planner
from ..transfer.cache import cache
from ..transfer.exchange import Label
from ..transfer.work import MOST_BYTES_KEPT_FOR_NDARRAYS, Work
from .memory import as_array, checked_array, is_array, is_castable, refuse_wrapped_gpu_memory
from .nodes import Nodes
from .queries import Distributed
from .sections import Subscriptable
from .share import Share
from .tasks import executing, require_members


class PlacedSide(NamedTuple):
    """One side of an assignment, with its memory. Ranks are numbered as in the assignment's context."""

    side: Side
    memory: NDArray[Any]
    share: Share | None = None
    identity: Hashable = None

    @classmethod
    def distributed(cls, share: Share, selection: Selection, base: Nodes) -> "PlacedSide":
        layout, identity = share.layout, share.identity
        if share.nodes._context is not base._context:
            layout = replace(layout, grid=_translated(share.nodes, base))
            identity = "of another communicator", identity
        return cls(Side(layout, selection), share.padded, share, identity)

    @classmethod
    def local(cls, memory: NDArray[Any], holders: Grid, shape: tuple[int, ...] | None = None) -> "PlacedSide":
        """An ndarray on each of the `holders`. Other ranks give its `shape`."""
        if memory.ndim == 0:
            return cls(Side(Layout.whole((1,), holders), Selection((range(1),), ())), memory[np.newaxis])
        shape = memory.shape if shape is None else shape
        return cls(Side(Layout.whole(shape, holders), Selection.whole(shape)), memory)

    @property
    def name(self) -> str:
        return self.share.subject if self.share else "a local array"

    def __str__(self) -> str:
        return f"{self.name}{self.side.selection}"


class Assignment:
    """This rank's part of copying `source` to `target`, among the `nodes`. Local."""

    def __init__(self, operation: str, nodes: Nodes, target: PlacedSide, source: PlacedSide) -> None:
        self.nodes, self.target, self.source = nodes, target, source
        # Only an array's own nodes know its memory order.
        arrays = [each for each in (target, source) if each.share]
        fortran = all(
            each.share and each.share.order == "F" and each.side.layout.grid.covers(nodes._grid)
            for each in arrays
        )
        order = "F" if arrays and fortran else "C"
        self.planner: Planner = plan_assignment, target.side, source.side, nodes._context.rank, order
        self.arguments = {"target": str(target), "source": str(source), "dtype": target.memory.dtype}
        stream = tuple(each.identity for each in arrays)
        self.label = Label(operation, f"{source.name} into {target.name}", stream, self.arguments)

    def work(self, planner: Planner | None = None, shares_exchanges: bool = True) -> Work:
        """It raises if the sides do not fit. Another `planner` may leave some of the moves out."""
        target, source = self.target, self.source
        one_array = target.memory is source.memory and target.side.layout is source.side.layout
        apart = one_array and target.side.selection.is_apart_from(source.side.selection)
        owners = [each.share for each in (target, source) if shares_exchanges or not each.share]
        memory = [source.memory], [target.memory]
        return Work(
            self.nodes._context, self.label, planner or self.planner, *memory, disjoint=apart, owners=owners
        )


def kept_work(
    key: Hashable, make: Callable[[], Assignment], owners: Sequence[Share], slot: int | None, ndarray: Any
) -> Work:
    """The work of an assignment, kept while its `owners` live. If one side is a plain `ndarray`, what is kept
    is a pattern for any like it, with the `slot` 0 for the source or 1 for the target left empty."""
    work: Work | None = cache.find(key)
    if work is None:
        work = made = make().work(shares_exchanges=False)
        if slot is not None:
            if not work.may_be_pattern or work.binding.buffer_bytes > MOST_BYTES_KEPT_FOR_NDARRAYS:
                return work
            work.drop_array(slot)
        cache.get(key, lambda: made, owners)
    return work if slot is None else work.on(slot, ndarray) or make().work()


def shares_among(*sides: object) -> list[Share]:
    return [side._as_section()._share for side in sides if isinstance(side, Subscriptable)]


def parties(operation: str, target: object, source: object) -> Nodes:
    """The nodes that take part in a gmove. They must all be executing."""
    node_sets = [share.nodes for share in shares_among(target, source)]
    if not node_sets:
        require_mpi(operation)
        return Nodes(comm=world.alone)
    for nodes in node_sets:
        require_members(operation, nodes)
    first, last = node_sets[0], node_sets[-1]
    if not isinstance(target, Subscriptable):
        return executing(first)
    if first._context is last._context and first._grid.covers(last._grid):
        return first
    _translated(first, last)
    ranks = as_ranks(sorted({*first._grid.ranks, *_translated(last, first).ranks}))
    return first._on(Grid((len(ranks),), ranks))


def assignment_of(operation: str, nodes: Nodes, target: object, source: object) -> Assignment:
    """Check the arguments of a gmove among its `parties`."""
    if isinstance(target, Subscriptable):
        taker = _distributed(target, nodes)
    elif is_array(target):
        taker = PlacedSide.local(checked_array("target", target), nodes._grid)
    else:
        raise TypeError(
            f"target is of type {type(target).__name__}; pass an mw.Array, a section of one or an ndarray "
            "(for one cell of an ndarray, a view such as a[3, ...])"
        )
    if isinstance(source, Subscriptable):
        giver = _distributed(source, nodes)
        _require_castable("source", giver.memory.dtype, taker.memory.dtype)
    else:
        giver = PlacedSide.local(local_values("source", source, taker.memory.dtype), nodes._grid)
    return Assignment(operation, nodes, taker, giver)


def _distributed(side: Subscriptable, nodes: Nodes) -> PlacedSide:
    section = side._as_section()
    return PlacedSide.distributed(section._share, section._selection, nodes)


def local_values(name: str, value: object, dtype: np.dtype[Any]) -> NDArray[Any]:
    """An ndarray as it is, if it can be cast to `dtype`; scalars and lists as NumPy assigns them."""
    if value is None or isinstance(value, Distributed | np.ma.MaskedArray):
        raise TypeError(f"{name} is of type {type(value).__name__}; pass a plain NumPy array")
    refuse_wrapped_gpu_memory(name, value)
    if is_array(value):
        array = np.asarray(value) if isinstance(value, np.ndarray) else as_array(name, value)
        _require_castable(name, array.dtype, dtype)
        return array
    try:
        return np.array(value, dtype)
    except (TypeError, ValueError, OverflowError) as error:
        kind = TypeError if isinstance(error, TypeError) else ValueError
        raise kind(f"{name}, of type {type(value).__name__}, cannot be stored as {dtype}: {error}") from None


def _require_castable(name: str, given: np.dtype[Any], wanted: np.dtype[Any]) -> None:
    if not is_castable(given, wanted):
        raise TypeError(
            f"{name} has dtype {given}, which is not cast to {wanted} implicitly; "
            "convert it with astype first (for an mw.Array, its .local into another array's)"
        )


def _translated(nodes: Nodes, base: Nodes) -> Grid:
    """The grid of `nodes`, with the ranks that they have in the communicator of `base`, in any order."""
    if nodes._context is base._context:
        return nodes._grid
    ranks = nodes._translated(base._context)
    if MPI.UNDEFINED in ranks:
        raise ValueError(
            f"gmove between {nodes} and {base}: the second's communicator lacks some of the first's ranks; "
            "take both as subsets of one Nodes, such as nodes[:2] and nodes[2:]"
        )
    return Grid(nodes.shape, as_ranks(ranks) if ranks == sorted(ranks) else tuple(ranks))

"""Cuts an array's file into boxes that are each one stretch of it, and shares them out in rounds."""

from collections.abc import Iterator
from math import prod
from typing import NamedTuple

from .assignment import Side, plan_assignment
from .grid import Grid
from .layout import Layout
from .plan import Plan
from .selection import Selection, as_slice


class Slab(NamedTuple):
    """The cells in `box` follow each other in the file, from cell number `first`. `rank` handles them."""

    rank: int
    first: int
    box: tuple[range, ...]

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(map(len, self.box))


def slab_rounds(shape: tuple[int, ...], order: str, grid: Grid, most_cells: int) -> Iterator[list[Slab]]:
    """For each round, at most one slab per node.

    A node's slabs follow each other, so an array in blocks along its slowest axis hardly moves.
    """
    if 0 in shape:
        return
    way = -1 if order == "F" else 1
    shape = shape[::way]
    cells = max(1, min(most_cells, -(-prod(shape) // grid.size)))
    cut = next(axis for axis in range(len(shape)) if prod(shape[axis + 1 :]) <= cells)
    row = prod(shape[cut + 1 :])
    rows = cells // row
    per_line = -(-shape[cut] // rows)

    def slab(rank: int, number: int) -> Slab:
        line, start = number // per_line, number % per_line * rows
        lead = [line // prod(shape[axis + 1 : cut]) % shape[axis] for axis in range(cut)]
        box = (
            *(range(index, index + 1) for index in lead),
            range(start, min(start + rows, shape[cut])),
            *map(range, shape[cut + 1 :]),
        )
        return Slab(rank, (line * shape[cut] + start) * row, box[::way])

    count = prod(shape[:cut]) * per_line
    shares = [range(count * k // grid.size, count * (k + 1) // grid.size) for k in range(grid.size)]
    for turn in range(max(map(len, shares))):
        yield [slab(rank, own[turn]) for rank, own in zip(grid.ranks, shares, strict=True) if turn < len(own)]


def plan_slabs(
    layout: Layout, slabs: list[Slab], rank: int, order: str, outward: bool, section: Selection | None = None
) -> Plan:
    """One rank's part in moving cells out of the array, or a `section` of it, into the slabs, or back."""
    coords, section = layout.grid.coords_of(rank), section or Selection.whole(layout.shape)
    plans = []
    for slab in slabs:
        array = Side(layout, section.narrowed(tuple(map(as_slice, slab.box))))
        if slab.rank == rank or (coords is not None and _may_hold_any(array, coords)):
            alone = Grid((1,), range(slab.rank, slab.rank + 1))
            file = Side(Layout.whole(slab.shape, alone), Selection.whole(slab.shape))
            target, source = (file, array) if outward else (array, file)
            plans.append(plan_assignment(target, source, rank, order))
    return Plan(
        sends=tuple(move for plan in plans for move in plan.sends),
        receives=tuple(move for plan in plans for move in plan.receives),
        copies=tuple(move for plan in plans for move in plan.copies),
    )


def _may_hold_any(array: Side, coords: tuple[int, ...]) -> bool:
    ends = (sorted((indices[0], indices[-1])) for indices in array.selection.indices)
    return all(
        axis.below(axis.coord(coords), last + 1) > axis.below(axis.coord(coords), first)
        for axis, (first, last) in zip(array.layout.axes, ends, strict=True)
    )

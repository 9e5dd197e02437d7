"""Cuts an array's file into boxes that are each one stretch of it, and shares them out in rounds."""

from collections.abc import Iterator
from math import prod
from typing import NamedTuple

from .assignment import Side, plan_assignment
from .grid import Grid
from .layout import Layout
from .plan import Plan
from .selection import Selection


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


def plan_slabs(layout: Layout, slabs: list[Slab], rank: int, order: str, outward: bool) -> Plan:
    """One node's part in moving cells out of the array into each node's slab, or else back."""
    coords = layout.grid.coords_of(rank) or ()
    plans = []
    for slab in slabs:
        if slab.rank == rank or _holds_any(layout, coords, slab):
            array = Side(layout, Selection(slab.box, tuple(range(layout.ndim))))
            alone = Grid((1,), range(slab.rank, slab.rank + 1))
            file = Side(Layout.whole(slab.shape, alone), Selection.whole(slab.shape))
            target, source = (file, array) if outward else (array, file)
            plans.append(plan_assignment(target, source, rank, order))
    return Plan(
        sends=tuple(move for plan in plans for move in plan.sends),
        receives=tuple(move for plan in plans for move in plan.receives),
        copies=tuple(move for plan in plans for move in plan.copies),
    )


def _holds_any(layout: Layout, coords: tuple[int, ...], slab: Slab) -> bool:
    return all(
        axis.below(axis.coord(coords), indices.stop) > axis.below(axis.coord(coords), indices.start)
        for axis, indices in zip(layout.axes, slab.box, strict=True)
    )

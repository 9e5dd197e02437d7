"""Plans that fill ghosts: `padded[owned + k] = whole[needed[k]]`, along one axis."""

from collections.abc import Iterator
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from .axis import Axis
from .halo_options import HaloOptions
from .index_arrays import Indices, global_indices, locate, stable_order
from .layout import Layout
from .plan import Loop, Move, Plan, Section
from .row_lists import GhostLists, RowList, Rows, as_array, as_rows


def ghost_plan(layout: Layout, rank: int, options: HaloOptions, order: str = "C") -> Plan:
    """As `reflect_plan`. A move's far end is known only by its shape."""
    coords, k = layout.grid.coords_of(rank), layout.ghost_axis
    if coords is None or k is None or options.width[k] != "full" or 0 in layout.shape:
        return Plan()
    axis = layout.axes[k]
    others = [Loop(j, 1, size) for j, size in enumerate(layout.shape) if j != k][:: 1 if order == "C" else -1]

    def section(rows: Rows, first: int = 0) -> Section:
        listed, start = (rows, first) if isinstance(rows, RowList) else (None, first + rows.start)
        origin = tuple(start * (j == k) for j in range(layout.ndim))
        return Section(0, origin, (Loop(k, 1, len(rows)), *others), listed)

    lists, owned = axis.ghost_lists, axis.count(axis.coord(coords))
    sends = [Move(peer, section(rows), section(range(len(rows)))) for peer, rows in lists.gives.items()]
    taken = [Move(peer, section(rows), section(places, owned)) for peer, rows, places in lists.takes.values()]
    return Plan(
        tuple(sends),
        tuple(move for move in taken if move.peer != rank),
        tuple(move for move in taken if move.peer == rank),
    )


def by_owner(axis: Axis, needed: Indices) -> Iterator[tuple[int, NDArray[np.int32], Rows]]:
    """For each coord that owns some `needed` rows: its numbers for them, ascending, and their places."""
    order = None if (needed[1:] >= needed[:-1]).all() else np.argsort(needed, stable=True)
    rows = needed if order is None else needed[order]

    def places(start: int, stop: int) -> Rows:
        return range(start, stop) if order is None else as_rows(order[start:stop].astype(np.int32))

    if axis.contiguous:
        start = 0
        while start < len(rows):
            block = axis.block(coord := axis.owner(int(rows[start])))
            stop = int(rows.searchsorted(block.stop))
            local = np.empty(stop - start, np.int32)
            yield (
                coord,
                np.subtract(rows[start:stop], block.start, local, casting="unsafe"),
                places(start, stop),
            )
            start = stop
    elif len(rows):
        coords, rows = locate(axis, rows)
        grouping = stable_order(coords, axis.parts)
        coords, rows, order = coords[grouping], rows[grouping], grouping if order is None else order[grouping]
        for start, stop in pairwise([0, *(np.flatnonzero(np.diff(coords)) + 1).tolist(), len(rows)]):
            yield int(coords[start]), rows[start:stop].astype(np.int32), places(start, stop)


def needed_rows(axis: Axis, lists: GhostLists) -> Indices:
    """The list that the ghosts were made from."""
    needed = np.empty(lists.count, np.intp)
    for coord, (_, rows, places) in lists.takes.items():
        needed[as_array(places)] = global_indices(axis, coord, as_array(rows).astype(np.intp))
    return needed


def padded_rows(axis: Axis, own: int | None, lists: GhostLists, wanted: Indices) -> Indices:
    """Where the coord `own` holds each of some global rows, or -1. Of several ghosts, the first."""
    coords, rows = locate(axis, wanted)
    found = np.where(coords == own, rows, -1)
    absent = np.flatnonzero(found < 0)
    absent = absent[stable_order(coords[absent], axis.parts)]
    owners = coords[absent]
    for coord, (_, listed, places) in lists.takes.items():
        these = absent[owners.searchsorted(coord) : owners.searchsorted(coord, "right")]
        if own is not None and len(these):
            held, sought = as_array(listed), rows[these].astype(np.int32)
            turns = held.searchsorted(sought).clip(max=len(held) - 1)
            found[these] = np.where(
                held[turns] == sought, np.intp(axis.count(own)) + as_array(places)[turns], -1
            )
    return found

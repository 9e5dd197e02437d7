"""Between a user's list of global rows and the lists that a plan follows."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..binding import _core
from ..geometry.axis import Axis
from ..geometry.row_lists import GhostLists, RowList, Rows
from .index_arrays import Indices, grouped, locate, require_within, stable_order

SHORTEST_RUN = 16  # a shorter one is copied no faster whole than row by row


def as_rows(rows: NDArray[np.int32]) -> Rows:
    """A range, if they are all consecutive. There is at least one."""
    shortest = min(SHORTEST_RUN, len(rows))
    runs = np.empty((len(rows) // shortest, 2), np.int32)
    runs = runs[: _core.find_runs(rows, shortest, runs)].copy()
    is_one_run = len(runs) and runs[0, 1] == len(rows)
    return range(int(rows[0]), int(rows[-1]) + 1) if is_one_run else RowList(rows, runs)


def _listed(rows: Rows) -> NDArray[np.int32]:
    return rows.rows if isinstance(rows, RowList) else np.arange(rows.start, rows.stop, dtype=np.int32)


def by_owner(axis: Axis, needed: Indices) -> Iterator[tuple[int, NDArray[np.int32], Rows]]:
    """For each coord that owns some `needed` rows: its numbers for them, ascending, and their places."""
    order = None if (needed[1:] >= needed[:-1]).all() else np.argsort(needed, stable=True)
    rows = needed if order is None else needed[order]

    if len(rows) and (rows[0] < 0 or rows[-1] >= axis.size):
        require_within("needed", needed, 0, axis.size)

    if axis.contiguous:
        start = 0
        while start < len(rows):
            block = axis.block(coord := axis.owner(int(rows[start])))
            stop = int(rows.searchsorted(block.stop))
            local = np.empty(stop - start, np.int32)
            np.subtract(rows[start:stop], block.start, local, casting="unsafe")
            places = range(start, stop) if order is None else as_rows(order[start:stop].astype(np.int32))
            yield coord, local, places
            start = stop
    elif len(rows):
        stops, local, turns = grouped(axis, rows)
        turns, counts = turns if order is None else order.astype(np.int32)[turns], np.diff(stops, prepend=0)
        for coord in np.flatnonzero(counts).tolist():
            its = slice(stops[coord] - counts[coord], stops[coord])
            yield coord, local[its], as_rows(turns[its])


def needed_rows(axis: Axis, lists: GhostLists) -> Indices:
    """The list that the ghosts were made from."""
    needed = np.empty(lists.count, np.intp)
    for coord, (_, rows, places) in lists.takes.items():
        local: Any = _listed(rows).astype(np.intp)  # the formulas for one index serve arrays too
        needed[_listed(places)] = axis.global_index(coord, local)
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
            held, sought = _listed(listed), rows[these].astype(np.int32)
            turns = held.searchsorted(sought).clip(max=len(held) - 1)
            found[these] = np.where(
                held[turns] == sought, np.intp(axis.count(own)) + _listed(places)[turns], -1
            )
    return found

"""Lists of rows, as a plan follows them, and all the lists of one rank's ghosts."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

MOST_ROWS = np.iinfo(np.int32).max
SHORTEST_RUN = 16  # a shorter one is copied no faster whole than row by row


class RowList:
    """Some `rows` below `stop`, in any order. Those that repeat follow one another.

    `runs` has the first turn and the length of each long stretch of consecutive rows.
    """

    def __init__(self, rows: NDArray[np.int32], runs: NDArray[np.int32]) -> None:
        self.rows, self.runs, self.stop = rows, runs, int(rows.max()) + 1
        self.nbytes = rows.nbytes + runs.nbytes

    def __len__(self) -> int:
        return len(self.rows)


Rows = RowList | range


def as_rows(rows: NDArray[np.int32]) -> Rows:
    """A range, if they are all consecutive. There is at least one."""
    follows = np.zeros(len(rows) + 1, bool)
    np.equal(rows[1:], rows[:-1] + 1, out=follows[1:-1])
    if follows[1:-1].all():
        return range(int(rows[0]), int(rows[-1]) + 1)
    # Only where a stretch is long, or the edges of the many short ones would cost more than all the rest.
    reach = SHORTEST_RUN - 1
    window = follows[1:-1]
    for shift in 1, 2, 4, reach - 8:
        window = window[shift:] & window[:-shift] if len(window) > shift else window[:0]
    edges = np.flatnonzero(np.diff(window, prepend=False, append=False)).reshape(-1, 2).astype(np.int32)
    edges[:, 1] += reach - edges[:, 0]
    return RowList(rows, edges)


class Taken(NamedTuple):
    """The ghosts that one coord of the axis owns."""

    rank: int
    rows: Rows
    """Among the owner's, ascending."""
    places: Rows
    """Of those rows among this rank's ghosts."""


@dataclass(eq=False)
class GhostLists:
    name: str
    """The same on all ranks."""
    count: int
    takes: dict[int, Taken]
    """By the owner's coord, this rank's own included."""
    gives: dict[int, Rows]
    """This rank's own rows, by the other rank that needs them."""


def as_array(rows: Rows) -> NDArray[np.int32]:
    return rows.rows if isinstance(rows, RowList) else np.arange(rows.start, rows.stop, dtype=np.int32)

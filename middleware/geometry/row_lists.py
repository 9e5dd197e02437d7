"""Lists of rows, as a plan follows them, and all the lists of one rank's ghosts."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

MOST_ROWS = np.iinfo(np.int32).max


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

"""One axis of a distributed array: who owns an index, and where it lies in the padded array."""

from dataclasses import dataclass
from typing import NamedTuple, cast
from weakref import ref

import numpy as np
from numpy.typing import NDArray

from .distributions import Blocks, Cycles, Distribution, Split
from .row_lists import GhostLists


class Runs(NamedTuple):
    """Global index `start + r * period + k` lies at padded index `position + r * stride + k`.

    Here `r < repeats` and `k < length`. With one repeat, `period` and `stride` equal `length`.
    """

    start: int
    length: int
    repeats: int
    period: int
    position: int
    stride: int


@dataclass(frozen=True)
class Axis:
    """Index i of `size` belongs to the owner of `offset + i` in `split`.

    A `coord` is a node's coordinate along `grid_axis`. An axis with none is stored whole, at coord 0.
    The padded array has `lo` and `hi` shadow cells around the owned ones, or with `full` the whole axis.
    Without an `outer` shadow it stops at the ends of the axis.
    """

    size: int
    split: Split
    grid_axis: int | None
    offset: int = 0
    lo: int = 0
    hi: int = 0
    full: bool = False
    outer: bool = True
    staggered: bool = False
    """Whether its indices are the points around `size - 1` cells."""
    ghosts: ref[GhostLists] | None = None
    """This rank's, which follow its padded cells. Its arrays keep them alive, and no cache must."""

    @property
    def ghost_lists(self) -> GhostLists:
        assert self.ghosts is not None
        return cast(GhostLists, self.ghosts())

    @property
    def period(self) -> int:
        return self.size - self.staggered

    @property
    def parts(self) -> int:
        return self.split.parts

    @property
    def distribution(self) -> Distribution:
        return "*" if self.grid_axis is None else self.split.distribution

    @property
    def contiguous(self) -> bool:
        """Whether the distribution is of a kind that gives each node one run."""
        return isinstance(self.split, Blocks)

    def coord(self, coords: tuple[int, ...]) -> int:
        return 0 if self.grid_axis is None else coords[self.grid_axis]

    def owner(self, index: int) -> int:
        return self.split.owner(self.offset + index)

    def owners(self, indices: range) -> list[int]:
        """The coords that own any of `indices`, ascending."""
        rising = indices if indices.step > 0 else indices[::-1]
        return self.split.owners(range(rising.start + self.offset, rising.stop + self.offset, rising.step))

    def below(self, coord: int, index: int) -> int:
        """How many indices below `index` the coord owns. For an index it owns, that is the local index."""
        return self.split.below(coord, self.offset + index) - self.split.below(coord, self.offset)

    def count(self, coord: int) -> int:
        return self.below(coord, self.size)

    def before(self, coord: int) -> int:
        """How many shadow cells come before the owned ones, unless it is `full`."""
        return self.lo if self.outer or not self.lo else min(self.lo, self.block(coord).start)

    def extent(self, coord: int) -> int:
        """The length of the padded array."""
        after = self.hi if self.outer or not self.hi else min(self.hi, self.size - self.block(coord).stop)
        return self.size if self.full else self.before(coord) + self.count(coord) + after

    def global_index(self, coord: int, local: int) -> int:
        return self.split.nth(coord, self.split.below(coord, self.offset) + local) - self.offset

    def position(self, index: int) -> int:
        """Where an index lies in its owner's padded array."""
        return index if self.full else self.before(owner := self.owner(index)) + self.below(owner, index)

    def block(self, coord: int) -> range:
        """The indices that a coord of a contiguous axis owns."""
        split = cast(Blocks, self.split)
        start, stop = split.start(coord) - self.offset, split.start(coord + 1) - self.offset
        return range(min(max(start, 0), self.size), min(max(stop, 0), self.size))

    def runs(self, coord: int) -> tuple[Runs, ...]:
        """The owned indices, ascending: at most a cut run, whole runs with a period, and a cut run."""
        count = self.count(coord)
        if not isinstance(self.split, Cycles) or self.parts == 1:
            return (self._runs(coord, 0, count, 1),) if count else ()
        length = self.split.length
        head = min(-self.split.below(coord, self.offset) % length, count)
        repeats, tail = divmod(count - head, length)
        pieces = (0, head, 1), (head, length, repeats), (count - tail, tail, 1)
        return tuple(self._runs(coord, *piece) for piece in pieces if piece[1] and piece[2])

    def _runs(self, coord: int, local: int, length: int, repeats: int) -> Runs:
        start = self.global_index(coord, local)
        period = length * self.parts if repeats > 1 else length
        if self.full:
            return Runs(start, length, repeats, period, start, period)
        return Runs(start, length, repeats, period, self.before(coord) + local, length)

    def indices(self, coord: int) -> NDArray[np.intp]:
        """Every owned index, ascending."""
        pieces = [
            np.add.outer(runs.start + np.arange(runs.repeats) * runs.period, np.arange(runs.length)).ravel()
            for runs in self.runs(coord)
        ]
        return np.concatenate([np.empty(0, np.intp), *pieces])

    def padded_indices(self, coord: int) -> NDArray[np.intp]:
        """The index of every cell of the padded array. They run past the ends."""
        if not (self.full or self.contiguous):
            return self.indices(coord)
        return np.arange(self.extent(coord)) + (
            0 if self.full else self.block(coord).start - self.before(coord)
        )

    def owned_slice(self, coord: int) -> slice | None:
        """The owned cells of the padded array. None for Cyclic(n > 1) under a full shadow."""
        count = self.count(coord)
        if not self.full:
            return slice(self.before(coord), self.before(coord) + count)
        start = self.global_index(coord, 0) if count else 0
        if not isinstance(self.split, Cycles):
            return slice(start, start + count)
        return slice(start, start + count * self.parts, self.parts) if self.split.length == 1 else None

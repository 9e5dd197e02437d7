"""Node grids: which rank of the base communicator sits at which coordinates."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from math import isqrt, prod

import numpy as np

from .arguments import extents

# Evenly spaced ranks are always a range, so equal sets compare equal and a million ranks take no room.
Ranks = range | tuple[int, ...]


def as_ranks(ranks: Sequence[int]) -> Ranks:
    step = ranks[1] - ranks[0] if len(ranks) > 1 else 1
    spaced = range(ranks[0], ranks[-1] + 1, step) if ranks else range(0)
    return spaced if isinstance(ranks, range) or list(spaced) == list(ranks) else tuple(ranks)


@dataclass(frozen=True)
class Grid:
    """`ranks`, which ascend, laid out in C order."""

    shape: tuple[int, ...]
    ranks: Ranks

    @classmethod
    def of(cls, *shape: int) -> "Grid":
        return cls(shape, range(prod(shape)))

    @property
    def size(self) -> int:
        return len(self.ranks)

    def rank_at(self, coords: Sequence[int]) -> int:
        flat = 0
        for coord, extent in zip(coords, self.shape, strict=True):
            flat = flat * extent + coord
        return self.ranks[flat]

    def coords_of(self, rank: int) -> tuple[int, ...] | None:
        """None for a rank outside the grid."""
        if rank not in self.ranks:
            return None
        flat, coords = self.ranks.index(rank), []
        for extent in reversed(self.shape):
            flat, coord = divmod(flat, extent)
            coords.append(coord)
        return tuple(reversed(coords))

    def covers(self, other: "Grid") -> bool:
        if isinstance(self.ranks, range) and isinstance(other.ranks, range):
            return all(rank in self.ranks for rank in (*other.ranks[:2], *other.ranks[-1:]))
        return set(self.ranks).issuperset(other.ranks)

    def subset(self, picks: Sequence[int | Sequence[int]]) -> "Grid":
        """The nodes at some coordinates along each axis, in rank order. An integer drops its axis."""
        flat = np.zeros((), np.int64)
        for pick, extent in zip(picks, self.shape, strict=True):
            flat = np.add.outer(
                flat * extent, pick if isinstance(pick, int) else np.array(sorted(pick), np.int64)
            )
        return Grid(flat.shape or (1,), as_ranks([self.ranks[k] for k in flat.ravel().tolist()]))

    def reshaped(self, shape: object) -> "Grid":
        """The same ranks in another shape. Extents of -1 are filled in, as nearly equal as can be."""
        wanted = extents("shape", shape, minimum=-1)
        fixed = prod(extent for extent in wanted if extent != -1)
        if fixed == 0 or self.size % fixed or (-1 not in wanted and fixed != self.size):
            raise ValueError(
                f"shape={shape!r} does not fit {self.size} ranks; the extents must multiply to {self.size}, "
                "and a -1 is filled in"
            )
        free = iter(_factors(self.size // fixed, wanted.count(-1)))
        return Grid(tuple(next(free) if extent == -1 else extent for extent in wanted), self.ranks)

    def fitted(self, shape: tuple[int, ...]) -> "Grid":
        """The same ranks on as few leading axes of an array as give each of them a share."""
        if self.size <= shape[0] or len(shape) == 1:
            return Grid((self.size,), self.ranks)
        return Grid(_spread(self.size, shape)[1], self.ranks)


def _divisors(number: int) -> list[int]:
    small = [k for k in range(1, isqrt(number) + 1) if number % k == 0]
    return sorted({*small, *(number // k for k in small)})


@lru_cache(maxsize=1024)
def _factors(number: int, count: int) -> tuple[int, ...]:
    """`count` descending factors of `number`, the largest as small as it can be."""
    if count <= 1:
        return (number,) * count
    return min(tuple(sorted((k, *_factors(number // k, count - 1)), reverse=True)) for k in _divisors(number))


@lru_cache(maxsize=1024)
def _spread(number: int, shape: tuple[int, ...]) -> tuple[int, tuple[int, ...]]:
    """The cells in the largest block and the grid that makes them fewest, favouring the leading axes."""
    if len(shape) == 1:
        return -(-shape[0] // number), (number,)
    options = []
    for first in reversed(_divisors(number)):
        cells, rest = _spread(number // first, shape[1:])
        options.append((-(-shape[0] // first) * cells, (first, *rest)))
    return min(options, key=lambda option: option[0])

"""MPI's collectives as one message from each rank to each, which is how the nonblocking ones travel."""

from collections.abc import Sequence
from functools import reduce
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np

from .patterns import Packed


class Portions(NamedTuple):
    """How many cells go to each rank, or come from it."""

    counts: Sequence[int]
    is_shared: bool
    """All those messages stand for the same cells: they are copies on the way out, and summed coming in."""

    def split(self, cells: Packed) -> list[Packed]:
        if self.is_shared:
            return [cells[:count] for count in self.counts]
        return [cells[begin:end] for begin, end in pairwise([0, *accumulate(self.counts)])]

    def joined(self, parts: Sequence[Packed]) -> Packed:
        if not self.is_shared:
            return np.concatenate(parts)
        return reduce(np.add, [part for part in parts if len(part)] or parts[:1])


class Spread(NamedTuple):
    sent: Portions
    received: Portions

    def transposed(self) -> "Spread":
        return Spread(self.received, self.sent)


class Spreads(NamedTuple):
    """As `Patterns`, for one rank among `size`."""

    rank: int
    size: int

    def broadcasting(self, count: int, root: int) -> Spread:
        return Spread(Portions([count * (self.rank == root)] * self.size, True), self._only(root, count))

    def summing(self, count: int) -> Spread:
        return Spread(*[Portions([count] * self.size, True)] * 2)

    def gathering(self, counts: Sequence[int], mine: int, root: int) -> Spread:
        return Spread(self._only(root, mine), Portions(counts or [0] * self.size, False))

    def allgathering(self, counts: Sequence[int]) -> Spread:
        return Spread(Portions([counts[self.rank]] * self.size, True), Portions(counts, False))

    def exchanging(self, sent: Sequence[int], received: Sequence[int]) -> Spread:
        return Spread(Portions(sent, False), Portions(received, False))

    def scanning(self, count: int, lag: int) -> Spread:
        later = [count * (rank - lag >= self.rank) for rank in range(self.size)]
        earlier = [count * (rank <= self.rank - lag) for rank in range(self.size)]
        return Spread(Portions(later, True), Portions(earlier, True))

    def _only(self, root: int, count: int) -> Portions:
        return Portions([count * (rank == root) for rank in range(self.size)], True)

"""What a file holds of a distributed array, and how its cells get to the ranks that write or read them."""

from collections.abc import Hashable, Iterable, Iterator
from itertools import product, zip_longest
from math import prod
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..context.context import Context
from ..geometry.distributions import BalancedBlocks
from ..geometry.grid import Grid
from ..geometry.layout import Layout
from ..geometry.selection import Selection
from ..geometry.slabs import Slab, plan_slabs
from ..transfer.exchange import Label
from ..transfer.work import Work

SLAB_BYTES = 4 << 20

Ranges = tuple[range, ...]


class Field(NamedTuple):
    """An array or a section of one, on any rank of a job. Ranks are numbered as in `context`."""

    context: Context
    layout: Layout
    selection: Selection
    padded: NDArray[Any]
    dtype: np.dtype[Any]
    """On a rank that is none of the array's nodes, `padded` may have another."""
    order: str
    """Of its cells in memory, "C" or "F". A file in that order is the fastest to write."""
    identity: Hashable
    subject: str

    @property
    def shape(self) -> tuple[int, ...]:
        return self.selection.shape

    @property
    def owners(self) -> Grid:
        """The nodes that hold any of its cells. They share the work on its file."""
        return self.layout.owners(self.selection.indices)

    @property
    def parts(self) -> tuple[int, ...]:
        """Into how many `blocks` each axis is split."""
        owners, along = self._split()
        return tuple(1 if k is None else owners.shape[k] for k in along)

    def _split(self) -> tuple[Grid, list[int | None]]:
        """The owners, and their axis for each of ours. Cyclic cells all travel, so they go in long runs."""
        owners, axes = self.owners, self.layout.axes
        if all(axis.contiguous for axis in axes):
            return owners, [None if axis is None else axes[axis].grid_axis for axis in self.selection.axes]
        slowest_first = range(len(self.shape))[:: -1 if self.order == "F" else 1]
        cut = max(slowest_first, key=lambda k: min(self.shape[k], owners.size))
        return owners.reshaped(-1), [0 if k == cut else None for k in range(len(self.shape))]

    def blocks(self, shape: tuple[int, ...]) -> dict[int, Ranges]:
        """By rank: even blocks of `shape`, none empty, split as the field is so that few cells travel."""
        (owners, along), blocks = self._split(), {}
        splits = list(map(BalancedBlocks, shape, self.parts))
        for parts in product(*(range(min(split.parts, split.size)) for split in splits)):
            coords = dict(zip(along, parts, strict=True))
            rank = owners.rank_at([coords.get(k, 0) for k in range(len(owners.shape))])
            blocks[rank] = tuple(
                range(split.start(k), split.start(k + 1)) for split, k in zip(splits, parts, strict=True)
            )
        return blocks

    def with_an_axis(self) -> "Field":
        """Slabs need one, which a single cell lacks."""
        return self if self.shape else self._replace(selection=self.selection.narrowed(None))


class Turn(NamedTuple):
    """All the slabs of a round; and this rank's own, which may be empty, with room for its cells."""

    slabs: list[Slab]
    mine: Slab
    cells: NDArray[Any]
    raw: NDArray[np.uint8]
    """The bytes of `cells`, which the next turn uses again."""
    order: str


def cells_per_slab(itemsize: int) -> int:
    return max(1, SLAB_BYTES // itemsize)


def in_rounds(shares: Iterable[Iterable[Slab]]) -> Iterator[list[Slab]]:
    """From the slabs of each rank."""
    return (list(filter(None, slabs)) for slabs in zip_longest(*shares))


def turns(field: Field, rounds: Iterable[list[Slab]], order: str) -> Iterator[Turn]:
    nothing = Slab(field.context.rank, 0, (range(0),) * len(field.shape))
    buffer = np.empty(0, np.uint8)
    for slabs in rounds:
        mine = next((slab for slab in slabs if slab.rank == nothing.rank), nothing)
        if buffer.size < (nbytes := prod(mine.shape) * field.dtype.itemsize):
            buffer = np.empty(nbytes, np.uint8)
        cells = np.ndarray(mine.shape, field.dtype, buffer, order="F" if order == "F" else "C")
        yield Turn(slabs, mine, cells, buffer[:nbytes], order)


def collected(field: Field, rounds: Iterable[list[Slab]], order: str) -> Iterator[Turn]:
    """This rank's slabs, filled from the array. Collective over its owners and those of the slabs."""
    for turn in turns(field, rounds, order):
        exchange("save", field, turn, outward=True)
        if turn.raw.size:
            yield turn


def exchange(operation: str, field: Field, turn: Turn, outward: bool) -> None:
    plan = plan_slabs(field.layout, turn.slabs, field.context.rank, turn.order, outward, field.selection)
    source, target = (field.padded, turn.cells) if outward else (turn.cells, field.padded)
    label = Label(operation, field.subject, ("file", field.identity), None)
    with Work(field.context, label, plan, [source], [target], disjoint=True).persistent() as request:
        request.Start()
        request.Wait()

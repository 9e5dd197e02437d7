"""The plan for `target[...] = source[...]` between sections of any two layouts."""

from collections.abc import Callable, Iterator, Sequence
from itertools import islice, product
from math import prod
from typing import NamedTuple

from .axis import Axis
from .distributions import Blocks, Cycles
from .grid import Grid
from .layout import Layout
from .plan import Loop, Move, Plan, Section
from .progressions import Comb, Nest, find_parts, intersect
from .selection import Selection, pair_axes

# Only block lengths with no large common divisor come near this. A move takes about 1 kB and 0.1 ms.
MOST_MOVES_PER_PEER = 50_000


class Side(NamedTuple):
    """A section of an array. A plain local array has `Layout.whole` on the ranks that hold it."""

    layout: Layout
    selection: Selection


def plan_assignment(target: Side, source: Side, rank: int, order: str = "C") -> Plan:
    """The part of any one `rank`. Both sides use slot 0, and are indexed as padded arrays.

    Every replica of the target is written, from the replica of the source that is in line with it.
    Cells travel in the memory `order` given, which must be the same on all ranks.
    """
    planner = _Planner(target, source, order)
    if 0 in target.selection.shape:
        return Plan()
    sends = [
        move for peer in planner.readers(rank) if peer != rank for move in planner.moves(peer, rank, peer)
    ]
    arriving = [move for peer in planner.suppliers(rank) for move in planner.moves(rank, peer, peer)]
    return Plan(
        sends=tuple(sends),
        receives=tuple(move for move in arriving if move.peer != rank),
        copies=tuple(move for move in arriving if move.peer == rank),
    )


def comb_of(axis: Axis, indices: range, coords: range) -> Comb:
    """The places in `indices` of those that a stretch of coords owns."""
    split, start = axis.split, axis.offset + indices.start
    if isinstance(split, Cycles):
        return Comb(
            start - coords.start * split.length, indices.step, len(coords) * split.length, split.period
        )
    if not isinstance(split, Blocks):
        raise TypeError(f"cannot plan for the distribution {split.distribution!r}")
    low = split.start(coords.start)
    return Comb(start - low, indices.step, split.start(coords.stop) - low)


def walk(axis: Axis, number: int, index_at: Callable[[int], int], nest: Nest) -> tuple[int, list[Loop]]:
    """Where the indices at the places of `nest` lie in their owner's storage: an origin, and loops."""
    origin = axis.position(index_at(nest.first))
    return origin, [
        Loop(number, axis.position(index_at(nest.first + stride)) - origin if count > 1 else 0, count)
        for stride, count in nest.loops
    ]


class _Trace(NamedTuple):
    """One end of a move, along one `axis`, which is -1 where this end has none."""

    axis: int
    origin: int
    loops: tuple[Loop, ...]


class _End(NamedTuple):
    """What one side steps through along a pair of axes. Without an `axis`, it stands still."""

    number: int
    axis: Axis | None
    indices: range

    @classmethod
    def of(cls, side: Side, number: int | None) -> "_End":
        if number is None:
            return cls(0, None, range(1))
        return cls(number, side.layout.axes[number], side.selection.indices[number])

    def coord(self, coords: tuple[int, ...]) -> int:
        return self.axis.coord(coords) if self.axis else 0

    def combs(self, coords: range) -> list[Comb]:
        return [comb_of(self.axis, self.indices, coords)] if self.axis else []

    def trace(self, nest: Nest) -> _Trace:
        if self.axis is None:
            return _Trace(-1, 0, tuple(Loop(0, 0, count) for _, count in nest.loops if count > 1))
        origin, loops = walk(self.axis, self.number, self.indices.__getitem__, nest)
        return _Trace(self.number, origin, tuple(loop for loop in loops if loop.length > 1))


class _Pair:
    """An axis of the target and the axis of the source that moves with it."""

    def __init__(self, target: _End, source: _End) -> None:
        self.target, self.source = target, source
        self._length = len(target.indices)
        self._traces: dict[tuple[int, int], list[tuple[_Trace, _Trace]]] = {}

    def partners(self, own: _End, coords: tuple[int, ...], other: _End) -> list[int]:
        """The coords along `other` that share cells with the node at `coords` on the side of `own`."""
        mine = own.combs(range(own.coord(coords), own.coord(coords) + 1))
        parts = range(other.axis.parts if other.axis else 1)
        return list(find_parts(parts, lambda some: any(intersect(mine + other.combs(some), self._length))))

    def traces(self, to: tuple[int, ...], of: tuple[int, ...]) -> list[tuple[_Trace, _Trace]]:
        """The (source, target) ends of what the source's node `of` gives the target's node `to`."""
        key = taker, giver = self.target.coord(to), self.source.coord(of)
        if key not in self._traces:
            combs = self.target.combs(range(taker, taker + 1)) + self.source.combs(range(giver, giver + 1))
            nests = islice(intersect(combs, self._length), MOST_MOVES_PER_PEER + 1)
            self._traces[key] = [(self.source.trace(nest), self.target.trace(nest)) for nest in nests]
        return self._traces[key]


class _Planner:
    def __init__(self, target: Side, source: Side, order: str) -> None:
        self._target, self._source = target.layout, source.layout
        self._pairs = [
            _Pair(_End.of(target, taker), _End.of(source, giver))
            for taker, giver in pair_axes(target.selection, source.selection)
        ][:: -1 if order == "F" else 1]

    def suppliers(self, rank: int) -> list[int]:
        """The ranks that `rank` reads from."""
        coords = self._target.grid.coords_of(rank)
        if coords is None:
            return []
        choices: list[Sequence[int]] = [[coord] for coord in replica_for(self._source.grid, rank)]
        ends = [(pair.source, pair.partners(pair.target, coords, pair.source)) for pair in self._pairs]
        return _ranks(self._source, choices, ends)

    def readers(self, rank: int) -> list[int]:
        """The ranks that read from `rank`."""
        target, source = self._target, self._source
        coords = source.grid.coords_of(rank)
        everywhere = all(axis.parts == 1 for axis in source.axes) and source.grid.covers(target.grid)
        if coords is None or everywhere:
            return []
        choices: list[Sequence[int]] = [range(extent) for extent in target.grid.shape]
        if target.grid == source.grid:
            choices = [[coords[k]] if k in source.replicated else choice for k, choice in enumerate(choices)]
        ends = [(pair.target, pair.partners(pair.source, coords, pair.target)) for pair in self._pairs]
        replicated = source.replicated
        return [
            reader
            for reader in _ranks(target, choices, ends)
            if all(replica_for(source.grid, reader)[k] == coords[k] for k in replicated)
        ]

    def moves(self, reader: int, supplier: int, peer: int) -> Iterator[Move]:
        to = self._target.grid.coords_of(reader) or ()
        of = self._source.grid.coords_of(supplier) or ()
        traces = [pair.traces(to, of) for pair in self._pairs]
        if prod(map(len, traces)) > MOST_MOVES_PER_PEER:
            raise ValueError(
                f"the cells from rank {supplier} to rank {reader} lie in over {MOST_MOVES_PER_PEER} pieces; "
                "choose Cyclic sizes with a larger common divisor, or go by way of a block distribution"
            )
        for chosen in product(*traces):
            sources, targets = zip(*chosen, strict=True)
            yield Move(peer, _section(sources), _section(targets))


def replica_for(grid: Grid, reader: int) -> tuple[int, ...]:
    """Coords on a source's replicated axes: the reader's own, or for outsiders each in turn."""
    return grid.coords_of(reader) or grid.coords_of(grid.ranks[reader % grid.size]) or ()


def _ranks(layout: Layout, choices: list[Sequence[int]], ends: list[tuple[_End, list[int]]]) -> list[int]:
    """The nodes at the coords found along each array axis, and at `choices` along the other grid axes."""
    for end, coords in ends:
        if not coords:
            return []
        if end.axis and end.axis.grid_axis is not None:
            choices[end.axis.grid_axis] = coords
    return [layout.grid.rank_at(coords) for coords in product(*choices)]


def _section(traces: Sequence[_Trace]) -> Section:
    origin = tuple(trace.origin for trace in sorted(traces) if trace.axis >= 0)
    return Section(0, origin, tuple(loop for trace in traces for loop in trace.loops))

"""A halo exchange along one axis. The plan for an array is the product of these over its axes."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from .axis import Axis
from .halo_options import Beyond, Constant
from .layout import Width


class Indices(NamedTuple):
    """Padded indices along one axis: from `origin`, by nested loops of (step, length)."""

    origin: int
    loops: tuple[tuple[int, int], ...]

    @classmethod
    def run(cls, origin: int, length: int, step: int = 1) -> "Indices":
        return cls(origin, ((step if length > 1 else 1, length),))

    def repeated(self, step: int, times: int) -> "Indices":
        return Indices(self.origin, ((step, times), *self.loops)) if times > 1 else self


class Piece(NamedTuple):
    """`source` cells of an owner fill `target` cells of a receiver: its shadow, or else what it owns."""

    source: Indices
    target: Indices
    shadow: bool


class Stretch(NamedTuple):
    """`length` shadow cells from index `start`, maybe beyond the array, hold `source`, `source + step`..."""

    start: int
    length: int
    source: int
    step: int

    def within(self, block: range) -> "Stretch":
        """The part whose sources lie in `block`. Its length is not positive if there is none."""
        if self.step == 0:
            return self if self.source in block else self._replace(length=0)
        near, far = (block.start, block.stop) if self.step > 0 else (block.stop - 1, block.start - 1)
        first = max((near - self.source) * self.step, 0)
        last = min((far - self.source) * self.step, self.length)
        return Stretch(self.start + first, last - first, self.source + first * self.step, self.step)


@dataclass(frozen=True)
class AxisHalo:
    """The selected shadow of an axis, and what lies beyond the array's low and high end."""

    axis: Axis
    width: Width
    beyond: tuple[Beyond, Beyond]

    def nearby(self, coord: int) -> list[int]:
        """The coords that may give to or take from `coord`, ascending."""
        if self.width == "full":
            return list(range(self.axis.parts))
        reach, size = max(self.width), self.axis.size
        if not reach or not (block := self.axis.block(coord)):
            return [coord]
        # A wall mirrors cells from no further away than the shadow reaches.
        shifts = (-size, 0, size) if self.beyond[0] == "wrap" else (0,)
        spans = (range(max(block.start - reach + k, 0), min(block.stop + reach + k, size)) for k in shifts)
        return sorted({owner for span in spans for owner in self.axis.owners(span)})

    def pieces(self, owner: int, receiver: int) -> list[Piece]:
        """What `receiver` holds of `owner`'s cells. Both ends compute the same list."""
        whole = owner == receiver or self.width == "full"
        found = [Piece(cells, cells, owner != receiver) for cells in self.owned(owner)] if whole else []
        if self.width in ("full", (0, 0)):
            return found
        block, here, there = self.axis.block(owner), self._shift(receiver), self._shift(owner)
        cut = (stretch.within(block) for stretch in self._stretches(receiver))
        return found + _merged(
            [
                Piece(Indices.run(source + there, length, step), Indices.run(start + here, length), True)
                for start, length, source, step in cut
                if length > 0
            ]
        )

    def owned(self, coord: int) -> list[Indices]:
        return [
            Indices.run(runs.position, runs.length).repeated(runs.stride, runs.repeats)
            for runs in self.axis.runs(coord)
        ]

    def held(self, coord: int, constants: bool) -> list[Indices]:
        """The cells that are owned or get a value, with or without those that get a constant."""
        if self.width == "full":
            return [Indices.run(0, self.axis.size)] if self.axis.size else []
        if self.width == (0, 0) or not (window := self._window(coord)):
            return self.owned(coord)
        lo, hi = (isinstance(side, str) or (constants and side is not None) for side in self.beyond)
        start = window.start if lo else max(window.start, 0)
        stop = window.stop if hi else min(window.stop, self.axis.size)
        return [Indices.run(start + self._shift(coord), stop - start)]

    def constants(self, coord: int) -> Iterator[tuple[Indices, int]]:
        """The cells beyond each constant wall, and its side: 0 or 1."""
        for side, outside in enumerate(self._outside(self._window(coord))):
            if outside and isinstance(self.beyond[side], Constant):
                yield Indices.run(outside.start + self._shift(coord), len(outside)), side

    def _shift(self, coord: int) -> int:
        """Padded index minus global index."""
        return 0 if self.axis.full else self.axis.lo - self.axis.block(coord).start

    def _window(self, coord: int) -> range:
        """The block with its selected layers. Empty where there are no layers or nothing is owned."""
        if self.width == "full" or self.width == (0, 0) or not (block := self.axis.block(coord)):
            return range(0)
        start, stop = block.start - self.width[0], block.stop + self.width[1]
        return range(max(start, 0), min(stop, self.axis.size)) if self.axis.full else range(start, stop)

    def _outside(self, window: range) -> tuple[range, range]:
        return range(window.start, 0), range(self.axis.size, window.stop)

    def _stretches(self, coord: int) -> Iterator[Stretch]:
        if not (window := self._window(coord)):
            return
        block, size = self.axis.block(coord), self.axis.size
        below, above = self._outside(window)
        yield from _folded(below, self.beyond[0], size)
        for start, stop in (max(window.start, 0), block.start), (block.stop, min(window.stop, size)):
            yield Stretch(start, stop - start, start, 1)
        yield from _folded(above, self.beyond[1], size)


def _folded(outside: range, mode: Beyond, size: int) -> Iterator[Stretch]:
    """The sources of indices beyond one end of an axis, as `np.pad` picks them."""
    if not outside or not isinstance(mode, str):
        return
    if mode == "edge" or size == 1:
        yield Stretch(outside.start, len(outside), 0 if outside.start < 0 else size - 1, 0)
        return
    lap = size - 1 if mode == "reflect" else size
    while outside:
        laps, into = divmod(outside.start, lap)
        length = min(lap - into, len(outside))
        backwards = mode != "wrap" and laps % 2
        yield Stretch(outside.start, length, *((size - 1 - into, -1) if backwards else (into, 1)))
        outside = outside[length:]


def _merged(pieces: list[Piece]) -> list[Piece]:
    """Evenly spaced pieces of one shape become one: both sides of a block, or the laps of a wide shadow."""
    series: dict[object, list[list[Piece]]] = {}
    for piece in pieces:
        rows = series.setdefault(piece.source.loops, [[]])
        if len(rows[-1]) > 1 and _gap(rows[-1][-1], piece) != _gap(rows[-1][0], rows[-1][1]):
            rows.append([])
        rows[-1].append(piece)
    return [_as_one(row) for rows in series.values() for row in rows]


def _gap(first: Piece, second: Piece) -> tuple[int, int]:
    return second.source.origin - first.source.origin, second.target.origin - first.target.origin


def _as_one(row: list[Piece]) -> Piece:
    if len(row) == 1:
        return row[0]
    sources, targets = _gap(row[0], row[1])
    return Piece(row[0].source.repeated(sources, len(row)), row[0].target.repeated(targets, len(row)), True)

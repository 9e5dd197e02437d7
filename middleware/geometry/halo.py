"""Plans that fill shadows: `padded[i] = whole[source(i)]`, where `source` folds an index as `np.pad` does.

Each axis is worked out by itself, and the array's moves are the products of its axes' pieces.
Transposed and run with addition, a plan folds shadows back onto their sources.
"""

from collections.abc import Sequence
from itertools import product
from typing import NamedTuple

from .axis import Axis
from .folding import folded, nearby, window_of
from .halo_options import Beyond, Constant, HaloOptions
from .layout import Layout, Width
from .plan import Fill, Loop, Move, Plan, Section


class Indices(NamedTuple):
    """Padded indices along one axis: from `origin`, by nested loops of (step, length)."""

    origin: int
    loops: tuple[tuple[int, int], ...]


class Piece(NamedTuple):
    """`source` cells of an owner fill `target` cells of a receiver: its shadow, or else what it owns."""

    source: Indices
    target: Indices
    is_shadow: bool


def reflect_plan(layout: Layout, rank: int, options: HaloOptions, order: str = "C") -> Plan:
    """One rank's part of a reflect. All ranks give the same `order`, "C" or "F": that of cells in messages.

    Every source is an owned cell and no cell is written twice, so the moves may run in any order.
    Fills take their values from `options.operands`. It leaves out the `options.boundary_sides`.
    """
    coords = layout.grid.coords_of(rank)
    if coords is None:
        return Plan()
    halos = [
        AxisHalo(axis, axis.coord(coords), width, ("wrap", "wrap") if wraps else wall)
        for axis, width, wraps, wall in zip(
            layout.axes, options.width, options.periodic, options.plain_wall, strict=True
        )
    ]
    sends: list[Move] = []
    receives: list[Move] = []
    copies: list[Move] = []
    for moves in sends, receives:
        for partners in product(*[(halo.gives if moves is sends else halo.takes).items() for halo in halos]):
            parts, pieces_by_axis = zip(*partners, strict=True)
            peer = layout.rank_at(parts, near=coords)
            for pieces in () if peer == rank and moves is sends else product(*pieces_by_axis):
                sources, targets, shadows = zip(*pieces, strict=True)
                if sum(shadows) == 1 or (any(shadows) and not options.orthogonal):
                    move = Move(peer, _section(sources, order), _section(targets, order))
                    (copies if peer == rank else moves).append(move)
    fills = []
    for k, wall in enumerate(halos):
        for side, cells in wall.constants.items():
            # Where two constant walls meet, the later axis has the corner, as in `np.pad`.
            spans = [
                halo.owned(halo.coord) if options.orthogonal else halo.held(j < k)
                for j, halo in enumerate(halos)
            ]
            spans[k] = [cells]
            fills += [Fill(_section(box, order), 2 * k + side) for box in product(*spans)]
    return Plan(tuple(sends), tuple(receives), tuple(copies), tuple(fills))


class AxisHalo:
    """What the node at `coord` along one axis gives and takes, by the coord of each partner."""

    def __init__(self, axis: Axis, coord: int, width: Width, beyond: tuple[Beyond, Beyond]) -> None:
        self._axis, self.coord, self._width, self._beyond = axis, coord, width, beyond
        window, shift = window_of(axis, coord, width)
        partners = {coord}
        if window or width == "full":
            partners |= nearby(axis, axis.block(coord) if window else window, width, beyond[0] == "wrap")
        self.gives: dict[int, list[Piece]] = {}
        self.takes: dict[int, list[Piece]] = {}
        for other in sorted(partners):
            self.gives[other], self.takes[other] = self._pieces(coord, other), self._pieces(other, coord)
        self.constants: dict[int, Indices] = {}
        """The cells beyond each constant wall, by its side: 0 or 1."""
        for side, outside in enumerate([range(window.start, 0), range(axis.size, window.stop)]):
            if outside and isinstance(beyond[side], Constant):
                self.constants[side] = _run(outside.start + shift, len(outside))

    def owned(self, coord: int) -> list[Indices]:
        if not self._axis.contiguous:
            return [
                _repeated(_run(each.position, each.length), each.stride, each.repeats)
                for each in self._axis.runs(coord)
            ]
        block = self._axis.block(coord)
        return (
            [_run(block.start if self._axis.full else self._axis.before(coord), len(block))] if block else []
        )

    def held(self, with_constants: bool) -> list[Indices]:
        """The cells that are owned or get a value."""
        (window, shift), size = window_of(self._axis, self.coord, self._width), self._axis.size
        if not window:
            return [_run(0, size)] if self._width == "full" and size else self.owned(self.coord)
        lo, hi = (isinstance(side, str) or (with_constants and side is not None) for side in self._beyond)
        start, stop = (
            window.start if lo else max(window.start, 0),
            window.stop if hi else min(window.stop, size),
        )
        return [_run(start + shift, stop - start)]

    def _pieces(self, owner: int, receiver: int) -> list[Piece]:
        """What `receiver` holds of `owner`'s cells. Both ends compute the same list."""
        pieces = []
        for cells in self.owned(owner) if owner == receiver or self._width == "full" else ():
            pieces.append(Piece(cells, cells, owner != receiver))
        axis, width, shadows = self._axis, self._width, []
        (window, here), (_, there) = window_of(axis, receiver, width), window_of(axis, owner, width)
        if not window:
            return pieces
        given, kept = self._axis.block(owner), self._axis.block(receiver)
        for layers in range(window.start, kept.start), range(kept.stop, window.stop):
            for targets, source, step in folded(layers, self._beyond, axis):
                if step:  # keep those whose sources lie in the owner's block
                    near, far = (given.start, given.stop) if step > 0 else (given.stop - 1, given.start - 1)
                    first = max((near - source) * step, 0)
                    targets, source = targets[first : max((far - source) * step, 0)], source + first * step
                if targets and source in given:
                    count = len(targets)
                    shadows.append(
                        Piece(_run(source + there, count, step), _run(targets.start + here, count), True)
                    )
        return pieces + _merged(shadows)


def _merged(pieces: list[Piece]) -> list[Piece]:
    """Evenly spaced pieces of one shape become one: both sides of a block, or the laps of a wide shadow."""
    rows: list[list[int]] = []  # each has the number of its first piece, its length, and the two gaps
    latest: dict[object, list[int]] = {}
    for k, (source, target, _) in enumerate(pieces):
        if row := latest.get(source.loops):
            first, count = pieces[row[0]], row[1]
            gaps = [source.origin - first.source.origin, target.origin - first.target.origin]
            if count == 1 or gaps == [count * row[2], count * row[3]]:
                row[1:] = count + 1, gaps[0] // count, gaps[1] // count
                continue
        rows.append([k, 1, 0, 0])
        latest[source.loops] = rows[-1]
    return [
        Piece(_repeated(pieces[k].source, of, count), _repeated(pieces[k].target, to, count), True)
        for k, count, of, to in rows
    ]


def _run(origin: int, length: int, step: int = 1) -> Indices:
    return Indices(origin, ((step if length > 1 else 1, length),))


def _repeated(indices: Indices, step: int, times: int) -> Indices:
    return Indices(indices.origin, ((step, times), *indices.loops)) if times > 1 else indices


def _section(box: Sequence[Indices], order: str) -> Section:
    axes = range(len(box)) if order == "C" else reversed(range(len(box)))
    loops = tuple(Loop(axis, step, length) for axis in axes for step, length in box[axis].loops)
    return Section(0, next(zip(*box, strict=True)), loops)

"""Plans that fill shadows. Transposed and run with addition, they fold shadows back onto their sources."""

from collections.abc import Iterator, Sequence
from itertools import product

from .halo_axis import AxisHalo, Indices, Piece
from .halo_options import HaloOptions
from .layout import Layout
from .plan import Fill, Loop, Move, Plan, Section

# For each axis, the pieces exchanged with each coord along it.
Partners = list[dict[int, list[Piece]]]


def reflect_plan(layout: Layout, rank: int, options: HaloOptions, order: str = "C") -> Plan:
    """One rank's part of a reflect. All ranks give the same `order`, "C" or "F": that of cells in messages.

    Every source is an owned cell and no cell is written twice, so the moves may run in any order.
    Fills take their values from `options.operands`.
    """
    coords = layout.grid.coords_of(rank)
    if coords is None:
        return Plan()
    halos = [AxisHalo(axis, options.width[k], options.beyond(k)) for k, axis in enumerate(layout.axes)]
    mine = [axis.coord(coords) for axis in layout.axes]
    owners: Partners = []
    receivers: Partners = []
    for halo, coord in zip(halos, mine, strict=True):
        nearby = halo.nearby(coord)
        owners.append({other: pieces for other in nearby if (pieces := halo.pieces(other, coord))})
        receivers.append({other: pieces for other in nearby if (pieces := halo.pieces(coord, other))})
    incoming = list(_moves(layout, coords, owners, options.orthogonal, order))
    outgoing = _moves(layout, coords, receivers, options.orthogonal, order)
    return Plan(
        sends=tuple(move for move in outgoing if move.peer != rank),
        receives=tuple(move for move in incoming if move.peer != rank),
        copies=tuple(move for move in incoming if move.peer == rank),
        fills=tuple(_fills(halos, mine, options.orthogonal, order)),
    )


def _moves(
    layout: Layout, coords: tuple[int, ...], partners: Partners, orthogonal: bool, order: str
) -> Iterator[Move]:
    for parts in product(*partners):
        peer = layout.rank_at(parts, near=coords)
        for pieces in product(*(along[part] for along, part in zip(partners, parts, strict=True))):
            sources, targets, shadows = zip(*pieces, strict=True)
            if sum(shadows) == 1 or (any(shadows) and not orthogonal):
                yield Move(peer, _section(sources, order), _section(targets, order))


def _fills(halos: list[AxisHalo], mine: list[int], orthogonal: bool, order: str) -> Iterator[Fill]:
    """Where two constant walls meet, the later axis has the corner, as in `np.pad`."""
    for k, wall in enumerate(halos):
        for cells, side in wall.constants(mine[k]):
            spans = [
                halo.owned(coord) if orthogonal else halo.held(coord, constants=j < k)
                for j, (halo, coord) in enumerate(zip(halos, mine, strict=True))
            ]
            spans[k] = [cells]
            yield from (Fill(_section(box, order), 2 * k + side) for box in product(*spans))


def _section(box: Sequence[Indices], order: str) -> Section:
    axes = range(len(box)) if order == "C" else reversed(range(len(box)))
    loops = tuple(Loop(axis, step, length) for axis in axes for step, length in box[axis].loops)
    return Section(0, tuple(cells.origin for cells in box), loops)

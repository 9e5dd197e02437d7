"""Plans that fill ghosts: `padded[owned + k] = whole[needed[k]]`, along one axis."""

from .halo_options import HaloOptions
from .layout import Layout
from .plan import Loop, Move, Plan, Section
from .row_lists import RowList, Rows


def ghost_plan(layout: Layout, rank: int, options: HaloOptions, order: str = "C") -> Plan:
    """As `reflect_plan`. A move's far end is known only by its shape."""
    coords, k = layout.grid.coords_of(rank), layout.ghost_axis
    if coords is None or k is None or options.width[k] != "full" or 0 in layout.shape:
        return Plan()
    axis = layout.axes[k]
    others = [Loop(j, 1, size) for j, size in enumerate(layout.shape) if j != k][:: 1 if order == "C" else -1]

    def section(rows: Rows, first: int = 0) -> Section:
        listed, start = (rows, first) if isinstance(rows, RowList) else (None, first + rows.start)
        origin = tuple(start * (j == k) for j in range(layout.ndim))
        return Section(0, origin, (Loop(k, 1, len(rows)), *others), listed)

    lists, owned = axis.ghost_lists, axis.count(axis.coord(coords))
    sends = [Move(peer, section(rows), section(range(len(rows)))) for peer, rows in lists.gives.items()]
    taken = [Move(peer, section(rows), section(places, owned)) for peer, rows, places in lists.takes.values()]
    return Plan(
        tuple(sends),
        tuple(move for move in taken if move.peer != rank),
        tuple(move for move in taken if move.peer == rank),
    )

"""Plans that fill ghosts: `padded[owned + k] = whole[needed[k]]`, along the first axis."""

from .halo_options import HaloOptions
from .layout import Layout
from .plan import Loop, Move, Plan, Section
from .row_lists import RowList, Rows


def ghost_plan(layout: Layout, rank: int, options: HaloOptions, order: str = "C") -> Plan:
    """As `reflect_plan`. A move's far end is known only by its shape."""
    coords = layout.grid.coords_of(rank)
    if coords is None or options.width[0] != "full" or 0 in layout.shape:
        return Plan()
    axis = layout.axes[0]
    others = [Loop(k, 1, layout.shape[k]) for k in range(1, layout.ndim)][:: 1 if order == "C" else -1]

    def section(rows: Rows, first: int = 0) -> Section:
        listed, start = (rows, first) if isinstance(rows, RowList) else (None, first + rows.start)
        origin = (start,) + (0,) * len(others)
        return Section(0, origin, (Loop(0, 1, len(rows)), *others), listed)

    lists, owned = axis.ghost_lists, axis.count(axis.coord(coords))
    sends = [Move(peer, section(rows), section(range(len(rows)))) for peer, rows in lists.gives.items()]
    taken = [Move(peer, section(rows), section(places, owned)) for peer, rows, places in lists.takes.values()]
    return Plan(
        tuple(sends),
        tuple(move for move in taken if move.peer != rank),
        tuple(move for move in taken if move.peer == rank),
    )

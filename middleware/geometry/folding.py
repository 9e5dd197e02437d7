"""Along one axis: which indices a node holds in its shadow, and which indices of the array they stand for."""

from collections.abc import Iterator

from .axis import Axis
from .layout import Width


def window_of(axis: Axis, coord: int, width: Width) -> tuple[range, int]:
    """The global indices of a block with its selected layers, and what makes them padded indices.

    It is empty where there are no layers, or nothing is owned.
    """
    if width == "full" or width == (0, 0) or not (block := axis.block(coord)):
        return range(0), 0
    start, stop = block.start - width[0], block.stop + width[1]
    if axis.full or not axis.outer:
        start, stop = max(start, 0), min(stop, axis.size)
    return range(start, stop), 0 if axis.full else axis.before(coord) - block.start


def nearby(axis: Axis, indices: range, width: Width, wraps: bool) -> set[int]:
    """The coords whose shadows may take any of these ascending indices, or give to their owners."""
    if width == "full":
        return set(range(axis.parts))
    reach, coords = max(width), set[int]()  # a wall mirrors cells from no further away than that
    for lap in (-axis.period, 0, axis.period) if wraps else (0,):
        start, stop = indices.start - reach + lap, indices.stop + reach + lap
        coords.update(axis.owners(range(max(start, 0), min(stop, axis.size))))
    return coords


def folded(indices: range, modes: tuple[object, object], axis: Axis) -> Iterator[tuple[range, int, int]]:
    """Runs of `indices` that have sources, each with its first source and their step. None crosses an end.

    Beyond each end, a mode of `np.pad` gives the sources. Anything else gives none.
    """
    size = axis.size
    while indices:
        start = indices.start
        mode = modes[start >= size]
        if 0 <= start < size:
            mode, run, source, step = "inside", indices[: size - start], start, 1
        elif not isinstance(mode, str) or mode == "edge" or size == 1:
            run, source, step = indices[: -start if start < 0 else None], 0 if start < 0 else size - 1, 0
        else:
            laps, into = divmod(start, lap := {"wrap": axis.period, "reflect": size - 1}.get(mode, size))
            run = indices[: lap - into]
            source, step = (size - 1 - into, -1) if mode != "wrap" and laps % 2 else (into, 1)
        if isinstance(mode, str):
            yield run, source, step
        indices = indices[len(run) :]

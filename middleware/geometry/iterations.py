"""One node's part of a global loop nest, as products of ranges."""

from collections.abc import Iterator, Sequence
from itertools import product

from .assignment import comb_of
from .axis import Axis
from .progressions import intersect

Ranges = tuple[range, ...]


def owned_runs(axis: Axis, coord: int, indices: range) -> list[range]:
    """The `indices` that a coord owns, as few ranges that also have one step in its storage."""
    nests = intersect([comb_of(axis, indices, range(coord, coord + 1))], len(indices))
    return [indices[run.start : run.stop : run.step] for nest in nests for run in nest.runs()]


def positions(axis: Axis, coord: int, run: range, shift: int) -> range:
    """Where a run of owned or nearby indices, moved by `shift`, lies in the coord's padded array."""
    if axis.full or axis.contiguous or axis.parts == 1:
        shift += 0 if axis.full else axis.before(coord) - axis.global_index(coord, 0)
        return range(run.start + shift, run.stop + shift, run.step)
    if shift:
        raise ValueError(f"a shift of {shift} along a cyclic axis needs a 'full' shadow there")
    first = axis.position(run[0])
    step = axis.position(run[1]) - first if len(run) > 1 else 1
    return range(first, first + step * len(run), step)


def expanded(owned: range, indices: range, width: tuple[int, int], unbound: bool) -> range:
    """The iterations in the part of a loop that a block holds, once that part is widened by `width`."""
    if not indices:
        return indices
    first, last = sorted((indices[0], indices[-1]))
    low, high = max(owned.start, first), min(owned.stop - 1, last)
    if low > high:
        return range(0)
    low, high = low - width[0], high + width[1]
    if not unbound:
        low, high = max(low, first), min(high, last)
    step = abs(indices.step)
    rising = range(low + (first - low) % step, high + 1, step)
    return rising if indices.step > 0 else rising[::-1]


def difference(plain: Sequence[list[range]], wide: Sequence[list[range]]) -> list[Ranges]:
    """The iterations in just one of two nests, which differ only along axes that have a single run."""
    return [*_outside(plain, wide), *_outside(wide, plain)]


def _outside(whole: Sequence[list[range]], hole: Sequence[list[range]]) -> Iterator[Ranges]:
    """Slabs of `whole`, axis by axis, until only its overlap with `hole` is left."""
    remaining = list(whole)
    for axis, (runs, holes) in enumerate(zip(whole, hole, strict=True)):
        if runs and runs != holes:
            before, inside, after = _cut(runs[0], holes[0] if holes else range(0))
            yield from product(*remaining[:axis], filter(None, (before, after)), *remaining[axis + 1 :])
            remaining[axis] = [inside] if inside else []


def _cut(run: range, hole: range) -> tuple[range, range, range]:
    """Both ranges must be stretches of one progression."""
    if not hole:
        return run, hole, hole
    begin = max(0, (hole[0] - run[0]) // run.step)
    end = max(0, (hole[-1] - run[0]) // run.step + 1)
    return run[:begin], run[begin:end], run[end:]

"""Cuts a plan by where its sources lie, so that each slab of a block can move by itself."""

from collections.abc import Callable, Iterator
from functools import cache
from itertools import pairwise, product

from .distributions import BalancedBlocks
from .layout import Layout
from .plan import Move, Plan, Section
from .progressions import clip


def slab_edges(length: int, slabs: int) -> list[int]:
    """Where the slabs of `length` cells begin and the last ends, as `np.array_split` cuts."""
    return list(map(BalancedBlocks(length, slabs).start, range(slabs + 1)))


def slab_plans(plan: Plan, layout: Layout, rank: int, axis: int, slabs: int) -> list[Plan]:
    """For each slab along `axis`, the moves whose sources lie in that slab of their owner, in slot 0."""

    @cache
    def spans(owner: int) -> list[range]:
        along, coords = layout.axes[axis], layout.grid.coords_of(owner) or ()
        owned = along.indices(along.coord(coords))
        first = along.before(along.coord(coords))
        padded = owned.tolist() if along.full else range(first, first + len(owned))
        edges = pairwise(slab_edges(len(owned), slabs))
        return [
            range(padded[first], padded[stop - 1] + 1) if first < stop else range(0) for first, stop in edges
        ]

    def cut(moves: tuple[Move, ...], owner: Callable[[Move], int], slab: int) -> tuple[Move, ...]:
        own = (move for move in moves if move.source.slot == 0)
        return tuple(part for move in own for part in _within(move, axis, spans(owner(move))[slab]))

    return [
        Plan(
            sends=cut(plan.sends, lambda move: rank, slab),
            receives=cut(plan.receives, lambda move: move.peer, slab),
            copies=cut(plan.copies, lambda move: rank, slab),
        )
        for slab in range(slabs)
    ]


def shift_stages(move: Move, most_cells: int) -> list[Move]:
    """A move within one array, in slabs of which none overwrites the source of a later one.

    That takes a plain shift; any other move stays whole.
    """
    loops = move.source.loops
    if not loops or loops != move.target.loops or loops[0].axis in [loop.axis for loop in loops[1:]]:
        return [move]
    axis, step, length = loops[0]
    rows = max(1, most_cells * length // move.source.size)
    picks = [{0: range(length)[first : first + rows]} for first in range(0, length, rows)]
    if (move.target.origin[axis] - move.source.origin[axis]) * step > 0:
        picks.reverse()
    return [Move(move.peer, _picked(move.source, pick), _picked(move.target, pick)) for pick in picks]


def _within(move: Move, axis: int, span: range) -> Iterator[Move]:
    """The parts of `move` with sources in `span`. Its longest loop on the axis is cut, others unrolled."""
    loops = move.source.loops
    moving = [k for k, loop in enumerate(loops) if loop.axis == axis and loop.step]
    if not moving:
        yield from [move] if move.source.origin[axis] in span else []
        return
    *unrolled, longest = sorted(moving, key=lambda k: loops[k].length)
    step = loops[longest].step
    for turns in product(*(range(loops[k].length) for k in unrolled)):
        picks = {k: range(turn, turn + 1) for k, turn in zip(unrolled, turns, strict=True)}
        start = move.source.origin[axis] + sum(loops[k].step * pick.start for k, pick in picks.items())
        picks[longest] = clip(range(loops[longest].length), start - span.start, step, len(span))
        if picks[longest]:
            terms = tuple(term._replace(cells=_picked(term.cells, picks)) for term in move.terms)
            yield Move(move.peer, _picked(move.source, picks), _picked(move.target, picks), terms)


def _picked(section: Section, picks: dict[int, range]) -> Section:
    origin, loops = list(section.origin), list(section.loops)
    for k, pick in picks.items():
        origin[loops[k].axis] += loops[k].step * pick.start
        loops[k] = loops[k]._replace(length=len(pick))
    return Section(section.slot, tuple(origin), tuple(loops))

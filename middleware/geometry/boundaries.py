"""Plans for the shadows beyond seams, and beyond Dirichlet and Neumann walls. `halo.py` has all others.

What a node holds is cut into boxes, each a product of spans. A box comes straight from the owners of its
sources, so a corner needs no second round: it takes a term for each wall that it lies beyond.
"""

from collections.abc import Iterator, Sequence
from functools import cache
from itertools import product
from typing import NamedTuple

from .assignment import comb_of, replica_for, walk
from .axis import Axis
from .folding import nearby
from .halo_options import Constant, HaloOptions, Link, Mirror
from .iterations import owned_runs
from .layout import Layout
from .plan import Fill, Loop, Move, Plan, Section, Term
from .progressions import Nest, intersect
from .selection import Selection, pair_axes
from .spans import Line, Span, cut_by_seams, spans_of

_STILL = Line(0, 0)


class _Recipe(NamedTuple):
    """A `Term`, before its box is cut up by owners. `cells` has a line per axis."""

    operand: int
    factor: int
    sign: int
    cells: Sequence[Line]


def boundary_plan(layouts: Sequence[Layout], slot: int, rank: int, options: HaloOptions, order: str) -> Plan:
    """One rank's part for the array in `slot`. The others may be the sources of its seams."""
    planner = _Planner(layouts, slot, options, order)
    arriving = list(planner.entries(rank))
    moves = [each for each in arriving if isinstance(each, Move)]
    sends = [
        each._replace(peer=reader)
        for reader in planner.readers(rank)
        for each in planner.entries(reader)
        if isinstance(each, Move) and each.peer == rank
    ]
    return Plan(
        sends=tuple(sends),
        receives=tuple(move for move in moves if move.peer != rank),
        copies=tuple(move for move in moves if move.peer == rank),
        fills=tuple(each for each in arriving if isinstance(each, Fill)),
    )


class _Planner:
    def __init__(self, layouts: Sequence[Layout], slot: int, options: HaloOptions, order: str) -> None:
        self._layouts, self._slot, self._options, self._order = layouts, slot, options, order
        self._layout = layout = layouts[slot]
        whole = Selection.whole(layout.shape)
        self._own = Link(-1, whole, 0, whole, 1)
        """A wall takes its images from the array itself."""

        @cache
        def spans(k: int, coord: int) -> list[Span]:
            found = spans_of(layout.axes[k], coord, options.width[k], options.periodic[k], options.wall[k])
            return cut_by_seams(found, k, options.seams)

        self._spans = spans

    def readers(self, rank: int) -> list[int]:
        """All other ranks that read from `rank`, and a few that do not."""
        links = self._own, *self._options.seams
        return sorted({reader for link in links for reader in self._readers_by(link, rank)} - {rank})

    def entries(self, reader: int) -> Iterator[Move | Fill]:
        """What fills the shadows of `reader`. A move's peer is its supplier."""
        coords, sides = self._layout.grid.coords_of(reader), self._options.boundary_sides
        if coords is None:
            return
        spans = [self._spans(k, axis.coord(coords)) for k, axis in enumerate(self._layout.axes)]
        extents = self._layout.padded_shape(coords)
        for box in product(*spans):
            ends = [(k, span.side) for k, span in enumerate(box) if span.side is not None]
            is_selected = not self._options.orthogonal or sum(span.is_shadow for span in box) == 1
            if is_selected and not sides.isdisjoint(ends):
                yield from self._filling(reader, box, ends, extents)

    def _filling(
        self, reader: int, box: Sequence[Span], ends: list[tuple[int, int]], extents: Sequence[int]
    ) -> Iterator[Move | Fill]:
        options, claims = self._options, frozenset.intersection(*(span.links for span in box))
        link = options.seams[min(claims)] if claims else self._own
        walls = {k: (2 * k + side, options.wall[k][side]) for k, side in ends if k != link.axis}
        if len(claims) > 1 or any(wall is None for _, wall in walls.values()):
            return
        constant = None
        recipes = [_Recipe(options.negative_zero, 1, -1, [_STILL] * len(box))] if link.sign < 0 else []
        for k, (operand, wall) in walls.items():
            if isinstance(wall, Constant):
                constant, recipes = operand, []
            elif isinstance(wall, Mirror):
                # A later wall mirrors this one's ghosts, and so its profile too.
                cells = [
                    _STILL if j == k else _held(span, extents[j]) if j > k and j in walls else span.position
                    for j, span in enumerate(box)
                ]
                distance = abs(box[k].globally.start - box[k].image.start)
                recipes.append(_Recipe(operand, *((2, -1) if wall.is_dirichlet else (distance, 1)), cells))
        if constant is None:
            yield from self._moves(reader, box, link, recipes)
        else:
            target, terms = self._written(box, [_whole(span.length) for span in box], recipes, self._order)
            yield Fill(target, constant, terms)

    def _moves(self, reader: int, box: Sequence[Span], link: Link, recipes: list[_Recipe]) -> Iterator[Move]:
        slot = self._slot + link.source_slot
        source, near = self._layouts[slot], replica_for(self._layouts[slot].grid, reader)
        # Only an array's own nodes know its memory order.
        order = self._order if self._layout.grid.covers(source.grid) else "C"
        pairs = [pair for pair in pair_axes(link.target, link.source) if pair[1] is not None]
        lines = [_source_line(box, link, ours, theirs) for ours, theirs in pairs]
        pieces = [
            _by_owner(source.axes[theirs or 0], line, 1 if ours is None else box[ours].length)
            for (ours, theirs), line in zip(pairs, lines, strict=True)
        ]
        for chosen in product(*pieces):
            nests, parts, origin = [_whole(span.length) for span in box], [0] * source.ndim, [0] * source.ndim
            steps = [[Loop(0, 0, span.length)] for span in box]
            for (ours, theirs), line, (part, nest) in zip(pairs, lines, chosen, strict=True):
                parts[theirs := theirs or 0] = part
                origin[theirs], loops = walk(source.axes[theirs], theirs, line.at, nest)
                if ours is not None:
                    nests[ours], steps[ours] = nest, loops
            read = Section(slot, tuple(origin), _ordered(steps, order))
            yield Move(source.rank_at(parts, near), read, *self._written(box, nests, recipes, order))

    def _written(
        self, box: Sequence[Span], nests: Sequence[Nest], recipes: list[_Recipe], order: str
    ) -> tuple[Section, tuple[Term, ...]]:
        def section(lines: Sequence[Line]) -> Section:
            pairs = list(enumerate(zip(lines, nests, strict=True)))
            steps = [[Loop(k, line.step * gap, n) for gap, n in nest.loops] for k, (line, nest) in pairs]
            origin = tuple(line.at(nest.first) for _, (line, nest) in pairs)
            return Section(self._slot, origin, _ordered(steps, order))

        terms = tuple(Term(*recipe[:3], section(recipe.cells)) for recipe in recipes)
        return section([span.position for span in box]), terms

    def _readers_by(self, link: Link, rank: int) -> list[int]:
        target, source, options = self._layout, self._layouts[self._slot + link.source_slot], self._options
        coords = source.grid.coords_of(rank)
        if coords is None or 0 in link.target.shape:
            return []
        choices: list[Sequence[int]] = [
            [coords[k]] if target.grid == source.grid and k in source.replicated else range(extent)
            for k, extent in enumerate(target.grid.shape)
        ]
        for ours, theirs in pair_axes(link.target, link.source):
            numbers = [0]  # of the first and last cells along the seam that this rank has
            if theirs is not None:
                axis, indices = source.axes[theirs], link.source.indices[theirs]
                runs = owned_runs(axis, axis.coord(coords), indices)
                numbers = [indices.index(run[end]) for run in runs for end in (0, -1)]
            if not numbers:
                return []
            if ours is not None and (grid_axis := (axis := target.axes[ours]).grid_axis) is not None:
                ends = [min(max(link.target.indices[ours][k], 0), axis.size - 1) for k in numbers]
                given = range(min(ends), max(ends) + 1)
                choices[grid_axis] = sorted(nearby(axis, given, options.width[ours], options.periodic[ours]))
        return [target.grid.rank_at(each) for each in product(*choices)]


def _whole(length: int) -> Nest:
    return Nest(0, ((1, length),))


def _held(span: Span, extent: int) -> Line:
    """Where its images lie. A profile that varies along an axis on which they are not held is refused."""
    line = span.mirrored()
    return line if all(0 <= line.at(k) < extent for k in (0, span.length - 1)) else _STILL


def _source_line(box: Sequence[Span], link: Link, ours: int | None, theirs: int | None) -> Line:
    """The global indices along the source's axis `theirs`, for the span along the target's axis `ours`."""
    given = link.source.indices[theirs or 0]
    if ours is None:
        return Line(given.start, 0)
    line, taken = box[ours].along(link, ours), link.target.indices[ours]
    return Line(given[taken.index(line.start)], line.step // taken.step * given.step * (box[ours].length > 1))


def _by_owner(axis: Axis, line: Line, length: int) -> list[tuple[int, Nest]]:
    if not line.step:
        return [(axis.owner(line.start), _whole(length))]
    indices = range(line.start, line.at(length), line.step)
    return [
        (part, nest)
        for part in axis.owners(indices)
        for nest in intersect([comb_of(axis, indices, range(part, part + 1))], length)
    ]


def _ordered(steps: list[list[Loop]], order: str) -> tuple[Loop, ...]:
    return tuple(loop for loops in steps[:: -1 if order == "F" else 1] for loop in loops)

"""Cuts what a node holds along one axis into spans, within which every cell is filled in the same way."""

from collections.abc import Iterator, Sequence
from math import gcd
from typing import NamedTuple

from .axis import Axis
from .folding import folded, nearby, window_of
from .halo_options import Beyond, Link, Mirror
from .layout import Width
from .progressions import clip


class Line(NamedTuple):
    """The numbers `start + step * k`."""

    start: int
    step: int

    def at(self, k: int) -> int:
        return self.start + self.step * k

    def picked(self, picks: range) -> "Line":
        return Line(self.at(picks.start), self.step * picks.step if len(picks) > 1 else 0)


class Span(NamedTuple):
    """Cell k of `length` lies at the padded index `position.at(k)`, and has the global one `globally.at(k)`.

    That may be beyond an end. `image` is what it comes to inside the array, by a wrap or a mirror.
    """

    length: int
    position: Line
    globally: Line
    image: Line
    is_shadow: bool = False
    side: int | None = None
    """Of the end that it lies beyond, unless that wraps."""
    links: frozenset[int] = frozenset()
    """The numbers of the seams that have it along this axis."""

    def picked(self, picks: range) -> "Span":
        position, globally, image = (line.picked(picks) for line in self[1:4])
        return self._replace(length=len(picks), position=position, globally=globally, image=image)

    def mirrored(self) -> Line:
        """The padded indices of its `image`, which may lie outside the padded array."""
        return Line(self.image.start + self.position.start - self.globally.start, self.image.step)

    def along(self, link: Link, axis: int) -> Line:
        """The indices by which a seam knows it."""
        return self.globally if axis == link.axis else self.image


def spans_of(axis: Axis, coord: int, width: Width, wraps: bool, walls: tuple[Beyond, Beyond]) -> list[Span]:
    parts = range(axis.parts) if width == "full" else [coord]
    spans = [span._replace(is_shadow=part != coord) for part in parts for span in _owned(axis, part)]
    window, shift = window_of(axis, coord, width)
    if not window:
        return spans
    block, modes = axis.block(coord), ("wrap", "wrap") if wraps else (_mode(walls[0]), _mode(walls[1]))
    for layers in range(window.start, block.start), range(block.stop, window.stop):
        for run, source, step in folded(layers, modes, axis):
            side = None if wraps or 0 <= run.start < axis.size else int(run.start > 0)
            lines = Line(run.start + shift, 1), Line(run.start, 1), Line(source, step)
            span, wall = Span(len(run), *lines, True, side), None if side is None else walls[side]
            if isinstance(wall, Mirror) and not wall.is_dirichlet:  # each layer has its own factor
                spans += [span.picked(range(k, k + 1)) for k in range(span.length)]
            else:
                spans.append(span)
    return spans


def cut_by_seams(spans: list[Span], axis: int, links: Sequence[Link]) -> list[Span]:
    for number, link in enumerate(links):
        whole, spans = spans, []
        for span in whole:
            inside = meeting(span.along(link, axis), span.length, link.target.indices[axis])
            spans += [span.picked(picks) for picks in _others(inside, span.length) if picks]
            spans += [span.picked(inside)._replace(links=span.links | {number})] if inside else []
    return spans


def meeting(line: Line, length: int, wanted: range) -> range:
    """The k below `length` for which `line.at(k)` is `wanted`."""
    if not line.step or not wanted:
        return range(length if line.start in wanted else 0)
    low, high = sorted((wanted[0], wanted[-1]))
    within = clip(range(length), line.start - low, line.step, high + 1 - low)
    stride = abs(wanted.step) // gcd(wanted.step, line.step)
    return next((range(k, within.stop, stride) for k in within[:stride] if line.at(k) in wanted), range(0))


def mirrors_what_it_lacks(axis: Axis, width: Width, walls: tuple[Beyond, Beyond]) -> bool:
    """Whether some node's ghosts mirror cells outside its padded array, as with a lopsided shadow."""
    if axis.full or width[0] == width[1]:
        return False
    ends = nearby(axis, range(0), width, False) | nearby(axis, range(axis.size, axis.size), width, False)
    return any(
        not 0 <= span.mirrored().at(k) < axis.extent(coord)
        for coord in ends
        for span in spans_of(axis, coord, width, False, walls)
        for k in (0, span.length - 1)
        if span.side is not None and isinstance(walls[span.side], str | Mirror)
    )


def _mode(wall: Beyond) -> str:
    """Beyond a wall with no image, the nearest cell tells which seam a corner belongs to."""
    if isinstance(wall, Mirror):
        return "reflect" if wall.on_point else "symmetric"
    return wall if isinstance(wall, str) else "edge"


def _owned(axis: Axis, coord: int) -> Iterator[Span]:
    """Cyclic runs are taken one by one or across, whichever gives fewer."""
    for start, length, repeats, period, position, stride in axis.runs(coord):
        for k in range(min(length, repeats)):
            if repeats <= length:
                place, index = Line(position + k * stride, 1), Line(start + k * period, 1)
            else:
                place, index = Line(position + k, stride), Line(start + k, period)
            yield Span(max(length, repeats), place, index, index)


def _others(picks: range, length: int) -> list[range]:
    if not picks:
        return [range(length)]
    between = [range(picks.start + k, picks[-1], picks.step) for k in range(1, picks.step)]
    return [range(picks.start), *between, range(picks[-1] + 1, length)]

"""Which terms of arithmetic progressions fall into given blocks, as a few nested runs.

Term k of a progression is owned when (k, the number of its block) is a lattice point in a strip.
Such points lie on few parallel lines, and the pattern repeats, so nothing here visits a term.
"""

from collections.abc import Callable, Iterator, Sequence
from math import gcd, lcm
from typing import NamedTuple

# Lines that skip terms read memory with a stride, so they must be this many times fewer to be chosen.
_STRIDE_PENALTY = 8


class Comb(NamedTuple):
    """The positions k with 0 <= (start + step * k) % period < width. Period 0 does not wrap."""

    start: int
    step: int
    width: int
    period: int = 0

    def phase(self, position: int) -> int:
        return (self.start + self.step * position) % self.period

    def drift(self, stride: int) -> int:
        """The shortest way that the phase moves over `stride` positions."""
        half = self.period // 2
        return (self.step * stride + half) % self.period - half


class Nest(NamedTuple):
    """The positions that nested (stride, count) loops, slowest first, reach from `first`.

    Each loop also has a constant step in the local storage of every comb that the nest came from.
    """

    first: int
    loops: tuple[tuple[int, int], ...]

    def runs(self) -> Iterator[range]:
        """The positions as the fewest ranges: those along the longest loop."""
        *others, (stride, count) = sorted(self.loops, key=lambda loop: loop[1])
        firsts = [self.first]
        for step, times in others:
            firsts = [first + step * k for first in firsts for k in range(times)]
        return (range(first, first + stride * count, stride) for first in firsts)


def intersect(combs: Sequence[Comb], length: int) -> Iterator[Nest]:
    """Disjoint, non-empty nests that hold the positions below `length` that are in every comb."""
    positions = range(length)
    for comb in combs:
        if comb.width <= 0:
            positions = range(0)
        elif not comb.period:
            positions = clip(positions, comb.start + comb.step * positions.start, comb.step, comb.width)
    return _fold([comb for comb in combs if 0 < comb.width < comb.period], positions)


def find_parts(parts: range, touches: Callable[[range], bool]) -> Iterator[int]:
    """The parts, in order, that `touches` is true of. It must tell for a stretch whether it is for any."""
    if not touches(parts):
        return
    if len(parts) == 1:
        yield parts[0]
    else:
        yield from find_parts(parts[: len(parts) // 2], touches)
        yield from find_parts(parts[len(parts) // 2 :], touches)


def clip(terms: range, start: int, step: int, width: int) -> range:
    """The terms whose number j has 0 <= start + step * j < width."""
    if step == 0:
        return terms if 0 <= start < width else terms[:0]
    if step < 0:
        start, step = width - 1 - start, -step
    return terms[max(0, -(start // step)) : max(0, -((start - width) // step))]


def _fold(combs: Sequence[Comb], positions: range) -> Iterator[Nest]:
    """Solve one common period of the combs and repeat it."""
    if not positions:
        return
    moving = [comb for comb in combs if comb.drift(positions.step)]
    if any(comb.phase(positions.start) >= comb.width for comb in combs if comb not in moving):
        return
    if not moving:
        yield Nest(positions.start, ((positions.step, len(positions)),))
        return
    repeat = lcm(*(comb.period // gcd(comb.period, comb.step * positions.step) for comb in moving))
    # Cutting inside a block would split that block in every period.
    coarsest = min(moving, key=lambda comb: abs(comb.drift(positions.step)) / comb.period)
    head, tail = _cut_block(coarsest, positions), _cut_block(coarsest, positions[::-1])
    body = positions[head : max(0, len(positions) - tail)]
    times, rest = divmod(len(body), repeat)
    if times < 2:
        yield from _walk(moving, positions)
        return
    yield from _walk(moving, positions[:head])
    for part, count in ((body[:rest], times + 1), (body[rest:repeat], times)):
        for nest in _walk(moving, part):
            yield Nest(nest.first, ((repeat * positions.step, count), *nest.loops))
    yield from _walk(moving, positions[len(positions) - tail :])


def _cut_block(comb: Comb, positions: range) -> int:
    """How many leading positions continue a block that began before them."""
    phase, drift = comb.phase(positions.start), comb.drift(positions.step)
    if phase < comb.width and 0 <= phase - drift < comb.width:
        return len(clip(positions, phase, drift, comb.width))
    return 0


def _walk(combs: Sequence[Comb], positions: range) -> Iterator[Nest]:
    """Follow the comb that has the fewest lines here, and solve the others along each line."""
    if not positions:
        return
    families = [_best_lines(comb, positions) for comb in combs]
    chosen = min(range(len(combs)), key=lambda number: families[number].cost)
    others = [*combs[:chosen], *combs[chosen + 1 :]]
    for line in families[chosen].through(positions):
        yield from _fold(others, line)


class _Lines(NamedTuple):
    """Parallel lines through a comb's points. Along each, every `skip` terms move the phase by `drift`.

    Term j with phase x lies on line number (skip * (x - start) - drift * j) / period.
    """

    comb: Comb
    skip: int
    drift: int
    numbers: range

    @property
    def cost(self) -> int:
        return len(self.numbers) * (1 if self.skip == 1 else min(self.comb.width, _STRIDE_PENALTY))

    def through(self, positions: range) -> Iterator[range]:
        start, step, width, period = self.comb
        inverse = pow((step * self.skip - self.drift) // period, -1, self.skip)
        for number in self.numbers:
            first = number * inverse % self.skip
            phase = start + (period * number + self.drift * first) // self.skip
            yield clip(positions[first :: self.skip], phase, self.drift, width)


def _best_lines(comb: Comb, positions: range) -> _Lines:
    """The cheapest direction is a convergent of step / period, which Euclid's algorithm lists."""
    period = comb.period
    comb = Comb(comb.phase(positions.start), comb.step * positions.step % period, comb.width, period)
    families = []
    last_skip, last_drift, skip, drift = 0, -period, 1, comb.step
    while True:
        sweep = -drift * (len(positions) - 1)
        low = min(0, sweep) - skip * comb.start
        high = max(0, sweep) + skip * (comb.width - 1 - comb.start)
        families.append(_Lines(comb, skip, drift, range(-(-low // period), high // period + 1)))
        if drift == 0:
            return min(families, key=lambda family: family.cost)
        times = abs(last_drift) // abs(drift)
        last_skip, last_drift, skip, drift = skip, drift, last_skip + times * skip, last_drift + times * drift

"""Turns moves between sections into boxes of addresses, in the form that the GPU kernel walks."""

from collections.abc import Iterator, Sequence
from math import gcd, prod
from typing import Any, NamedTuple, cast

import numpy as np
from numpy.typing import NDArray

from ..geometry.cells import Cells
from ..geometry.plan import Section
from ..geometry.row_lists import RowList
from .devices import address_of, may_share_memory

Arrays = Sequence[NDArray[Any]]

COPY, ADD_INTEGERS, ADD_FLOATS = range(3)
WIDEST_COPY = 16


class Stride(NamedTuple):
    length: int
    to: int
    source: int


class DeviceBox(NamedTuple):
    to: int
    source: int
    operation: int
    cell_bytes: int
    spread: list[Stride]
    """Each target stride exceeds the reach of those after it, so an address tells the counters."""
    repeat: list[Stride]
    """Loops that stay on one target cell."""
    target: Cells
    weights: tuple[int, int] = (1, 1)
    """As in a `Step`."""
    listed: RowList | None = None
    """If it has one, the box is done once for each row, `along` strides apart."""
    along: Stride = Stride(1, 0, 0)

    @property
    def cells(self) -> int:
        return prod(loop.length for loop in self.spread)


def boxes_of(target: Cells, source: Cells, arrays: Arrays, add: bool) -> Iterator[DeviceBox]:
    """Boxes that together make the move. None has a target cell twice, but for its `repeat`."""
    dtype = target.dtype
    to, start = (address_of(arrays[end.slot]) + end.offset for end in (target, source))
    operation, part = _addition(target, to) if add else (COPY, WIDEST_COPY)
    spread: list[Stride] = []
    repeat: list[Stride] = []
    given, listed = (
        list(map(Stride, target.shape, target.strides, source.strides)),
        target.listed or source.listed,
    )
    along = given.pop(0) if listed else Stride(1, 0, 0)
    for loop in given:
        if loop.length == 1:
            continue
        if loop.to < 0:
            to, start = to + loop.to * (loop.length - 1), start + loop.source * (loop.length - 1)
            loop = Stride(loop.length, -loop.to, -loop.source)
        (spread if loop.to else repeat).append(loop)
    spread.sort(key=lambda loop: -loop.to)
    for first, origin, loops in _nested(to, start, spread, dtype.itemsize):
        *outer, run = _merged([*loops, Stride(dtype.itemsize, 1, 1)])
        strides = [stride for loop in (*outer, along) for stride in loop[1:]]
        unit = part if add else gcd(part, run.length, first, origin, *strides)
        inner = [Stride(run.length // unit, unit, unit)] * (run.length > unit)
        yield DeviceBox(first, origin, operation, unit, outer + inner, repeat, target, (1, 1), listed, along)


def _addition(target: Cells, address: int) -> tuple[int, int]:
    """The operation, and the bytes that it takes at a time."""
    dtype = target.dtype
    part = dtype.itemsize // 2 if dtype.kind == "c" else dtype.itemsize
    if dtype.kind not in "iufc" or not dtype.isnative or part > 8:
        raise TypeError(f"a GPU cannot add cells of dtype={dtype}; use an integer, float or complex type")
    if gcd(part, address, *target.strides) != part:
        raise ValueError(f"a GPU cannot add to misaligned cells of dtype={dtype}; pass a copy of the array")
    return ADD_INTEGERS if dtype.kind in "iu" else ADD_FLOATS, part


def _nested(
    to: int, source: int, loops: list[Stride], itemsize: int
) -> Iterator[tuple[int, int, list[Stride]]]:
    """Unrolls short loops until each that is left steps over all of those inside it."""
    reach = itemsize
    for k in reversed(range(len(loops))):
        if loops[k].to < reach:
            place = min(range(k, len(loops)), key=lambda inner: loops[inner].length)
            short, rest = loops[place], loops[:place] + loops[place + 1 :]
            for turn in range(short.length):
                yield from _nested(to + turn * short.to, source + turn * short.source, rest, itemsize)
            return
        reach += loops[k].to * (loops[k].length - 1)
    yield to, source, loops


def _merged(loops: list[Stride]) -> list[Stride]:
    merged: list[Stride] = []
    for loop in reversed(loops):
        if merged and loop[1:] == (merged[0].to * merged[0].length, merged[0].source * merged[0].length):
            merged[0] = merged[0]._replace(length=merged[0].length * loop.length)
        else:
            merged.insert(0, loop)
    return merged


def rivals_of(boxes: Sequence[DeviceBox], arrays: Arrays) -> list[list[int]]:
    """For each box, the others that may have one of its target cells. Each costs its threads a test."""
    by_array: dict[int, list[int]] = {}
    for number, box in enumerate(boxes):
        by_array.setdefault(box.target.slot, []).append(number)
    rivals: list[list[int]] = [[] for _ in boxes]
    for slot, numbers in by_array.items():
        aliases = [
            number
            for other, others in by_array.items()
            if other != slot and may_share_memory(arrays[slot], arrays[other])
            for number in others
        ]
        low, high, step = np.array([_lattice(boxes[number].target) for number in numbers]).swapaxes(0, 1)
        for k, number in enumerate(numbers):
            in_step = (low - low[k]) % np.gcd(step, step[k]).clip(1) == 0
            meets = ((low <= high[k]) & (high >= low[k]) & in_step).all(axis=1)
            rivals[number] = sorted(
                {*(numbers[other] for other in np.flatnonzero(meets)), *aliases} - {number}
            )
    return rivals


def _lattice(cells: Cells) -> list[list[int]]:
    """Along each axis: the lowest index, the highest, and a step that divides all distances."""
    _, origin, loops, _ = cast(Section, cells.section)
    low, high, steps = list(origin), list(origin), [0] * len(origin)
    for axis, step, length in loops:
        if reach := step * (length - 1):
            (low if reach < 0 else high)[axis] += reach
            steps[axis] = gcd(steps[axis], step)
    return [low, high, steps]

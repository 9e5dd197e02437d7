"""Where a section lies in another rank's memory, in the plainest form that MPI can be told."""

from collections.abc import Iterator
from contextlib import contextmanager
from math import prod
from typing import Any, NamedTuple

import numpy as np
from mpi4py import MPI
from numpy.typing import NDArray

from ..geometry.cells import Cells
from ..geometry.plan import Section
from .counts import MOST_PER_CALL

Loops = list[tuple[int, int]]
"""(length, stride in bytes), slowest first."""


class Place(NamedTuple):
    """An array in its window: the offset of its first cell, and what `Cells.of` asks of an array."""

    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: np.dtype[Any]


class Footprint:
    """The cells of a section, each once and by rising address, with a buffer that holds them in that order.

    `cells` is a view of the buffer that broadcasts to the section's shape.
    """

    def __init__(self, place: Place, section: Section) -> None:
        _, dtype, offset, shape, strides, _ = Cells.of(section, place)
        loops = [(length if stride else 1, stride) for length, stride in zip(shape, strides, strict=True)]
        self.offset = place.offset + offset + sum(min(0, (length - 1) * stride) for length, stride in loops)
        order = sorted(range(len(loops)), key=lambda k: -abs(strides[k]))
        self._buffer = np.empty([loops[k][0] for k in order], dtype)
        turned: Any = (*(slice(None, None, -1 if stride < 0 else 1) for stride in strides), ...)
        self.cells: NDArray[Any] = self._buffer.transpose(np.argsort(order))[turned]
        self._loops = [(loops[k][0], abs(strides[k])) for k in order if loops[k][0] > 1]
        run = dtype.itemsize
        while self._loops and self._loops[-1][1] == run:
            run *= self._loops.pop()[0]
        self._loops.append((run, 1))

    def pieces(self) -> Iterator[tuple[NDArray[np.uint8], tuple[int, int, MPI.Datatype]]]:
        """The origin and target arguments of each MPI call. A target lasts until the next is asked for."""
        raw, done = self._buffer.reshape(-1).view(np.uint8), 0
        for offset, loops in _cut(self.offset, self._loops):
            nbytes = prod(length for length, _ in loops)
            with _described(loops) as (count, datatype):
                yield raw[done : done + nbytes], (offset, count, datatype)
            done += nbytes


def _cut(offset: int, loops: Loops) -> Iterator[tuple[int, Loops]]:
    (length, stride), *inner = loops
    each = prod(length for length, _ in inner)
    most = MOST_PER_CALL // each
    for start in range(0, length, most or 1):
        if most:
            yield offset + start * stride, [(min(most, length - start), stride), *inner]
        else:
            yield from _cut(offset + start * stride, inner)


@contextmanager
def _described(loops: Loops) -> Iterator[tuple[int, MPI.Datatype]]:
    *outer, (run, _) = loops
    if not outer:
        yield run, MPI.BYTE
        return
    datatype = MPI.BYTE.Create_contiguous(run)
    for length, stride in reversed(outer):
        inner, datatype = datatype, datatype.Create_hvector(length, 1, stride)
        inner.Free()
    try:
        yield 1, datatype.Commit()
    finally:
        datatype.Free()

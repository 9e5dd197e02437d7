"""MPI datatypes that describe a message where it lies, so that MPI moves it without our packing."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import pairwise
from typing import Any

from mpi4py import MPI
from numpy.typing import NDArray

from ..kernels.programs import Cells

LARGEST_COUNT = 1 << 30


@contextmanager
def bytes_type(nbytes: int, gap: tuple[int, int] = (0, 0)) -> Iterator[tuple[int, MPI.Datatype]]:
    """A count and a type for `nbytes` bytes, also where counts stop at 2**31. `gap` is (after, length)."""
    gap_after, gap_length = gap
    if nbytes <= LARGEST_COUNT and not gap_length:
        yield nbytes, MPI.BYTE
        return
    starts = sorted({*range(0, nbytes, LARGEST_COUNT), gap_after})
    lengths = [stop - start for start, stop in pairwise([*starts, nbytes])]
    places = [start + gap_length * (start >= gap_after) for start in starts]
    datatype = MPI.BYTE.Create_hindexed(lengths, places).Commit()
    try:
        yield 1, datatype
    finally:
        datatype.Free()


def byte_loops(cells: Cells) -> tuple[int, int, list[tuple[int, int]]]:
    """The first cell's address, the bytes in a run, and (length, stride) of each loop around the runs."""
    loops = [loop for loop in zip(cells.section.shape, cells.strides, strict=True) if loop[0] > 1]
    run = cells.array.itemsize
    while loops and loops[-1][1] == run:
        run *= loops.pop()[0]
    return cells.address, run, loops


def cells_type(pieces: Sequence[Cells], trailer: NDArray[Any]) -> MPI.Datatype:
    """The bytes of `pieces`, then of `trailer`, by their absolute addresses."""
    addresses, types = [], []
    for cells in pieces:
        address, run, loops = byte_loops(cells)
        datatype = MPI.BYTE.Create_contiguous(run)
        for length, stride in reversed(loops):
            inner, datatype = datatype, datatype.Create_hvector(length, 1, stride)
            inner.Free()
        addresses.append(address)
        types.append(datatype)
    lengths = [1] * len(types) + [trailer.nbytes]
    whole = MPI.Datatype.Create_struct(
        lengths, [*addresses, trailer.ctypes.data], [*types, MPI.BYTE]
    ).Commit()
    for datatype in types:
        datatype.Free()
    return whole

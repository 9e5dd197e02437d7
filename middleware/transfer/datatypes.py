"""MPI datatypes that describe a message where it lies, so that MPI moves it without our packing."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import pairwise
from typing import Any

from mpi4py import MPI
from numpy.typing import NDArray

from ..binding.programs import Cells
from ..context.broadcast import MOST_PER_CALL
from ..context.strided import Strided


@contextmanager
def bytes_type(nbytes: int, gap: tuple[int, int] = (0, 0)) -> Iterator[tuple[int, MPI.Datatype]]:
    """A count and a type for `nbytes` bytes, also where counts stop at 2**31. `gap` is (after, length)."""
    gap_after, gap_length = gap
    if nbytes <= MOST_PER_CALL and not gap_length:
        yield nbytes, MPI.BYTE
        return
    starts = sorted({*range(0, nbytes, MOST_PER_CALL), gap_after})
    lengths = [stop - start for start, stop in pairwise([*starts, nbytes])]
    places = [start + gap_length * (start >= gap_after) for start in starts]
    datatype = MPI.BYTE.Create_hindexed(lengths, places).Commit()
    try:
        yield 1, datatype
    finally:
        datatype.Free()


def bytes_of(cells: Cells) -> Strided:
    return Strided.of_cells(list(zip(cells.section.shape, cells.strides, strict=True)), cells.array.itemsize)


def cells_type(pieces: Sequence[Cells], trailer: NDArray[Any]) -> MPI.Datatype:
    """The bytes of `pieces`, then of `trailer`, by their absolute addresses."""
    addresses = [cells.array.ctypes.data + cells.offset for cells in pieces]
    types = [bytes_of(cells).datatype() for cells in pieces]
    lengths = [1] * len(types) + [trailer.nbytes]
    whole = MPI.Datatype.Create_struct(
        lengths, [*addresses, trailer.ctypes.data], [*types, MPI.BYTE]
    ).Commit()
    for datatype in types:
        datatype.Free()
    return whole

"""Data of any size in MPI calls, also where counts stop at 2**31."""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import pairwise
from typing import Any

from mpi4py import MPI
from numpy.typing import NDArray

MOST_PER_CALL = 1 << 30


def in_parts(flat: NDArray[Any]) -> list[NDArray[Any]]:
    """Views that each fit in one MPI call."""
    most = max(1, MOST_PER_CALL // flat.itemsize)
    return [flat[start : start + most] for start in range(0, flat.size, most)]


@contextmanager
def bytes_type(nbytes: int, gap: tuple[int, int] = (0, 0)) -> Iterator[tuple[int, MPI.Datatype]]:
    """A count and a type for `nbytes` bytes. `gap` is (after, length)."""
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

"""Runs of bytes under nested loops, and the MPI datatypes that describe them."""

from typing import NamedTuple

from mpi4py import MPI

Loops = list[tuple[int, int]]


class Strided(NamedTuple):
    """`run` bytes in a row at each turn of `loops`, which are (length, stride in bytes), slowest first."""

    loops: Loops
    run: int

    @classmethod
    def of_cells(cls, loops: Loops, itemsize: int) -> "Strided":
        """The cells that `loops` reach, in the longest runs."""
        outer, run = [loop for loop in loops if loop[0] > 1], itemsize
        while outer and outer[-1][1] == run:
            run *= outer.pop()[0]
        return cls(outer, run)

    def datatype(self) -> MPI.Datatype:
        """Not committed, and the caller's to free."""
        datatype = MPI.BYTE.Create_contiguous(self.run)
        for length, stride in reversed(self.loops):
            inner, datatype = datatype, datatype.Create_hvector(length, 1, stride)
            inner.Free()
        return datatype

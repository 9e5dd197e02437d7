"""Buffers for nonblocking collectives whose sizes the ranks have not compared yet.

Given too long a message, Open MPI writes past a contiguous buffer, its own scratch space included. So there a
buffer is a row of blocks, each described with its halves swapped: the cells lie as usual, but MPI must go by
the datatype. MPI's own operators take no such type, so one of ours hands the cells on to them.
"""

import ctypes
from collections.abc import Iterable
from functools import cache
from typing import Any

import numpy as np
from mpi4py import MPI
from numpy.typing import NDArray

from ..binding import _core
from .vendor import IS_OPEN_MPI, address_of_function

SMALL_BLOCK, LARGE_BLOCK = 512, 1 << 14  # in bytes

_types: dict[str, MPI.Datatype] = {}


class Guarded:
    """What to give MPI for the flat `parts` of an array and an `op`: a buffer for each of a few calls."""

    def __init__(self, parts: Iterable[NDArray[Any]], op: MPI.Op = MPI.NO_OP) -> None:
        self.buffers: list[Any] = []
        self.op = _operator() if IS_OPEN_MPI else op
        self._tails: list[tuple[NDArray[Any], NDArray[Any]]] = []
        for cells in parts:
            if not IS_OPEN_MPI:
                self.buffers.append(cells)
                continue
            whole = cells.nbytes // LARGE_BLOCK * LARGE_BLOCK // cells.itemsize
            body, tail = cells[:whole], cells[whole:]
            self._tails.append((tail, padded := _padded(tail)))
            pieces = (body, LARGE_BLOCK), (padded, SMALL_BLOCK)
            self.buffers += [(each, _block(size, cells.dtype, op)) for each, size in pieces if each.size]

    def write_back(self) -> None:
        """After the calls: the last cells travel in a copy that fills whole blocks."""
        for tail, padded in self._tails:
            tail[:] = padded[: tail.size]


def guarded_gather(mine: NDArray[np.uint8], ranks: int) -> tuple[NDArray[np.uint8], tuple[Any, Any]]:
    """Rows that begin with each rank's bytes, and the two buffers of the `Iallgather` that fills them."""
    datatype = _block(SMALL_BLOCK, mine.dtype, MPI.NO_OP) if IS_OPEN_MPI else MPI.BYTE
    sent = _padded(mine) if IS_OPEN_MPI else mine
    rows = np.empty((ranks, sent.size), np.uint8)
    return rows, ((sent, datatype), (rows, datatype))


def _padded(cells: NDArray[Any]) -> NDArray[Any]:
    padded = np.zeros(-(-cells.nbytes // SMALL_BLOCK) * SMALL_BLOCK, np.uint8).view(cells.dtype)
    padded[: cells.size] = cells
    return padded


def _block(nbytes: int, cell: np.dtype[Any], op: MPI.Op) -> MPI.Datatype:
    name = f"{nbytes // cell.itemsize} {MPI.Datatype.fromcode(cell.char).handle:x} {op.handle:x}"
    if name not in _types:
        datatype = MPI.BYTE.Create_indexed([nbytes // 2] * 2, [nbytes // 2, 0]).Commit()
        datatype.name = name  # for the operator
        _types[name] = datatype
    return _types[name]


@cache
def _operator() -> MPI.Op:
    """Compiled, since a Python one would need the GIL inside MPI's locks."""
    pointer, handle = ctypes.c_void_p, ctypes.c_void_p()
    create = ctypes.CFUNCTYPE(ctypes.c_int, pointer, ctypes.c_int, pointer)(
        address_of_function("MPI_Op_create")
    )
    if code := create(_core.engine.block_operator, True, ctypes.addressof(handle)):
        raise MPI.Exception(code)
    return MPI.Op.fromhandle(handle.value or 0)

"""Buffers for nonblocking collectives whose sizes the ranks have not compared yet.

Given too long a message, Open MPI writes past a contiguous buffer, its own scratch space included. So there a
buffer is a row of blocks, each described with its halves swapped: the cells lie as usual, but MPI must go by
the datatype. MPI's own operators take no such type, so one of ours hands the cells on to them.
"""

import ctypes
from functools import cache
from typing import Any

import numpy as np
from mpi4py import MPI
from numpy.typing import NDArray

from ..kernels import _core
from .vendor import IS_OPEN_MPI, address_of_function

BLOCK_BYTES = 512

_types: dict[str, MPI.Datatype] = {}


def guarded(cells: NDArray[Any], copies: bool, op: MPI.Op = MPI.NO_OP) -> tuple[NDArray[Any], Any, MPI.Op]:
    """Some flat `cells`, copied if need be or if `copies`, and what to give MPI for it and for `op`."""
    if not IS_OPEN_MPI:
        copy = cells.copy() if copies else cells
        return copy, copy, op
    blocks = np.zeros(-(-cells.nbytes // BLOCK_BYTES) * BLOCK_BYTES, np.uint8)
    copy = blocks.view(cells.dtype)[: cells.size]
    copy[:] = cells
    # The operator reads this name.
    name = f"{BLOCK_BYTES // cells.itemsize} {MPI.Datatype.fromcode(cells.dtype.char).handle:x} {op.handle:x}"
    if name not in _types:
        half = BLOCK_BYTES // 2
        _types[name] = MPI.BYTE.Create_indexed([half, half], [half, 0]).Commit()
        _types[name].name = name
    return copy, (blocks, _types[name]), _operator()


def one_for_each(buffer: Any, ranks: int) -> tuple[NDArray[np.uint8], Any]:
    """Rows that take a guarded `buffer` of bytes from each rank, and what to give MPI for them."""
    memory, *datatype = buffer if IS_OPEN_MPI else (buffer, MPI.BYTE)
    rows = np.empty((ranks, memory.size), np.uint8)
    return rows, (rows, *datatype)


@cache
def _operator() -> MPI.Op:
    """Compiled, since a Python one would need the GIL inside MPI's locks."""
    function = _core.block_operator(*map(address_of_function, ("MPI_Type_get_name", "MPI_Reduce_local")))
    pointer, handle = ctypes.c_void_p, ctypes.c_void_p()
    create = ctypes.CFUNCTYPE(ctypes.c_int, pointer, ctypes.c_int, pointer)(
        address_of_function("MPI_Op_create")
    )
    if code := create(function, True, ctypes.addressof(handle)):
        raise MPI.Exception(code)
    return MPI.Op.fromhandle(handle.value or 0)

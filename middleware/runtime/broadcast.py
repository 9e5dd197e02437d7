"""Broadcasts in our wait loop, of any size."""

import pickle
from typing import Any, NamedTuple

import numpy as np
from mpi4py import MPI
from numpy.typing import NDArray

from .waiting import wait_native

MOST_PER_CALL = 1 << 30
_LENGTH_BYTES, _FIRST_BYTES = 8, 256


def in_parts(flat: NDArray[Any]) -> list[NDArray[Any]]:
    """Views that each fit in one MPI call, also where counts stop at 2**31."""
    most = max(1, MOST_PER_CALL // flat.itemsize)
    return [flat[start : start + most] for start in range(0, flat.size, most)]


def broadcast_object(comm: MPI.Intracomm, value: object, root: int, description: str) -> Any:
    """`comm.bcast`; one message when the pickle is short. Collective over `comm`."""
    first = bytearray(_FIRST_BYTES)
    if comm.rank == root:
        value, pickled = _pickled(value)
        message = bytearray((_LENGTH_BYTES + len(pickled)).to_bytes(_LENGTH_BYTES, "little")) + pickled
        first[: len(message)] = message[:_FIRST_BYTES]
    wait_native(comm.Ibcast(first, root), description)
    if comm.rank != root:
        message = first.ljust(int.from_bytes(first[:_LENGTH_BYTES], "little"))
    for part in in_parts(np.frombuffer(message, np.uint8)[_FIRST_BYTES:]):
        wait_native(comm.Ibcast(part, root), description)
    if comm.rank != root:
        value = pickle.loads(memoryview(message)[_LENGTH_BYTES:])
    if isinstance(value, _Unpicklable):
        raise TypeError(f"the root's value cannot be pickled ({value.reason}); pass one that can")
    return value


class _Unpicklable(NamedTuple):
    reason: str


def _pickled(value: object) -> tuple[object, bytes]:
    """What is sent, and its pickle. The other ranks must hear of a failure, or they would wait for ever."""
    try:
        return value, pickle.dumps(value, pickle.HIGHEST_PROTOCOL)
    except Exception as error:
        return _pickled(_Unpicklable(f"{type(error).__name__}: {error}"))

"""Broadcasts in our wait loop, of any size."""

import pickle
from typing import Any, NamedTuple

import numpy as np
from mpi4py import MPI

from ..requests.composite import Steps
from .counts import in_parts
from .interrupts import run_step

_LENGTH_BYTES, _FIRST_BYTES = 8, 256


def broadcast_object(comm: MPI.Intracomm, value: object, root: int, description: str) -> Any:
    """`comm.bcast`, in our wait loop. Collective over `comm`."""
    steps = broadcasting(comm, pickle_of(value) if comm.rank == root else b"", root)
    return value_of(run_step(comm, description, steps, description))


def broadcasting(comm: MPI.Intracomm, pickled: bytes, root: int) -> Steps[Any]:
    """The root's bytes; one message when they are few. Collective over `comm`."""
    first = bytearray(_FIRST_BYTES)
    if comm.rank == root:
        message = bytearray((_LENGTH_BYTES + len(pickled)).to_bytes(_LENGTH_BYTES, "little")) + pickled
        first[: len(message)] = message[:_FIRST_BYTES]
    yield comm.Ibcast(first, root)
    if comm.rank != root:
        message = first.ljust(int.from_bytes(first[:_LENGTH_BYTES], "little"))
    for part in in_parts(np.frombuffer(message, np.uint8)[_FIRST_BYTES:]):
        yield comm.Ibcast(part, root)
    return memoryview(message)[_LENGTH_BYTES:]


def value_of(pickled: bytes | bytearray) -> Any:
    value = pickle.loads(pickled)
    if isinstance(value, _Unpicklable):
        raise TypeError(f"the root's value cannot be pickled ({value.reason}); pass one that can")
    return value


class _Unpicklable(NamedTuple):
    reason: str


def pickle_of(value: object) -> bytes:
    """The other ranks must hear of a failure, or they would wait for ever."""
    try:
        return pickle.dumps(value, pickle.HIGHEST_PROTOCOL)
    except Exception as error:
        return pickle_of(_Unpicklable(f"{type(error).__name__}: {error}"))

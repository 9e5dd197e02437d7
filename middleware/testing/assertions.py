"""Compares a distributed array with a serial one. Loading this starts MPI."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..arrays.array import Array
from ..arrays.memory import refuse_wrapped_gpu_memory
from ..context.agreement import agree, gather_objects
from ..gpu.devices import to_host


class Mismatch(NamedTuple):
    """A rank's first wrong cell, and how many it has."""

    cell: tuple[int, ...]
    rank: int
    values: str
    wrong_cells: int


def compare(actual: Array, expected: Any, rtol: float, atol: float) -> str | None:
    """What is wrong, if anything, in the same words on every rank. Collective over the array's nodes."""
    if not isinstance(actual, Array):
        raise TypeError(
            f"assert_array_equal: actual is of type {type(actual).__name__}; pass an mw.Array first"
        )
    if not actual.nodes.is_member:
        return None
    comm, mine, error = actual.nodes._private_comm(), None, None
    try:
        mine = _first_mismatch(actual, _whole(expected, actual.shape), rtol, atol, comm.rank)
    except (TypeError, ValueError) as caught:
        error = caught
    if not agree(comm, "assert_array_equal", {"shape": actual.shape}, error, vote=mine is not None):
        return None
    found: list[Mismatch] = list(filter(None, gather_objects(comm, mine, "assert_array_equal")))
    first = min(found)
    tolerance = f" (rtol={rtol:g}, atol={atol:g})" if rtol or atol else ""
    counts = ", ".join(f"{one.wrong_cells} on rank {one.rank}" for one in found)
    return (
        f"first wrong value at global index {first.cell}, on rank {first.rank}: {first.values}{tolerance}\n"
        f"Wrong cells: {counts}"
    )


def _whole(expected: Any, shape: tuple[int, ...]) -> NDArray[Any]:
    if expected is None:
        raise TypeError("assert_array_equal: expected is None; pass the whole array on every rank")
    refuse_wrapped_gpu_memory("assert_array_equal: expected", expected)
    whole = np.asarray(to_host(expected))
    if whole.shape not in (shape, ()):
        raise ValueError(f"assert_array_equal: expected has shape {whole.shape}; pass {shape} or a scalar")
    return np.broadcast_to(whole, shape)


def _first_mismatch(
    actual: Array, whole: NDArray[Any], rtol: float, atol: float, rank: int
) -> Mismatch | None:
    if not (rtol >= 0 and atol >= 0):
        raise ValueError(f"assert_array_equal: rtol={rtol!r}, atol={atol!r}; pass tolerances of 0 or more")
    got, wanted = actual._share.owned_on_host(), whole[actual.indices()]
    wrong = ~_same(got, wanted, rtol, atol)
    if not wrong.any():
        return None
    place = tuple(int(i) for i in np.unravel_index(wrong.argmax(), wrong.shape))
    values = f"got {got[place]!s}, expected {wanted[place]!s}"
    return Mismatch(actual.global_index(place), rank, values, int(wrong.sum()))


def _same(got: NDArray[Any], wanted: NDArray[Any], rtol: float, atol: float) -> NDArray[np.bool_]:
    if got.dtype.names and got.dtype.names == wanted.dtype.names:
        same = np.ones(got.shape, bool)
        for name in got.dtype.names:
            field = _same(got[name], wanted[name], rtol, atol)
            same &= field.all(axis=tuple(range(got.ndim, field.ndim)))
        return same
    if (rtol or atol) and got.dtype.kind in "iufc":
        return np.asarray(np.isclose(got, wanted, rtol, atol, equal_nan=True))
    return np.asarray((got == wanted) | ((got != got) & (wanted != wanted)))

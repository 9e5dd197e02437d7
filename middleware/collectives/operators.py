"""Reduction operators: how an array becomes something that every MPI reduces as NumPy would.

The libraries differ on NaNs, saturate short integers and compare unsigned ones as signed, and a user-defined
MPI operation would run Python inside MPI's locks. So an operator encodes values, and decodes the result.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from mpi4py import MPI
from numpy.typing import NDArray

from ..binding import _core
from ..binding.cell_types import OPERATOR_NUMBERS

Values = NDArray[Any]


class Encoded(NamedTuple):
    """Reduce the flat `buffer` in place with `op`; then `decode(buffer)` is the flat result."""

    buffer: Values
    op: MPI.Op
    decode: Callable[[Values], Values] = np.asarray


class Encoding(NamedTuple):
    kinds: str
    """The `dtype.kind`s that it takes."""
    encode: Callable[[Values, MPI.Op], Encoded]
    op: MPI.Op


def _widened(values: Values) -> Values:
    """The values in a row, in a native type of at least 4 bytes. If they are so already, a view."""
    dtype = values.dtype.newbyteorder("=")
    if dtype.itemsize < 4:
        dtype = np.dtype(np.float32 if dtype.kind == "f" else np.int32)
    return np.require(np.asarray(values), dtype, ["C", "A"]).reshape(-1).view(dtype)


def _arithmetic(values: Values, op: MPI.Op) -> Encoded:
    if values.dtype.kind == "b":
        return _logical(values, MPI.BOR if op == MPI.SUM else MPI.BAND)
    return Encoded(_widened(values), op)


def _extreme(values: Values, op: MPI.Op) -> Encoded:
    flat = _widened(values)
    if flat.dtype.kind == "u":
        top = flat.dtype.type(1 << (8 * flat.itemsize - 1))
        return Encoded(
            (flat ^ top).view(f"i{flat.itemsize}"), op, lambda signed: signed.view(top.dtype) ^ top
        )
    if flat.dtype.kind == "i":
        return Encoded(flat, op)
    both = np.concatenate([flat, np.isnan(flat) * np.int8(1 if op == MPI.MAX else -1)])
    return Encoded(both, op, lambda done: np.where(done[flat.size :], np.nan, done[: flat.size]))


def _bitwise(values: Values, op: MPI.Op) -> Encoded:
    return Encoded(_widened(values), op)


def _logical(values: Values, op: MPI.Op) -> Encoded:
    return Encoded(np.ravel(values != 0).view(np.uint8), op, lambda done: done != 0)


def _equivalence(values: Values, op: MPI.Op) -> Encoded:
    """A chain of `==` is true when an even number of its operands are false."""
    return Encoded(np.ravel(values == 0).view(np.uint8), op, lambda done: done == 0)


OPERATORS = {
    "sum": Encoding("biufc", _arithmetic, MPI.SUM),
    "prod": Encoding("biufc", _arithmetic, MPI.PROD),
    "max": Encoding("biuf", _extreme, MPI.MAX),
    "min": Encoding("biuf", _extreme, MPI.MIN),
    "&": Encoding("biu", _bitwise, MPI.BAND),
    "|": Encoding("biu", _bitwise, MPI.BOR),
    "^": Encoding("biu", _bitwise, MPI.BXOR),
    "and": Encoding("biufc", _logical, MPI.BAND),
    "or": Encoding("biufc", _logical, MPI.BOR),
    "eqv": Encoding("biufc", _equivalence, MPI.BXOR),
    "neqv": Encoding("biufc", _logical, MPI.BXOR),
}
LOGICAL = ("and", "or", "eqv", "neqv")
LOCATING = ("firstmax", "firstmin", "lastmax", "lastmin")

_SYNONYMS = {"+": "sum", "-": "sum", "*": "prod", "product": "prod", "&&": "and", "||": "or"}
_MPI_OPERATORS = {name: OPERATORS[name].op for name in ("sum", "prod", "max", "min", "&", "|", "^")}
_MPI_OPERATORS |= {"and": MPI.LAND, "or": MPI.LOR, "neqv": MPI.LXOR}
_MPI_NAMES = {op.handle: name for name, op in _MPI_OPERATORS.items()}
_core.engine.operators.update(
    (spelling, OPERATOR_NUMBERS[name])
    for spelling, name in [*_SYNONYMS.items(), *((id(op), name) for name, op in _MPI_OPERATORS.items())]
    if name in OPERATOR_NUMBERS
)


def operator_name(op: object) -> str:
    name = _MPI_NAMES.get(op.handle) if isinstance(op, MPI.Op) else op
    if isinstance(name, str) and (name in OPERATORS or name in LOCATING or name in _SYNONYMS):
        return _SYNONYMS.get(name, name)
    raise ValueError(f"op={op!r}: pass one of {', '.join(map(repr, [*OPERATORS, *LOCATING]))}")


def require_kind(name: str, dtype: np.dtype[Any]) -> None:
    kinds = OPERATORS[name[-3:] if name in LOCATING else name].kinds
    if dtype.kind not in kinds:
        wanted = {"biu": "integers", "biuf": "real numbers", "biufc": "numbers"}[kinds]
        raise TypeError(f"op={name!r} does not take a value of dtype {dtype}; pass {wanted} or booleans")


def winners(name: str, values: Values, locations: Values) -> NDArray[np.intp]:
    """For each column of `values`, the row with the extreme value whose location comes first, or last.

    `locations` has a last axis more, with the indices of a location. As in NumPy, a NaN beats any number.
    """
    best = values.max(axis=0) if name.endswith("max") else values.min(axis=0)
    losing = (values != best) & (values == values)
    last = name.startswith("last")
    order = np.lexsort((*np.moveaxis(locations, -1, 0)[::-1], losing ^ last), axis=0)
    chosen: NDArray[np.intp] = order[-1 if last else 0]
    return chosen

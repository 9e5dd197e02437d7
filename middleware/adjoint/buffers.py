"""Buffer specifications that name active data."""

from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import numpy as np
from mpi4py import MPI
from numpy.typing import NDArray

from ..arrays.memory import refuse_wrapped_gpu_memory
from ..geometry.arguments import integer
from .active import Active, require_differentiable

Run = tuple[int, int]
"""The flat indices at which some cells begin and end."""


def flat(array: NDArray[Any]) -> Any:
    """The cells in C order, to read and assign by slices, whatever the strides."""
    return array.reshape(-1) if array.flags.c_contiguous else array.flat


class Buffer(NamedTuple):
    """Runs of cells, numbered in C order. A passive buffer has no derivative."""

    value: NDArray[Any]
    derivative: NDArray[Any] | None
    runs: Sequence[Run]

    @property
    def counts(self) -> list[int]:
        return [end - begin for begin, end in self.runs]

    @property
    def size(self) -> int:
        return sum(self.counts)

    def read(self, array: NDArray[Any] | None) -> NDArray[Any]:
        """These cells of `array` (the value or the derivative) in one piece, which may be a view."""
        if array is None or not self.runs:
            return np.zeros(self.size, self.value.dtype)
        pieces: list[NDArray[Any]] = [flat(array)[begin:end] for begin, end in self.runs]
        return pieces[0] if len(pieces) == 1 else np.concatenate(pieces)

    def write(self, array: NDArray[Any] | None, packed: NDArray[Any], add: bool = False) -> None:
        if array is None:
            return
        cells, at = flat(array), 0
        for begin, end in self.runs:
            if add:
                cells[begin:end] += packed[at : at + end - begin]
            else:
                cells[begin:end] = packed[at : at + end - begin]
            at += end - begin

    def take_derivative(self) -> NDArray[Any]:
        """A copy of the derivative, which becomes zero."""
        taken = self.read(self.derivative).copy()
        if self.derivative is not None:
            for begin, end in self.runs:
                flat(self.derivative)[begin:end] = 0
        return taken

    def part(self, begin: int, end: int) -> "Buffer":
        """Some cells of a single run."""
        first = self.runs[0][0]
        return self._replace(runs=((first + begin, first + end),))

    def piece(self, k: int) -> "Buffer":
        return self._replace(runs=(self.runs[k],))

    def nothing(self) -> "Buffer":
        return self._replace(runs=())


def active_in(spec: Any) -> Active | None:
    data = spec[0] if isinstance(spec, list | tuple) and spec else spec
    return data if isinstance(data, Active) else None


def without_derivative(spec: Any) -> Any:
    active = active_in(spec)
    return spec if active is None else active._value if spec is active else [active._value, *spec[1:]]


def parse(owner: object, name: str, spec: Any, writable: bool, blocks: int = 1) -> Buffer:
    """`x`, `[x, count]` or `[x, (count, displacement)]`, perhaps with the datatype. A count is per block."""
    value, derivative, count, displacement = _split(owner, name, spec, writable, vector=False)
    first = integer(f"{name}: displacement", displacement or 0, 0)
    if count is None:
        count, rest = divmod(max(value.size - first, 0), blocks)
        if rest:
            raise ValueError(f"{name}: its {value.size - first} cells do not divide by {blocks}; resize it")
    count = integer(f"{name}: count", count, 0)
    runs = [(first + k * count, first + (k + 1) * count) for k in range(blocks)]
    return _within(name, Buffer(value, derivative, runs))


def parse_vector(owner: object, name: str, spec: Any, writable: bool, blocks: int) -> Buffer:
    """As `parse`, with a count and a displacement for each rank. Defaults are mpi4py's."""
    value, derivative, counts, displacements = _split(owner, name, spec, writable, vector=True)
    if counts is None:
        counts = [value.size // blocks + (k < value.size % blocks) for k in range(blocks)]
    counts = _per_rank(f"{name}: counts", [counts] * blocks if np.ndim(counts) == 0 else counts, blocks)
    if displacements is None:
        displacements = [0, *accumulate(counts[:-1])]
    elif np.ndim(displacements) == 0:
        displacements = [k * displacements for k in range(blocks)]
    firsts = _per_rank(f"{name}: displacements", displacements, blocks)
    runs = [(first, first + count) for first, count in zip(firsts, counts, strict=True)]
    filled = sorted(run for run in runs if run[0] < run[1])
    if writable and any(before[1] > after[0] for before, after in pairwise(filled)):
        raise ValueError(f"{name}: displacements={firsts} make its pieces overlap; move them apart")
    return _within(name, Buffer(value, derivative, runs))


def require_owner(owner: object, name: str, active: Active) -> None:
    if active._owner is not owner:
        kind = type(owner).__name__
        raise ValueError(f"{name} was made active by another Tape or Tangent; use this {kind}'s active()")


def _per_rank(name: str, entries: Any, blocks: int) -> list[int]:
    if len(entries) != blocks:
        raise ValueError(f"{name}={entries!r}: pass one for each of the {blocks} ranks")
    return [integer(name, entry, 0) for entry in entries]


def _within(name: str, cells: Buffer) -> Buffer:
    reach = max((end for begin, end in cells.runs if end > begin), default=0)
    if reach > cells.value.size:
        raise ValueError(f"{name}: its counts reach cell {reach} of {cells.value.size}; pass a larger buffer")
    return cells


def _split(owner: object, name: str, spec: Any, writable: bool, vector: bool) -> tuple[Any, Any, Any, Any]:
    data, *rest = spec if isinstance(spec, list | tuple) and spec else (spec,)
    value, derivative = data, None
    if isinstance(data, Active):
        require_owner(owner, name, data)
        value, derivative = data._value, data._derivative
    if not isinstance(value, np.ndarray):
        raise TypeError(
            f"{name} holds a {type(value).__name__}; where derivatives travel, pass a NumPy array, "
            "active or not (of an active mw.Array, its .local or .padded)"
        )
    refuse_wrapped_gpu_memory(name, value)
    require_differentiable(name, value.dtype)
    if writable and not value.flags.writeable:
        raise ValueError(f"{name} is read-only; pass a writable array")
    if rest and isinstance(rest[-1], MPI.Datatype | str):
        _require_natural(name, rest.pop(), value.dtype)
    if len(rest) == 1 and isinstance(rest[0], tuple if vector else tuple | list):
        rest = list(rest[0])
    if len(rest) > 2:
        raise ValueError(f"{name}: pass [array, counts, displacements] at most, and perhaps the datatype")
    count, displacement, *_ = *rest, None, None
    return value, derivative, count, displacement


def _require_natural(name: str, datatype: MPI.Datatype | str, dtype: np.dtype[Any]) -> None:
    named = isinstance(datatype, MPI.Datatype) and datatype and datatype.is_named
    if (datatype.typechar if isinstance(datatype, MPI.Datatype) and named else datatype) != dtype.char:
        raise TypeError(
            f"{name}: its datatype is not the plain one of {dtype}, so its cells cannot be differentiated; "
            "leave it out, and select cells with a view such as x[:, 0]"
        )

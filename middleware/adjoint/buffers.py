"""Buffer specifications that name active data."""

from array import array
from collections.abc import Sequence
from functools import cache, partial
from itertools import accumulate, pairwise
from typing import Any, NamedTuple, cast

import numpy as np
from mpi4py import MPI
from numpy.typing import NDArray

from ..arrays.memory import refuse_wrapped_gpu_memory
from ..geometry.arguments import integer
from .active import Active, memory_of, require_differentiable
from .datatypes import Offsets, Run, TypeMap, type_map


def flat(array: NDArray[Any]) -> Any:
    """The cells in C order, to read and assign by slices, whatever the strides."""
    return array.reshape(-1) if array.flags.c_contiguous else array.flat


class PairedBuffer(NamedTuple):
    """Runs of cells, numbered in C order. A passive buffer has no derivative."""

    value: NDArray[Any]
    derivative: NDArray[Any] | None
    runs: Sequence[Run]
    picks: Offsets | None = None
    """For a derived datatype the arrays are flat, and the runs are of this list of their cells."""

    @property
    def counts(self) -> list[int]:
        return [end - begin for begin, end in self.runs]

    @property
    def size(self) -> int:
        return self.runs[0][1] - self.runs[0][0] if len(self.runs) == 1 else sum(self.counts)

    @property
    def is_read_in_place(self) -> bool:
        """Whether `read` gives a view of a run of the value."""
        return self.picks is None and self.value.flags.c_contiguous

    def read(self, array: NDArray[Any] | None) -> NDArray[Any]:
        """These cells of `array` (the value or the derivative) in one piece, which may be a view."""
        if array is None or not self.runs:
            return np.zeros(self.size, self.value.dtype)
        if len(self.runs) > 1:
            return np.concatenate([flat(array)[self._key(*run)] for run in self.runs])
        cells: NDArray[Any] = flat(array)[self._key(*self.runs[0])]
        return cells

    def write(self, array: NDArray[Any] | None, packed: NDArray[Any], add: bool = False) -> None:
        if array is None or not array.size:
            return
        cells, at = flat(array), 0
        for begin, end in self.runs:
            key, values = self._key(begin, end), packed[at : at + end - begin]
            if not add:
                cells[key] = values
            elif self.picks is None:
                cells[key] += values
            else:  # a send may take a cell more than once
                np.add.at(cells, key, values)
            at += end - begin

    def take_derivative(self) -> NDArray[Any]:
        """A copy of the derivative, which becomes zero."""
        taken = self.read(self.derivative).copy()
        if self.derivative is not None:
            for run in self.runs:
                flat(self.derivative)[self._key(*run)] = 0
        return taken

    def _key(self, begin: int, end: int) -> Any:
        return slice(begin, end) if self.picks is None else self.picks[begin:end]

    def part(self, begin: int, end: int) -> "PairedBuffer":
        """Some cells of a single run, or of runs that adjoin."""
        first = self.runs[0][0]
        return PairedBuffer(self.value, self.derivative, ((first + begin, first + end),), self.picks)

    def piece(self, k: int) -> "PairedBuffer":
        return self._replace(runs=(self.runs[k],))

    def nothing(self) -> "PairedBuffer":
        return self._replace(runs=())

    def adjoint_only(self) -> "PairedBuffer":
        """Lets go of the value, of which only the dtype is needed. Writing it then does nothing."""
        return PairedBuffer(_no_cells(self.value.dtype), self.derivative, self.runs, self.picks)


_no_cells = cache(partial(np.empty, 0))


class _Spec(NamedTuple):
    data: Any
    value: NDArray[Any]
    derivative: NDArray[Any] | None
    count: Any
    displacement: Any
    derived: TypeMap | None


def active_in(spec: Any) -> Active | None:
    data = spec[0] if isinstance(spec, list | tuple) and spec else spec
    return data if isinstance(data, Active) else None


def without_derivative(spec: Any) -> Any:
    active = active_in(spec)
    return spec if active is None else active._value if spec is active else [active._value, *spec[1:]]


def is_in_fortran_order(spec: Any) -> bool:
    """And not in C order too. A derived datatype follows the memory in any case."""
    data, *rest = _listed(spec)
    is_derived = rest and isinstance(rest[-1], MPI.Datatype) and rest[-1] and not rest[-1].is_predefined
    return isinstance(data, np.ndarray) and data.flags.fnc and not is_derived


def as_mpi_reads(spec: Any) -> Any:
    """A passive buffer as an ndarray of its datatype's cells, in the order of its memory. Else `spec`."""
    data, *rest = _listed(spec)
    if isinstance(data, bytes | bytearray | memoryview | array):
        data = np.asarray(memoryview(data))
    if not isinstance(data, np.ndarray) or not data.flags.forc:
        return spec
    data = data.T if data.flags.fnc else data
    if rest and isinstance(kind := rest[-1], MPI.Datatype) and kind:
        typechars = {kind.typechar} if kind.is_predefined else type_map(kind).typechars
        if len(typechars) == 1 and typechars <= set("?bBhHiIlLqQfdgFDG") - {data.dtype.char}:
            data = data.reshape(-1).view(*typechars)
    return [data, *rest] if rest else data


def parse(owner: object, name: str, spec: Any, writable: bool, blocks: int = 1) -> PairedBuffer:
    """`x`, `[x, count]` or `[x, (count, displacement)]`, perhaps with the datatype. A count is per block.

    With no `owner`, for a call in which this rank has nothing active, any numbers will do.
    """
    is_whole = blocks == 1 and isinstance(spec, Active) and spec._owner is owner
    if is_whole and (known := spec._cells) and (not writable or known.value.flags.writeable):
        return cast(PairedBuffer, known)
    given = _split(owner, name, spec, writable, vector=False)
    first, count = integer(f"{name}: displacement", given.displacement or 0, 0), given.count
    if count is None:
        count, rest = divmod(items := max(_items_in(name, given) - first, 0), blocks)
        if rest:
            raise ValueError(f"{name}: its {items} cells do not divide by {blocks}; resize it")
    count = integer(f"{name}: count", count, 0)
    runs = [(first + k * count, first + (k + 1) * count) for k in range(blocks)]
    cells = _buffer(name, given, runs, writable)
    if is_whole:
        spec._cells = cells
    return cells


def parse_vector(owner: object, name: str, spec: Any, writable: bool, blocks: int) -> PairedBuffer:
    """As `parse`, with a count and a displacement for each rank. Defaults are mpi4py's."""
    given = _split(owner, name, spec, writable, vector=True)
    counts, displacements = given.count, given.displacement
    if counts is None:
        counts = even_counts(_items_in(name, given), blocks)
    counts = per_rank(f"{name}: counts", [counts] * blocks if np.ndim(counts) == 0 else counts, blocks)
    if displacements is None:
        displacements = [0, *accumulate(counts[:-1])]
    elif np.ndim(displacements) == 0:
        displacements = [k * displacements for k in range(blocks)]
    firsts = per_rank(f"{name}: displacements", displacements, blocks)
    runs = [(first, first + count) for first, count in zip(firsts, counts, strict=True)]
    filled = sorted(run for run in runs if run[0] < run[1])
    if writable and any(before[1] > after[0] for before, after in pairwise(filled)):
        raise ValueError(f"{name}: displacements={firsts} make its pieces overlap; move them apart")
    return _buffer(name, given, runs, writable)


def require_owner(owner: object, name: str, active: Active) -> None:
    if active._owner is not owner:
        kind = type(owner).__name__
        raise ValueError(f"{name} was made active by another Tape or Tangent; use this {kind}'s active()")


def even_counts(total: int, ranks: int) -> list[int]:
    return [total // ranks + (k < total % ranks) for k in range(ranks)]


def per_rank(name: str, entries: Any, blocks: int) -> list[int]:
    if np.ndim(entries) != 1 or len(entries) != blocks:
        raise ValueError(f"{name}={entries!r}: pass one for each of the {blocks} ranks")
    return [integer(name, entry, 0) for entry in entries]


def _items_in(name: str, given: _Spec) -> int:
    if given.derived is None or not given.value.size:
        return given.value.size
    nbytes, extent = given.value.nbytes, given.derived.extent
    if extent <= 0 or nbytes % extent:
        raise ValueError(
            f"{name}: its {nbytes} bytes do not divide into items of {extent}; pass [array, count, datatype]"
        )
    return nbytes // extent


def _buffer(name: str, given: _Spec, runs: list[Run], writable: bool) -> PairedBuffer:
    if given.derived is not None:
        return _picked(name, given, given.derived, runs, writable)
    reach = max((end for begin, end in runs if end > begin), default=0)
    if reach > given.value.size:
        raise ValueError(f"{name}: its counts reach cell {reach} of {given.value.size}; pass a larger buffer")
    return PairedBuffer(given.value, given.derivative, runs)


def _picked(name: str, given: _Spec, derived: TypeMap, runs: list[Run], writable: bool) -> PairedBuffer:
    """`runs` are of items, which lie in the memory as MPI sees it."""
    (value, derivative, origin), itemsize = _memory_behind(name, given), given.value.itemsize
    sizes = [(end - begin) * derived.size for begin, end in runs]
    if writable and sum(sizes) > value.size:
        raise ValueError(f"{name}: it takes {sum(sizes)} cells, but has {value.size}; pass a larger buffer")
    items = [item for begin, end in runs if end > begin for item in (begin, end - 1)] or [0]
    if (max(items) - min(items)) * abs(derived.extent) > value.nbytes:  # before all its cells are listed
        raise ValueError(f"{name}: its counts reach beyond its {value.size} cells; pass a larger buffer")
    shift, across = divmod(items[0] * derived.extent, itemsize)
    selected = derived.select(tuple((begin - items[0], end - items[0]) for begin, end in runs), itemsize)
    if across or selected is None:
        raise ValueError(f"{name}: its datatype cuts through cells; use multiples of {itemsize} bytes in it")
    first = origin + shift + selected.lowest if selected.span else 0
    if first < 0 or first + selected.span > value.size:
        raise ValueError(
            f"{name}: its datatype reaches cells {first} to {first + selected.span - 1} of {value.size}; "
            "pass a smaller count or a larger buffer"
        )
    if writable and selected.has_repeats:
        raise ValueError(
            f"{name}: its datatype names a cell twice, which a receive must not; move them apart"
        )
    derivative = None if derivative is None else derivative[first:]
    return PairedBuffer(value[first:], derivative, [*pairwise([0, *accumulate(sizes)])], selected.picks)


def _memory_behind(name: str, given: _Spec) -> tuple[NDArray[Any], NDArray[Any] | None, int]:
    """The value and the derivative in a row each, and the place of the buffer's first cell in them.

    As with mpi4py, a datatype may start at a view, such as one row, and stride through the whole array.
    """
    value, derivative = given.value, given.derivative
    choices = [(value, derivative)]
    if derivative is None:
        choices.append((value.base, None))  # type: ignore[arg-type]
    elif (whole := given.data._whole) is not None:
        choices.append((memory_of(whole._value), memory_of(whole._derivative)))
    for values, derivatives in reversed(choices if value.flags.forc else ()):
        if isinstance(values, np.ndarray) and values.dtype == value.dtype and _lie_alike(values, derivatives):
            origin = 0 if values is value else (value.ctypes.data - values.ctypes.data) // value.itemsize
            return values.ravel("K"), None if derivatives is None else derivatives.ravel("K"), origin
    raise ValueError(
        f"{name} has a derived datatype, so it and its derivative must be contiguous, in the same order; "
        "pass the whole array, or leave the datatype out"
    )


def _lie_alike(one: NDArray[Any], other: NDArray[Any] | None) -> bool:
    return any(one.flags[order] and (other is None or other.flags[order]) for order in ("C", "F"))


def _listed(spec: Any) -> Sequence[Any]:
    return spec if isinstance(spec, list | tuple) and spec else (spec,)


def _split(owner: object, name: str, spec: Any, writable: bool, vector: bool) -> _Spec:
    data, *rest = _listed(spec)
    value, derivative, derived = data, None, None
    if isinstance(data, Active):
        require_owner(owner, name, data)
        value, derivative = data._value, data._derivative
    if not isinstance(value, np.ndarray):
        raise TypeError(
            f"{name} holds an object of type {type(value).__name__}; where derivatives travel, pass a "
            "NumPy array, active or not (of an active mw.Array, its .local or .padded)"
        )
    refuse_wrapped_gpu_memory(name, value)
    if owner is not None or value.dtype.kind not in "biu":
        require_differentiable(name, value.dtype)
    if writable and not value.flags.writeable:
        raise ValueError(f"{name} is read-only; pass a writable array")
    if rest and isinstance(rest[-1], MPI.Datatype | str):
        derived = _derived(name, rest.pop(), value.dtype)
    if len(rest) == 1 and isinstance(rest[0], tuple if vector else tuple | list):
        rest = list(rest[0])
    if len(rest) > 2:
        raise ValueError(f"{name}: pass [array, counts, displacements] at most, and perhaps the datatype")
    count, displacement, *_ = *rest, None, None
    return _Spec(data, value, derivative, count, displacement, derived)


def _derived(name: str, datatype: MPI.Datatype | str, dtype: np.dtype[Any]) -> TypeMap | None:
    """None for the array's plain datatype."""
    if isinstance(datatype, str):
        derived, typechars = None, {datatype}
    elif not datatype:
        raise ValueError(f"{name}: its datatype is null or freed; pass a committed one")
    else:
        derived = None if datatype.is_predefined else type_map(datatype)
        typechars = derived.typechars if derived else {datatype.typechar}
    if typechars - {dtype.char}:
        raise TypeError(
            f"{name}: its datatype is not the plain one of {dtype}, nor made of that alone, so its cells "
            f"cannot be differentiated; build it from MPI.Datatype.fromcode({dtype.char!r}), or leave it out"
        )
    return derived

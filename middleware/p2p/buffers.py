"""mpi4py's buffer specifications, taken apart and checked against the memory that they name."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from operator import index
from typing import Any

import numpy as np
from mpi4py import MPI

from ..compat.foreign_arrays import foreign_typecode, is_on_device, owners

LARGEST_COUNT = 2**31 - 1  # of an MPI without the large-count calls
_DLPACK_CPU = 1


@dataclass(frozen=True)
class Buffer:
    """`count` items of `datatype`, from the start of `memory`, which keeps its owner alive."""

    memory: Any  # an MPI.buffer, or MPI.BOTTOM
    count: int
    datatype: MPI.Datatype
    on_host: bool = False
    """The processor is known to be able to read `memory`."""

    @property
    def spec(self) -> Any:
        """What an mpi4py call takes."""
        return self.memory, self.count, self.datatype

    @property
    def nbytes(self) -> int:
        """The size of the data, without a datatype's gaps."""
        return self.count * self.datatype.size

    def with_own_datatype(self) -> "Buffer":
        """The same items, safe from the user's `Free` and with a count that every MPI takes.

        The caller ends with `free(datatype)`, which leaves a predefined type alone.
        """
        if self.count <= LARGEST_COUNT:
            return self if self.datatype.is_predefined else replace(self, datatype=self.datatype.Dup())
        blocks, rest = divmod(self.count, LARGEST_COUNT)
        block = self.datatype.Create_contiguous(LARGEST_COUNT)
        whole = MPI.Datatype.Create_struct([blocks, rest], [0, blocks * block.extent], [block, self.datatype])
        block.Free()
        return replace(self, count=1, datatype=whole.Commit())

    @contextmanager
    def portable(self) -> Iterator[Any]:
        """`spec`, with a count that every MPI takes. A request that is made from it may outlive it."""
        if self.count <= LARGEST_COUNT:
            yield self.spec
            return
        own = self.with_own_datatype()
        try:
            yield own.spec
        finally:
            own.datatype.Free()


def parse_buffer(spec: Any, writable: bool, parts: int = 1, name: str = "buf") -> Buffer:
    """Understand `spec` as mpi4py does, and also refuse one that reaches outside its memory. Local.

    With `parts`, the buffer is that many adjacent pieces. As in mpi4py's partitioned calls, a count in
    `spec` is then that of one piece; the result's `count` is always the total.
    """
    data, count, displacement, datatype = _split(spec, name)
    memory = _memory_of(data, writable, name)
    datatype = _named_datatype(_typecode(data, memory, name) if datatype is None else datatype, name)
    offset = _natural_number(displacement or 0, "displacement", name) * datatype.extent
    if not 0 <= offset <= len(memory):
        raise ValueError(f"{name}: displacement={displacement} lies outside its {len(memory)} bytes")
    if count is None:
        count = _infer_count(len(memory) - offset, datatype.extent, parts, name)
    else:
        count = _natural_number(count, "count", name) * parts
    if data is MPI.BOTTOM:
        return Buffer(data, count, datatype)
    _check_reach(data, memory, offset, count, datatype, name)
    on_host = not is_on_device(memory) and _names_the_host(data)
    # mpi4py slices no device memory, but it does slice a buffer of a buffer.
    rest = MPI.buffer.frombuffer(memory, readonly=not writable)[offset:] if offset else memory
    return Buffer(rest, count, datatype, on_host)


def _split(spec: Any, name: str) -> tuple[Any, Any, Any, Any]:
    """(data, count, displacement, datatype), with None for what is left out."""
    if not isinstance(spec, list | tuple):
        return spec, None, None, None
    match spec:
        case data, MPI.Datatype() | str() as datatype:
            return data, None, None, datatype
        case data, (count, displacement):
            return data, count, displacement, None
        case data, count:
            return data, count, None, None
        case (data, (count, displacement), datatype) | (data, count, displacement, datatype):
            return data, count, displacement, datatype
        case data, count, datatype:
            return data, count, None, datatype
    raise ValueError(f"{name} is a list of {len(spec)}: pass an array, or [array, count, datatype]")


def _memory_of(data: Any, writable: bool, name: str) -> MPI.buffer:
    if data is None or data is MPI.BOTTOM:
        return MPI.buffer.allocate(0)
    try:
        return MPI.buffer.frombuffer(data, readonly=not writable)
    except TypeError:
        raise TypeError(f"{name} is of type {type(data).__name__}: pass an array or another buffer") from None
    except (BufferError, ValueError) as error:
        wanted = "writable, contiguous" if writable else "contiguous"
        raise ValueError(f"{name}: {error}; pass a {wanted} array, or one with a derived datatype") from None


def _names_the_host(data: Any) -> bool:
    """An `MPI.buffer` may stand for any address."""
    if hasattr(data, "__dlpack_device__"):
        return bool(data.__dlpack_device__()[0] == _DLPACK_CPU)
    return not isinstance(data, MPI.buffer)


def _named_datatype(datatype: Any, name: str) -> MPI.Datatype:
    if isinstance(datatype, str):
        try:
            return MPI.Datatype.fromcode(datatype)
        except (KeyError, ValueError):
            raise TypeError(f"{name}: MPI has no type for {datatype!r}; pass [array, datatype]") from None
    if not isinstance(datatype, MPI.Datatype):
        raise TypeError(f"{name}: datatype={datatype!r}: pass an MPI.Datatype, such as MPI.DOUBLE")
    if not datatype:
        raise ValueError(f"{name}: its datatype is null or freed; pass a committed one")
    return datatype


def _typecode(data: Any, memory: MPI.buffer, name: str) -> str:
    if data is None or data is MPI.BOTTOM:
        raise TypeError(f"{name}={data!r} has no element type: pass [{data!r}, count, datatype]")
    try:
        view = memoryview(data)
    except (TypeError, ValueError, BufferError):  # an array of another library, perhaps on a device
        return foreign_typecode(memory)
    if not view.c_contiguous:
        raise ValueError(
            f"{name} is in Fortran order, which a peer in C order would see scrambled: "
            "pass array.T or [array, datatype] to send or receive in memory order"
        )
    return view.format.lstrip("@=" + ("<" if np.little_endian else ">"))


def _natural_number(value: Any, what: str, name: str) -> int:
    try:
        number = index(value)
    except TypeError:
        raise TypeError(f"{name}: {what}={value!r}: pass an integer") from None
    if number < 0:
        raise ValueError(f"{name}: {what}={number}: pass 0 or more")
    return number


def _infer_count(length: int, extent: int, parts: int, name: str) -> int:
    if length == 0:
        return 0
    if extent <= 0 or length % (extent * parts):
        pieces = f"{parts} equal partitions of " if parts > 1 else ""
        raise ValueError(
            f"{name}: its {length} bytes do not divide into {pieces}items of {extent} bytes; "
            "resize it, or pass [array, count, datatype]"
        )
    return length // extent


def _check_reach(
    data: Any, memory: MPI.buffer, offset: int, count: int, datatype: MPI.Datatype, name: str
) -> None:
    if count == 0 or datatype.size == 0:
        return
    lowest, span = datatype.Get_true_extent()
    last = (count - 1) * datatype.extent
    first, end = offset + lowest + min(last, 0), offset + lowest + max(last, 0) + span
    if first >= 0 and end <= len(memory):
        return
    # A derived datatype may start at a view, such as one row, and stride through the array behind it.
    reach, backwards = (memory.address + first, memory.address + end), datatype.extent < 0
    if datatype.is_predefined or not _is_owned(data, *reach, backwards):
        raise ValueError(
            f"{name}: count={count} of this datatype reaches bytes {first} to {end}, "
            f"but the buffer has {len(memory)}; pass a smaller count or a larger buffer"
        )


def _is_owned(data: Any, first: int, end: int, backwards: bool) -> bool:
    """Whether those addresses lie in the memory behind `data`."""
    for owner in owners(data):
        with suppress(TypeError, ValueError, BufferError):
            if isinstance(owner, np.ndarray):
                low, high = np.lib.array_utils.byte_bounds(owner)
            else:
                whole = MPI.buffer(owner)
                low, high = whole.address, whole.address + len(whole)
                if backwards and isinstance(owner, MPI.buffer) and owner.obj is None:
                    low = 0  # a bare address has no way to say what lies before it
            if low <= first and end <= high:
                return True
    return False

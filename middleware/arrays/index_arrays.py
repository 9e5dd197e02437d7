"""Whole arrays of indices: checking them, and finding their owners with no loop in Python."""

import reprlib
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..binding import _core
from ..geometry.arguments import is_sequence
from ..geometry.axis import Axis
from ..geometry.distributions import Cycles
from ..geometry.layout import Layout
from ..gpu.devices import to_host

Indices = NDArray[np.intp]


def integers(name: str, value: object) -> Indices:
    """An empty list or array may have any dtype, as `np.array([])` has."""
    if type(value) is np.ndarray and value.dtype == np.intp:
        return value
    if isinstance(value, np.ma.MaskedArray):
        raise TypeError(f"{name} is a masked array; pass {name}.compressed(), or .filled()")
    try:
        given = np.asarray(to_host(value))
    except ValueError as error:
        raise ValueError(f"{name} is no array of integers: {error}") from None
    if given.size and given.dtype.kind not in "iu":
        return _integers_among(name, value, given)
    if given.size and not np.can_cast(given.dtype, np.intp):
        require_within(name, given, 0, np.iinfo(np.intp).max + 1)
    return given.astype(np.intp, copy=False) if given.size else np.empty(given.shape, np.intp)


def _integers_among(name: str, value: object, given: NDArray[Any]) -> Indices:
    """NumPy makes floats of a list that mixes signed and unsigned integers. Anything else is refused."""
    kind = type(value).__name__
    if isinstance(value, slice) or value is ...:
        raise TypeError(f"{name} is {value!r}; pass an array for every axis, as np.ix_(rows, range(n)) gives")
    if given.dtype.hasobject and not given.ndim and not isinstance(value, int):
        raise TypeError(
            f"{name} is of type {kind}; pass an array or a list of integers, such as sorted({name})"
        )
    if given.dtype.kind == "f" and not isinstance(value, Sequence):
        place = int(np.argmax(given != np.trunc(given)))
    else:
        given, limit = np.asarray(to_host(value), object), 1 << 63
        fits = [
            type(each) is not bool and isinstance(each, int | np.integer) and -limit <= each < limit
            for each in given.flat
        ]
        if all(fits) and isinstance(value, Sequence):
            return given.astype(np.intp)
        place = int(np.argmin(np.array(fits)))
    entry = given.item(place)
    fix = (
        "np.flatnonzero turns a mask into indices"
        if isinstance(entry, bool)
        else "pass integers of at most 64 bits"
    )
    raise TypeError(f"{_entry(name, given.shape, place)} is {reprlib.repr(entry)}; {fix}")


def _entry(name: str, shape: tuple[int, ...], place: int) -> str:
    return f"{name}[{', '.join(str(k) for k in np.unravel_index(place, shape))}]" if shape else name


def require_within(name: str, indices: NDArray[Any], start: int, stop: int) -> None:
    if indices.size and not start <= int(indices.min()) <= int(indices.max()) < stop:
        place = int(np.argmax((indices < start) | (indices >= stop)))
        fix = f"pass {start} to {stop - 1}" if start < stop else "the axis is empty"
        raise IndexError(
            f"{_entry(name, indices.shape, place)} is {indices.item(place)}, out of range; {fix}"
        )


def refuse_entry(name: str, indices: Indices, place: int, fault: str) -> ValueError:
    return ValueError(f"{_entry(name, indices.shape, place)} is {indices.item(place)}, {fault}")


def has_arrays(index: object) -> bool:
    return isinstance(index, tuple) and any(is_sequence(each) or getattr(each, "ndim", 0) for each in index)


def located(layout: Layout, index: tuple[object, ...]) -> tuple[Sequence[Indices], Sequence[Indices]]:
    """For each axis the owners' coords, and for each the local indices; all of the shape that `index` has."""
    if len(index) != layout.ndim:
        raise IndexError(
            f"index has {len(index)} entries, but the shape is {layout.shape}; give an array per axis"
        )
    found: list[Indices] = []
    for k, (axis, entry) in enumerate(zip(layout.axes, index, strict=True)):
        found += locate(axis, integers(name := f"index[{k}]", entry), name)
    if any(each.shape != found[0].shape for each in found):
        try:
            found = [each.copy() for each in np.broadcast_arrays(*found)]
        except ValueError:
            shapes = ", ".join(str(each.shape) for each in found[::2])
            raise ValueError(f"index has arrays of the shapes {shapes}; make them broadcast") from None
    return found[::2], found[1::2]


def locate(axis: Axis, indices: Indices, name: str = "index") -> tuple[Indices, Indices]:
    """The coord that owns each index, and its number among that coord's. Negative ones count from the end."""
    found = np.empty((2, *indices.shape), np.intp)
    if _core.locate(_deal(axis), np.ascontiguousarray(indices), found) < indices.size:
        require_within(name, indices, -axis.size, axis.size)
    return found[0, ...], found[1, ...]


def grouped(axis: Axis, indices: Indices) -> tuple[NDArray[np.int32], NDArray[np.int32], NDArray[np.int32]]:
    """For a cyclic axis: the stops, numbers and turns of `group_by_part` in core/indices.h."""
    deal = _deal(axis)
    stops = np.zeros(deal[1], np.int32)
    numbers, turns = np.empty(len(indices), np.int32), np.empty(len(indices), np.int32)
    _core.group_by_part(deal, np.ascontiguousarray(indices), stops, numbers, turns)
    return stops, numbers, turns


@lru_cache(32)
def _deal(axis: Axis) -> tuple[int, int, int, int, bytes]:
    """As `Deal` in core/indices.h."""
    if isinstance(axis.split, Cycles):
        # Without what lies past the end, since the period of a Cyclic(sys.maxsize) would overflow.
        length = min(axis.split.length, size := axis.split.size or 1)
        return axis.size, min(axis.parts, -(-size // length)), length, axis.offset, b""
    starts = np.array([axis.block(coord).start for coord in range(axis.parts)], np.int64)
    return axis.size, axis.parts, 1, 0, starts.tobytes()


def node_numbers(layout: Layout, parts: Sequence[Indices], near: tuple[int, ...] | None) -> Indices:
    """As `Layout.rank_at`, but for arrays of coords, and giving numbers among the nodes."""
    coords: list[Any] = list(near or (0,) * len(layout.grid.shape))
    for axis, part in zip(layout.axes, parts, strict=True):
        if axis.grid_axis is not None:
            coords[axis.grid_axis] = part
    numbers = coords[0]
    for coord, extent in zip(coords[1:], layout.grid.shape[1:], strict=True):
        numbers = numbers * extent + coord
    return numbers if isinstance(numbers, np.ndarray) else np.full(parts[0].shape, numbers, np.intp)


def stable_order(numbers: Indices, stop: int) -> Indices:
    """For numbers below `stop`. NumPy sorts those of up to 16 bits in linear time."""
    return np.argsort(numbers.astype(np.min_scalar_type(stop)), stable=True)

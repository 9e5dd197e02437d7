"""Whole arrays of indices: checking them, and finding their owners with no loop in Python."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .arguments import is_sequence
from .axis import Axis
from .distributions import BalancedBlocks, Cycles, EqualBlocks, ListedBlocks, Split, StaggeredBlocks
from .layout import Layout

Indices = NDArray[np.intp]


def integers(name: str, value: object) -> Indices:
    """An empty list or array may have any dtype, as `np.array([])` has."""
    if isinstance(value, np.ma.MaskedArray):
        raise TypeError(f"{name} is a masked array; pass {name}.compressed(), or .filled()")
    try:
        given = np.asarray(value)
    except ValueError as error:
        raise ValueError(f"{name} is no array of integers: {error}") from None
    if given.size and given.dtype.kind not in "iu":
        place, entry = _culprit(given)
        raise TypeError(
            f"{_entry(name, given.shape, place)} is {entry!r}, in an array of {given.dtype}; "
            "pass integers of at most 64 bits"
            + "; np.flatnonzero turns a mask into them"
            * (given.dtype == bool)
        )
    if given.size and not np.can_cast(given.dtype, np.intp):
        require_within(name, given, 0, np.iinfo(np.intp).max + 1)
    return given.astype(np.intp, copy=False) if given.size else np.empty(given.shape, np.intp)


def _culprit(given: NDArray[Any]) -> tuple[int, object]:
    """The first entry that is least like an integer."""
    place = 0
    if given.dtype.kind == "f":
        place = int(np.argmax(given != np.trunc(given)))
    elif given.dtype.hasobject:
        place = next(
            (k for k, each in enumerate(given.flat) if type(each) is not int or each.bit_length() > 63), 0
        )
    return place, given.item(place)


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


def cells_of(index: tuple[object, ...], shape: tuple[int, ...]) -> tuple[Indices, ...]:
    """An array per axis, all of one shape. Negative indices count from the end."""
    if len(index) != len(shape):
        raise IndexError(f"index has {len(index)} entries, but the shape is {shape}; give an array per axis")
    arrays = []
    for k, (entry, size) in enumerate(zip(index, shape, strict=True)):
        require_within(f"index[{k}]", indices := integers(f"index[{k}]", entry), -size, size)
        arrays.append(indices + size * (indices < 0) if indices.size and indices.min() < 0 else indices)
    try:
        return tuple(np.broadcast_arrays(*arrays)) if len(arrays) > 1 else (arrays[0],)
    except ValueError:
        shapes = ", ".join(str(each.shape) for each in arrays)
        raise ValueError(
            f"index has arrays of the shapes {shapes}; give them shapes that broadcast"
        ) from None


def locate(axis: Axis, indices: Indices) -> tuple[Indices, Indices]:
    """The coord that owns each index, and its number among that coord's."""
    if axis.parts == 1 or not indices.size:
        return np.zeros(indices.shape, np.intp), indices
    shifted = indices + axis.offset if axis.offset else indices
    coords, split = _owners(axis.split, shifted), axis.split
    if not isinstance(split, Cycles):
        return coords, shifted - np.maximum(_starts(split, coords), axis.offset)
    rounds, rest = divmod(axis.offset, split.period)
    skipped = rounds * split.length + (rest - coords * split.length).clip(0, split.length)
    return coords, shifted // split.period * split.length + shifted % split.length - skipped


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


def global_indices(axis: Axis, coord: int, local: Indices) -> Indices:
    """The inverse of `locate`, for one coord. The formulas for one index serve arrays too."""
    indices: Any = local
    found: Any = axis.global_index(coord, indices)
    return np.asarray(found)


def stable_order(numbers: Indices, stop: int) -> Indices:
    """For numbers below `stop`. NumPy sorts those of up to 16 bits in linear time."""
    return np.argsort(numbers.astype(np.min_scalar_type(stop)), stable=True)


def _owners(split: Split, indices: Any) -> Any:
    match split:
        case BalancedBlocks():
            short, longer = divmod(split.size, split.parts)
            return np.maximum(indices // (short + 1), (indices - longer) // max(short, 1))
        case ListedBlocks():
            return np.searchsorted(split.starts, indices, "right") - 1
        case StaggeredBlocks():
            return _owners(split.cells, split.offset + np.minimum(indices, split.size - 2))
    return split.owner(indices)


def _starts(split: Split, parts: Indices) -> Any:
    """Of parts that own something."""
    match split:
        case EqualBlocks():
            return parts * split.length
        case ListedBlocks():
            return np.take(split.starts, parts)
        case StaggeredBlocks():
            return np.maximum(_starts(split.cells, parts) - split.offset, 0)
    short, longer = divmod(split.size, split.parts)
    return parts * short + np.minimum(parts, longer)

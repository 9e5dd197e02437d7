"""What a NumPy subscript selects, and how two selections pair up in an assignment."""

import operator
from typing import Any, NamedTuple, Self

from .arguments import integer, is_sequence


class Selection(NamedTuple):
    """The chosen `indices` of each array axis. `axes` are those that stay, with None for a new axis."""

    indices: tuple[range, ...]
    axes: tuple[int | None, ...]

    @classmethod
    def whole(cls, shape: tuple[int, ...]) -> Self:
        return cls(tuple(map(range, shape)), tuple(range(len(shape))))

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(1 if axis is None else len(self.indices[axis]) for axis in self.axes)

    def narrowed(self, key: object) -> Self:
        """The selection that `[key]` makes of this one, by NumPy's basic indexing."""
        indices = list(self.indices)
        axes: list[int | None] = []
        remaining = enumerate(self.axes)
        for entry in _entries(key, len(self.axes)):
            if entry is None:
                axes.append(None)
                continue
            number, axis = next(remaining)
            chosen = _choose(range(1) if axis is None else indices[axis], entry, number)
            if axis is not None:
                indices[axis] = chosen
            elif not chosen:
                raise IndexError(
                    f"{entry} leaves nothing of the new axis {number}; slice an axis of the array"
                )
            if isinstance(entry, slice):
                axes.append(axis)
        return type(self)(tuple(indices), tuple(axes))

    def transposed(self, axes: tuple[Any, ...]) -> Self:
        """As by `ndarray.transpose(*axes)`."""
        given = axes[0] if len(axes) == 1 and (axes[0] is None or is_sequence(axes[0])) else axes or None
        count = len(self.axes)
        order = range(count)[::-1] if given is None else [integer("each of axes", each) for each in given]
        if sorted(k + count * (k < 0) for k in order) != list(range(count)):
            raise ValueError(f"axes={given!r}: name each of the {count} axes once")
        return type(self)(self.indices, tuple(self.axes[k] for k in order))

    def is_apart_from(self, other: Self) -> bool:
        """Whether, along some axis, all indices of one lie before those of the other."""
        return any(
            not (ours and theirs)
            or max(_ends(ours)) < min(_ends(theirs))
            or max(_ends(theirs)) < min(_ends(ours))
            for ours, theirs in zip(self.indices, other.indices, strict=True)
        )

    def __str__(self) -> str:
        entries = [
            _spell(chosen) if axis in self.axes else str(chosen.start)
            for axis, chosen in enumerate(self.indices)
        ]
        kept = [axis for axis in self.axes if axis is not None]
        order = tuple(map(sorted(kept).index, kept))
        return f"[{', '.join(entries)}]" + ("" if kept == sorted(kept) else f".transpose{order}")


def subscripts(key: object, shape: tuple[int, ...]) -> tuple[int | range, ...]:
    """The index or range that a key without new axes selects along each axis."""
    indices, axes = Selection.whole(shape).narrowed(key)
    if None in axes:
        raise TypeError(f"index {key!r} adds an axis with None; use integers, slices and ...")
    return tuple(chosen if axis in axes else chosen.start for axis, chosen in enumerate(indices))


def as_slice(indices: range) -> slice:
    """The slice that picks these non-negative indices."""
    if not indices:
        return slice(0, 0, 1)
    step = indices.step if len(indices) > 1 else 1
    stop = indices[-1] + (1 if step > 0 else -1)
    return slice(indices.start, stop if stop >= 0 else None, step)


def pair_axes(target: Selection, source: Selection) -> list[tuple[int | None, int | None]]:
    """Every array axis of both sides once, as (target axis, source axis), by NumPy's broadcasting.

    An axis is paired with None where the other side stands still along it.
    """
    wanted, given = target.shape, source.shape
    extra = len(given) - len(wanted)
    if any(n != 1 and (k < extra or n != wanted[k - extra]) for k, n in enumerate(given)):
        raise ValueError(
            f"source of shape {given} does not fit target of shape {wanted}; "
            "make the shapes equal, or the source one that NumPy can broadcast"
        )
    partner = {target.axes[k - extra]: source.axes[k] for k, n in enumerate(given) if n != 1}
    alone = [axis for axis in range(len(source.indices)) if axis not in partner.values()]
    return [
        *((None, axis) for axis in alone),
        *((axis, partner.get(axis)) for axis in range(len(target.indices))),
    ]


def _entries(key: object, ndim: int) -> list[object]:
    """One entry per axis, with the ellipsis written out and the Nones kept."""
    entries: list[object] = list(key) if isinstance(key, tuple) else [key]
    dots = [place for place, entry in enumerate(entries) if entry is Ellipsis]
    if len(dots) > 1:
        raise IndexError(f"index {key!r} has {len(dots)} ellipses; use at most one")
    named = sum(entry is not None for entry in entries) - len(dots)
    if named > ndim:
        raise IndexError(f"too many indices: {key!r} names {named} axes, but there are {ndim}")
    place = dots[0] if dots else len(entries)
    entries[place : place + 1] = [slice(None)] * (ndim - named)
    return entries


def _choose(indices: range, entry: Any, axis: int) -> range:
    if isinstance(entry, slice):
        return indices[entry]
    try:
        index = None if isinstance(entry, bool) else operator.index(entry)
    except TypeError:
        index = None
    if index is None:
        raise TypeError(
            f"index {entry!r} for axis {axis} is not supported; use integers, slices and ... "
            "(index lists and masks work only on ndarrays, such as an array's .local)"
        )
    if not -len(indices) <= index < len(indices):
        raise IndexError(f"index {index} is out of bounds for axis {axis} with size {len(indices)}")
    return range(indices[index], indices[index] + 1)


def _ends(indices: range) -> tuple[int, int]:
    return indices[0], indices[-1]


def _spell(indices: range) -> str:
    cut = as_slice(indices)
    return f"{cut.start}:{'' if cut.stop is None else cut.stop}" + ("" if cut.step == 1 else f":{cut.step}")

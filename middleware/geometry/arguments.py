"""Turning what users pass for counts, shapes and per-axis options into plain tuples."""

import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

MAX_DIMENSIONS = 7


def integer(name: str, value: Any, minimum: int | None = None) -> int:
    if isinstance(value, bool | np.bool_):
        raise TypeError(f"{name} must be an integer, not {value!r}")
    try:
        number = operator.index(value)
    except TypeError:
        raise TypeError(f"{name} must be an integer, not {value!r}") from None
    if minimum is not None and number < minimum:
        raise ValueError(f"{name} must be at least {minimum}, not {number}")
    return number


def require_writable(subject: str, memory: object) -> None:
    """For calls that share their errors. An exchange would find it too, but only on this rank."""
    if isinstance(memory, np.ndarray) and not memory.flags.writeable:
        raise ValueError(f"the memory of {subject} has been made read-only; make it writable again")


def is_sequence(value: object) -> bool:
    if isinstance(value, np.ndarray):
        return value.ndim > 0
    return isinstance(value, Sequence) and not isinstance(value, str | bytes)


def extents(name: str, value: Any, minimum: int = 0) -> tuple[int, ...]:
    """A shape, given as one integer or a sequence of them."""
    entries = tuple(value) if is_sequence(value) else (value,)
    if not 1 <= len(entries) <= MAX_DIMENSIONS:
        raise ValueError(f"{name}={value!r} has {len(entries)} axes; give 1 to {MAX_DIMENSIONS}")
    return tuple(integer(f"each extent of {name}={value!r}", entry, minimum) for entry in entries)


def per_axis(name: str, value: Any, ndim: int) -> tuple[Any, ...]:
    """One entry for each axis, from a sequence of them or one value for all."""
    if not is_sequence(value):
        return (value,) * ndim
    if len(value) != ndim:
        pair = f"; a (lo, hi) pair is one entry: [{value!r}]" if (len(value), ndim) == (2, 1) else ""
        raise ValueError(
            f"{name}={value!r} has {len(value)} entries; give one per axis ({ndim}) or one for all{pair}"
        )
    return tuple(value)


def flag(name: str, value: Any) -> bool:
    """A bool of Python or NumPy, 0 or 1; None is False."""
    single = value[()] if isinstance(value, np.ndarray) else value
    if single is not None and not (isinstance(single, int | np.integer | np.bool_) and single in (0, 1)):
        raise TypeError(f"{name} takes True or False, not {value!r}")
    return bool(single)


def flags(name: str, value: Any, ndim: int) -> tuple[bool, ...]:
    """A flag for each axis, from a sequence of them or one for all."""
    if not is_sequence(value):
        return (flag(name, value),) * ndim
    if len(value) != ndim:
        raise ValueError(
            f"{name}={value!r} has {len(value)} entries; give one per axis ({ndim}) or one for all"
        )
    return tuple(flag(f"each entry of {name}={value!r}", entry) for entry in value)


def per_side(name: str, value: Any) -> tuple[Any, Any]:
    """The low and the high side's entry, from a pair or one value for both."""
    if not is_sequence(value):
        return value, value
    if len(value) != 2:
        raise ValueError(f"{name} has the entry {value!r}; give a (lo, hi) pair or one value for both sides")
    return value[0], value[1]


def position(name: str, value: Any, size: int) -> int:
    """An index into `size` items, negative ones counting from the end."""
    index = integer(name, value)
    if not -size <= index < size:
        raise IndexError(f"{name} {index} is out of range for an extent of {size}")
    return index % size

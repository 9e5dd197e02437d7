"""The options of a halo exchange, checked and put in one form, so that equal requests compare equal."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .arguments import flag, flags, per_axis, per_side
from .layout import Layout, Width, widths

WALL_MODES = ("edge", "symmetric", "reflect")


@dataclass(frozen=True)
class Constant:
    """A wall's value in the array's dtype. Its bytes are compared, so NaN equals NaN and 0.0 is not -0.0."""

    raw: bytes
    dtype: np.dtype[Any]

    @property
    def value(self) -> object:
        return np.frombuffer(self.raw, self.dtype)[0]

    def __repr__(self) -> str:
        return _spelled(self.value)


def _spelled(value: Any) -> str:
    """Ranks compare this, so NumPy's print options must have no say in it."""
    if isinstance(value, np.ndarray) or (isinstance(value, np.void) and value.dtype.names):
        parts: Any = value
        return f"({', '.join(map(_spelled, parts))})"
    if isinstance(value, np.clongdouble):
        return f"complex({_spelled(value.real)}, {_spelled(value.imag)})"
    return np.format_float_scientific(value) if isinstance(value, np.longdouble) else repr(value.item())


# What lies beyond one end of an axis: "wrap", one of WALL_MODES, a constant, or nothing.
Beyond = str | Constant | None


@dataclass(frozen=True)
class HaloOptions:
    width: tuple[Width, ...]
    periodic: tuple[bool, ...]
    orthogonal: bool
    wall: tuple[tuple[Beyond, Beyond], ...]
    dtype: np.dtype[Any] = field(repr=False)

    def __hash__(self) -> int:
        return hash(self.outline)

    @property
    def arguments(self) -> dict[str, object]:
        return {
            "width": self.width,
            "periodic": self.periodic,
            "orthogonal": self.orthogonal,
            "wall": self.wall,
        }

    @cached_property
    def operands(self) -> NDArray[Any]:
        """A read-only cell for each side of each axis: its constant, or else zero."""
        zero = bytes(self.dtype.itemsize)
        raw = [side.raw if isinstance(side, Constant) else zero for sides in self.wall for side in sides]
        return np.frombuffer(b"".join(raw), self.dtype)

    @cached_property
    def zeroed(self) -> "HaloOptions":
        """With every constant at zero. That leaves the plan as it is, and is the linear part of a reflect."""
        return replace(self, wall=tuple([(_zeroed(lo), _zeroed(hi)) for lo, hi in self.wall]))

    @cached_property
    def outline(self) -> str:
        """The `repr`, with the word "value" for every constant."""
        return repr(replace(self, wall=tuple([(_worded(lo), _worded(hi)) for lo, hi in self.wall])))


def _worded(side: Beyond) -> Beyond:
    return "value" if isinstance(side, Constant) else side


def _zeroed(side: Beyond) -> Beyond:
    return Constant(bytes(len(side.raw)), side.dtype) if isinstance(side, Constant) else side


def halo_options(
    layout: Layout,
    dtype: np.dtype[Any],
    width: object = None,
    periodic: object = False,
    orthogonal: object = False,
    wall: object = None,
) -> HaloOptions:
    wraps = flags("periodic", periodic, len(layout.axes))
    walls: list[tuple[Beyond, Beyond]] = [(None, None)] * len(wraps)
    for k, entry in enumerate(() if wall is None else per_axis("wall", wall, len(walls))):
        lo, hi = map(_wall, per_side("wall", entry), (dtype, dtype))
        walls[k] = (None, None) if wraps[k] else (lo, hi)
    return HaloOptions(
        selected_widths(layout, width), wraps, flag("orthogonal", orthogonal), tuple(walls), dtype
    )


def selected_widths(layout: Layout, width: object) -> tuple[Width, ...]:
    if width is None:
        return layout.shadow
    selected = widths("width", width, layout.ndim)
    for k, (axis, entry) in enumerate(zip(layout.axes, selected, strict=True)):
        if not axis.full and (entry == "full" or entry[0] > axis.lo or entry[1] > axis.hi):
            raise ValueError(
                f"width={width!r} exceeds the shadow {layout.shadow[k]} of axis {k}; "
                "give a width per axis that fits, or make the array with a wider shadow"
            )
        if not axis.contiguous and entry not in ("full", (0, 0)):
            raise ValueError(f"width={width!r}: axis {k} is cyclic, so its width can only be 0 or 'full'")
    return selected


def _wall(value: object, dtype: np.dtype[Any]) -> Beyond:
    if value is None:
        return None
    if isinstance(value, str):
        if value in WALL_MODES:
            return str(value)
        if dtype.kind not in "SU":
            raise ValueError(
                f"wall={value!r} is unknown; give a number, 'edge', 'symmetric', 'reflect' or None, "
                "or use periodic=True to wrap"
            )
    return _constant(value, dtype)


def _constant(value: object, dtype: np.dtype[Any]) -> Constant:
    """Floating-point types may round the value; integers and strings must hold it exactly."""
    given = np.asarray(value)
    if given.ndim or (given.dtype.hasobject and not isinstance(value, int)):
        raise TypeError(f"wall={value!r} is no value for an array of {dtype}; give a number or a mode")
    cell = np.zeros((), dtype)
    if not _store(cell, given):
        raise ValueError(f"wall={value!r} does not fit the array's dtype {dtype}; give a value that does")
    return Constant(cell.tobytes(), dtype)


def _store(cell: NDArray[Any], given: NDArray[Any]) -> bool:
    kind = cell.dtype.kind
    if given.dtype.kind == "c" and kind != "c":
        return not given.imag and _store(cell, given.real)
    try:
        with np.errstate(all="raise", under="ignore"):
            cell[...] = given
    except (ArithmeticError, TypeError, ValueError):
        return False
    if kind in "SU":
        return bool(cell == given.astype(kind))
    return kind not in "biu" or bool(cell.item() == given.item())

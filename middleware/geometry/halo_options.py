"""The options of a halo exchange, checked and put in one form, so that equal requests compare equal."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .arguments import flag, flags, per_axis, per_side
from .axis import Axis
from .layout import Layout, Width, widths
from .selection import Selection
from .walls import Dirichlet, Neumann, PhysicalWall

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


class Profile:
    """The user's array of a wall's values. It is read in place, so only its identity counts."""

    def __init__(self, values: object) -> None:
        self.values = values

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Profile) and self.values is other.values

    def __hash__(self) -> int:
        return id(self.values)


@dataclass(frozen=True)
class Mirror:
    """A Dirichlet or Neumann wall. Each rank has its own value, so ranks compare only the rest."""

    is_dirichlet: bool
    on_point: bool
    value: Constant | Profile

    def __repr__(self) -> str:
        return f"{'Dirichlet' if self.is_dirichlet else 'Neumann'}(on_point={self.on_point})"


# What lies beyond one end of an axis: "wrap", one of WALL_MODES, a constant, a mirror, or nothing.
Beyond = str | Constant | Mirror | None


class Link(NamedTuple):
    """A seam: the `target` cells, beyond an end of `axis`, are `sign` times the `source` cells."""

    axis: int
    target: Selection
    source_slot: int
    """Counted from the target's own, among the arrays of a call."""
    source: Selection
    sign: int

    def __repr__(self) -> str:
        source = f"array {self.source_slot:+} of the call" if self.source_slot else "itself"
        cells = ", ".join(f"{each.start}:{each.stop}:{each.step}" for each in self.target.indices)
        return f"Seam([{cells}] as axes {self.target.axes}, {source}{self.source}, sign={self.sign})"


@dataclass(frozen=True)
class HaloOptions:
    width: tuple[Width, ...]
    periodic: tuple[bool, ...]
    orthogonal: bool
    wall: tuple[tuple[Beyond, Beyond], ...]
    dtype: np.dtype[Any] = field(repr=False)
    seams: tuple[Link, ...] = ()
    is_only_a_source: bool = field(default=False, repr=False)
    """Of the seams of another array in the call."""

    def __hash__(self) -> int:
        return hash(self.outline)

    @property
    def arguments(self) -> dict[str, object]:
        return {
            "width": self.width,
            "periodic": self.periodic,
            "orthogonal": self.orthogonal,
            "wall": self.wall,
            "seams": self.seams,
        }

    @cached_property
    def boundary_sides(self) -> set[tuple[int, int]]:
        """The (axis, side) of each end that has a mirror or a seam."""
        mirrored = {divmod(k, 2) for k, side in enumerate(self._sides) if isinstance(side, Mirror)}
        return mirrored | {(link.axis, int(link.target.indices[link.axis].start >= 0)) for link in self.seams}

    @property
    def plain_wall(self) -> Sequence[tuple[Beyond, Beyond]]:
        """With nothing at the `boundary_sides`."""
        left = [None if divmod(k, 2) in self.boundary_sides else side for k, side in enumerate(self._sides)]
        return list(zip(left[::2], left[1::2], strict=True))

    @property
    def _sides(self) -> tuple[Beyond, ...]:
        return sum(self.wall, ())

    @cached_property
    def operands(self) -> NDArray[Any]:
        """A read-only cell for each side of each axis: its number, or else zero. Then `negative_zero`."""
        return self._cells([side.value if isinstance(side, Mirror) else side for side in self._sides])

    @cached_property
    def signed(self) -> NDArray[Any]:
        """The `operands` on which the ranks must agree, with zeros for the others."""
        return self._cells(self._sides) if self.boundary_sides else self.operands

    @property
    def negative_zero(self) -> int:
        """The operand that a seam subtracts its cells from, which negates even a zero."""
        return 2 * len(self.wall)

    def _cells(self, values: Sequence[object]) -> NDArray[Any]:
        zero = np.zeros(1, self.dtype)
        raw = [value.raw if isinstance(value, Constant) else zero.tobytes() for value in values]
        last = np.negative(zero, out=zero) if self.dtype.kind in "fc" else zero
        return np.frombuffer(b"".join(raw) + last.tobytes(), self.dtype)

    @cached_property
    def profiles(self) -> dict[int, Profile]:
        """By the operand that each stands for."""
        mirrors = [(k, side.value) for k, side in enumerate(self._sides) if isinstance(side, Mirror)]
        return {k: value for k, value in mirrors if isinstance(value, Profile)}

    @cached_property
    def zeroed(self) -> "HaloOptions":
        """With every value at zero. That leaves the plan as it is, and is the linear part of a reflect."""
        zero = Constant(bytes(self.dtype.itemsize), self.dtype)
        return replace(self, wall=tuple([(_zeroed(lo, zero), _zeroed(hi, zero)) for lo, hi in self.wall]))

    @cached_property
    def outline(self) -> str:
        """The `repr`, with the word "value" for every constant."""
        return repr(replace(self, wall=tuple([(_worded(lo), _worded(hi)) for lo, hi in self.wall])))


def _worded(side: Beyond) -> Beyond:
    return "value" if isinstance(side, Constant) else side


def _zeroed(side: Beyond, zero: Constant) -> Beyond:
    if isinstance(side, Mirror):
        return replace(side, value=zero)
    return zero if isinstance(side, Constant) else side


def halo_options(
    layout: Layout,
    dtype: np.dtype[Any],
    width: object = None,
    periodic: object = False,
    orthogonal: object = False,
    wall: object = None,
) -> HaloOptions:
    wraps, selected = flags("periodic", periodic, len(layout.axes)), selected_widths(layout, width)
    if layout.has_ghosts:
        _refuse_ends(layout, wraps, wall)
    walls: list[tuple[Beyond, Beyond]] = [(None, None)] * len(wraps)
    for k, entry in enumerate(() if wall is None else per_axis("wall", wall, len(walls))):
        if isinstance(entry, np.ndarray) and entry.size > 2:
            raise ValueError(
                f"wall has an entry of shape {entry.shape}; pass a profile as mw.Dirichlet(profile)"
            )
        lo, hi = map(_wall, per_side("wall", entry), (dtype, dtype), (layout.axes[k],) * 2)
        walls[k] = (None, None) if wraps[k] else (lo, hi)
    for k, (axis, layers) in enumerate(zip(layout.axes, selected, strict=True)):
        if layers != "full" and not axis.full and (walls[k] != (None, None) or not axis.outer):
            _require_room(k, axis, layers, wraps[k], walls[k])
    return HaloOptions(selected, wraps, flag("orthogonal", orthogonal), tuple(walls), dtype)


def _refuse_ends(layout: Layout, wraps: tuple[bool, ...], wall: object) -> None:
    sides = (side for entry in per_axis("wall", wall, layout.ndim) for side in per_side("wall", entry))
    if any(wraps) or any(side is not None for side in sides):
        given = "periodic=True" if any(wraps) else f"wall={wall!r}"
        raise ValueError(
            f"{given}, but the array's shadow is a list of ghosts, which has no ends; leave that out, and "
            "give any other arrays of the call their own when you make them"
        )


def _require_room(
    k: int, axis: Axis, layers: tuple[int, int], wraps: bool, walls: tuple[Beyond, Beyond]
) -> None:
    for depth, wall in zip(layers, walls, strict=True):
        if depth and not axis.outer and (wraps or wall is not None):
            given, fix = ("periodic=True", False) if wraps else (f"wall={wall!r}", None)
            raise ValueError(
                f"{given} on axis {k}, which has no cells beyond its ends (outer_shadow=False); "
                f"give {fix} for that axis"
            )
        if isinstance(wall, Mirror) and axis.size and depth > axis.size - wall.on_point:
            raise ValueError(
                f"wall={wall!r} on axis {k} has {axis.size - wall.on_point} cells to mirror, too few for "
                f"{depth} layers; give a smaller width or shadow"
            )


def selected_widths(layout: Layout, width: object) -> tuple[Width, ...]:
    if width is None:
        return layout.shadow
    selected = widths("width", width, layout.ndim)
    if layout.has_ghosts:
        if selected not in (layout.shadow, ((0, 0),) * layout.ndim):
            raise ValueError(f"width={width!r}, but the array's shadow is a list of ghosts; leave width out")
        return selected
    for k, (axis, entry) in enumerate(zip(layout.axes, selected, strict=True)):
        if not axis.full and (entry == "full" or entry[0] > axis.lo or entry[1] > axis.hi):
            raise ValueError(
                f"width={width!r} exceeds the shadow {layout.shadow[k]} of axis {k}; "
                "give a width per axis that fits, or make the array with a wider shadow"
            )
        if not axis.contiguous and entry not in ("full", (0, 0)):
            raise ValueError(f"width={width!r}: axis {k} is cyclic, so its width can only be 0 or 'full'")
    return selected


def _wall(value: object, dtype: np.dtype[Any], axis: Axis) -> Beyond:
    if value is None:
        return None
    if value is Dirichlet or value is Neumann:
        raise TypeError(f"wall is the class {value.__name__}; write mw.{value.__name__}()")
    if isinstance(value, PhysicalWall):
        if dtype.kind not in "iufc":
            raise TypeError(
                f"wall={value!r} computes with cells, which dtype={dtype} does not allow; "
                "use a numeric dtype, or wall='symmetric'"
            )
        on_point = axis.staggered if value._on_point is None else value._on_point
        own = Profile(value._value) if value._is_profile else _constant(value._value, dtype)
        return Mirror(isinstance(value, Dirichlet), on_point, own)
    if isinstance(value, str):
        if value in WALL_MODES:
            return str(value)
        if dtype.kind not in "SU":
            raise ValueError(
                f"wall={value!r} is unknown; give a number, 'edge', 'symmetric', 'reflect' or None, "
                "mw.Dirichlet() or mw.Neumann(), or use periodic=True to wrap"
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

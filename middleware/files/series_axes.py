"""The dimensions of a series, where their cells lie, and which of them each field has."""

import json
from collections.abc import Mapping
from hashlib import blake2b
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..geometry.arguments import is_sequence, per_axis
from .disk import checked_name
from .fields import Field

TIME, FACE = "time", "_face"


class Variable(NamedTuple):
    """A field, as every step must have it."""

    dims: tuple[str, ...]
    shape: tuple[int, ...]
    dtype: str

    def __str__(self) -> str:
        return f"{np.dtype(self.dtype)} of shape {self.shape} along {self.dims}"


class Axes(NamedTuple):
    """The arguments of a `Series`, checked. Those that were not given are None or empty."""

    dims: tuple[str, ...]
    coords: dict[str, NDArray[Any]]
    spacing: tuple[float, ...] | None
    origin: tuple[float, ...] | None
    attrs: dict[str, Any]

    @classmethod
    def checked(cls, dims: Any, coords: object, spacing: object, origin: object, attrs: object) -> "Axes":
        if not (isinstance(dims, str) or is_sequence(dims)):
            raise TypeError(f"dims={dims!r}: pass a name for each axis, such as ('x', 'y')")
        names = tuple(checked_name(name, "dimension") for name in ([dims] if isinstance(dims, str) else dims))
        every = [*names, *(name + FACE for name in names)]
        if len({TIME, *every}) <= len(every):
            raise ValueError(
                f"dims={dims!r}: use each name once, and neither {TIME!r} nor another's name + {FACE!r}"
            )
        steps = _numbers("spacing", spacing, names)
        if steps and 0 in steps:
            raise ValueError(f"spacing={spacing!r}: pass the cells' sizes, which are not 0")
        return cls(names, _coords(coords, every), steps, _numbers("origin", origin, names), _attrs(attrs))

    def described(self) -> dict[str, Any]:
        """As JSON gives it back."""
        coords = {
            dim: blake2b(values.astype("<f8").tobytes(), digest_size=8).hexdigest()
            for dim, values in self.coords.items()
        }
        described: dict[str, Any] = json.loads(
            json.dumps(self._asdict() | {"coords": coords}, sort_keys=True)
        )
        return described

    def variables(self, fields: Mapping[str, Field]) -> dict[str, Variable]:
        """It raises if they do not fit each other, or the coordinates."""
        variables = {
            name: Variable(self._dims_of(name, field), field.shape, field.dtype.str)
            for name, field in fields.items()
        }
        lengths = [(f"coords[{dim!r}]", dim, values.size) for dim, values in self.coords.items()]
        lengths += [
            (f"the field {name!r}", dim, length)
            for name, variable in variables.items()
            for dim, length in zip(variable.dims, variable.shape, strict=True)
        ]
        first: dict[str, tuple[str, int]] = {}
        for holder, dim, length in lengths:
            base = self.base_of(dim)
            if (cells := length - (dim != base)) < 1:
                raise ValueError(f"{holder} has no cells along {base!r}; pass a wider section")
            if cells != first.setdefault(base, (holder, cells))[1]:
                raise ValueError(
                    f"{holder} has the length {length} along {dim!r}, but {first[base][0]} has "
                    f"{first[base][1]} cells there; make the shapes fit, or give it a series of its own"
                )
        return variables

    def base_of(self, dim: str) -> str:
        """The dimension of the cells that `dim` runs through, or between."""
        return dim if dim in self.dims else dim.removesuffix(FACE)

    def _dims_of(self, name: str, field: Field) -> tuple[str, ...]:
        kept = [axis for axis in field.selection.axes if axis is not None]
        if len(kept) < len(field.shape):
            raise ValueError(f"the field {name!r} has an axis that None added; leave that out")
        if len(kept) == len(self.dims):
            names = self.dims
        elif field.layout.ndim == len(self.dims) and kept == sorted(kept):
            names = tuple(self.dims[axis] for axis in kept)
        else:
            raise ValueError(
                f"the field {name!r} has shape {field.shape}, but dims={self.dims}; pass one with those "
                "axes, or a section of such an array that is not transposed, or give it a series of its own"
            )
        return tuple(
            dim + FACE * field.layout.axes[axis].staggered for dim, axis in zip(names, kept, strict=True)
        )


def _reals(name: str, value: object) -> NDArray[Any]:
    try:
        numbers = np.array(value)
    except ValueError:
        numbers = np.array(None)
    if (
        numbers.dtype.kind not in "iuf"
        or numbers.ndim != 1
        or not numbers.size
        or not np.isfinite(numbers).all()
    ):
        raise ValueError(f"{name}={value!r}: pass a sequence of finite real numbers")
    return numbers if numbers.itemsize in (4, 8) else numbers.astype(float)


def _numbers(name: str, value: object, dims: tuple[str, ...]) -> tuple[float, ...] | None:
    if isinstance(value, Mapping):
        if value.keys() != set(dims):
            raise ValueError(f"{name}={value!r}: give a number for each of {dims}")
        value = [value[dim] for dim in dims]
    return None if value is None else tuple(map(float, _reals(name, per_axis(name, value, len(dims)))))


def _coords(coords: object, dims: list[str]) -> dict[str, NDArray[Any]]:
    if coords is None:
        return {}
    if not isinstance(coords, Mapping):
        raise TypeError(f"coords is of type {type(coords).__name__}; pass a dict of arrays, by dimension")
    for dim in coords.keys() - set(dims):
        raise ValueError(f"coords has {dim!r}, which is no dimension; use some of {dims}")
    return {dim: _reals(f"coords[{dim!r}]", coords[dim]) for dim in dims if dim in coords}


def _attrs(attrs: object) -> dict[str, Any]:
    def plain(value: object) -> object:
        if not isinstance(value, np.ndarray | np.generic | Mapping):
            raise TypeError(f"it holds an object of type {type(value).__name__}")
        return dict(value) if isinstance(value, Mapping) else value.tolist()

    if attrs is not None and not isinstance(attrs, Mapping):
        raise TypeError(f"attrs={attrs!r}: pass a dict, such as {{'p': {{'units': 'Pa'}}}}")
    try:
        copy: dict[str, Any] = json.loads(json.dumps(attrs or {}, default=plain, allow_nan=False))
    except (TypeError, ValueError) as error:
        raise type(error)(
            f"attrs={attrs!r} does not fit in JSON ({error}); use text, finite numbers and lists"
        ) from None
    for name in *copy, *(inner for value in copy.values() if isinstance(value, dict) for inner in value):
        if not name.isprintable():
            raise ValueError(f"attrs has the name {name!r}; use printable text")
    return copy

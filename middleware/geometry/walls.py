"""The physical walls, as a user spells them."""

from numbers import Number
from typing import Any, NoReturn, Self

import numpy as np

from .arguments import flag


class Literal:
    """An argument that never changes, so a call with it can be replayed."""

    __slots__ = ()

    def __deepcopy__(self, _: object) -> Self:
        return self


class PhysicalWall(Literal):
    __slots__ = "_is_profile", "_on_point", "_value"

    def __init__(self, name: str, value: Any, on_point: object) -> None:
        self._is_profile = type(value) is not float and not isinstance(value, Number | np.generic)
        if self._is_profile and not hasattr(value, "dtype"):
            raise TypeError(
                f"{type(self).__name__}: {name}={value!r}; pass a number, or an ndarray as a profile"
            )
        self._value, self._on_point = value, None if on_point is None else flag("on_point", on_point)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, PhysicalWall) or (type(self), self._on_point) != (
            type(other),
            other._on_point,
        ):
            return False
        ours, theirs = self._value, other._value
        return ours is theirs or (
            not self._is_profile and type(ours) is type(theirs) and bool(ours == theirs)
        )

    def __hash__(self) -> int:
        return id(self._value) if self._is_profile else hash(self._value)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._refuse_copy() if self._is_profile else super().__reduce_ex__(protocol)

    def _refuse_copy(self) -> NoReturn:
        raise TypeError(
            f"{self} reads its profile in place, so it cannot be pickled; make another from the profile"
        )

    def __repr__(self) -> str:
        value = f"a profile of shape {tuple(self._value.shape)}" if self._is_profile else repr(self._value)
        place = "" if self._on_point is None else f", on_point={self._on_point}"
        return f"{type(self).__name__}({value}{place})"


class Dirichlet(PhysicalWall):
    """A `wall` at which the field is `value`: each ghost is `2 * value` minus its mirror image. Local.

    Parameters
    ----------
    value : number or ndarray
        An ndarray is a profile. It broadcasts against this rank's `padded` without the wall's axis, and is
        read anew at each exchange.
    on_point : bool, optional
        Whether the wall lies on the outermost point, or half a cell outside it. By default it lies on the
        point along a staggered axis. The program sets that point itself.

    Examples
    --------
    >>> u = mw.zeros(mw.Template(2, "*"), shadow=1, wall=mw.Dirichlet(5))
    >>> u.local = [1, 2]
    >>> u.reflect()
    >>> u.padded
    array([9., 1., 2., 8.])
    """

    __slots__ = ()

    def __init__(self, value: Any = 0, *, on_point: bool | None = None) -> None:
        super().__init__("value", value, on_point)


class Neumann(PhysicalWall):
    """A `wall` at which the field grows outwards by `step` per cell. Local.

    Parameters
    ----------
    step : number or ndarray
        The outward derivative times the cell's size. An ndarray is a profile, as for `Dirichlet`.
    on_point : bool, optional
        As for `Dirichlet`.

    Examples
    --------
    >>> u = mw.zeros(mw.Template(2, "*"), shadow=1, wall=mw.Neumann(10))
    >>> u.local = [1, 2]
    >>> u.reflect()
    >>> u.padded
    array([11.,  1.,  2., 12.])
    """

    __slots__ = ()

    def __init__(self, step: Any = 0, *, on_point: bool | None = None) -> None:
        super().__init__("step", step, on_point)

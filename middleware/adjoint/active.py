"""Active data: a value with its derivative beside it."""

from collections.abc import Callable
from operator import attrgetter
from typing import Any, NoReturn, Self

import numpy as np
from numpy.typing import NDArray

from ..arrays.array import Array
from ..arrays.memory import as_array, checked_array, is_array, refuse_wrapped_gpu_memory, runs_fortran_way
from ..binding.replay import Action, Replayer, replayed
from ..gpu.devices import allocate, assign, device_of, shares_memory


def is_differentiable(dtype: np.dtype[Any]) -> bool:
    return dtype.char in "fdgFDG" and dtype.isnative


def require_differentiable(name: str, dtype: np.dtype[Any]) -> None:
    if not is_differentiable(dtype):
        raise TypeError(
            f"{name} has dtype {dtype}, which carries no derivative; convert it to float32, float64 "
            "or a complex type, or pass it as it is in a call that has no active data and no mw.Operator"
        )


def memory_of(data: Any) -> NDArray[Any]:
    memory: NDArray[Any] = data.padded if isinstance(data, Array) else data
    return memory


def adopted(value: Any) -> Any:
    """An `Array` as it is, or else the memory of a local array."""
    if not isinstance(value, Array) and not is_array(value):
        raise TypeError(
            f"value is of type {type(value).__name__}; "
            "pass an ndarray or an mw.Array (for a number, np.array(x))"
        )
    return value if isinstance(value, Array) else as_array("value", value)


def derivative_for(value: Any, role: str, given: Any = None) -> Any:
    """Zeros like `value`, in the same kind of memory; or `given`, if it can serve."""
    memory = memory_of(value)
    require_differentiable("value", memory.dtype)
    if given is None:
        order = "F" if runs_fortran_way(memory) else "C"
        zeros = allocate(memory.shape, memory.dtype, order, device_of(memory))
        return value._twin(role, zeros) if isinstance(value, Array) else zeros
    if isinstance(given, Array) != isinstance(value, Array):
        raise TypeError(
            f"{role} is of type {type(given).__name__}; pass a {type(value).__name__}, like the value"
        )
    theirs = checked_array(role, memory_of(given))
    unlike = isinstance(value, Array) and (given._layout, given.nodes) != (value._layout, value.nodes)
    if unlike or (theirs.shape, theirs.dtype) != (memory.shape, memory.dtype):
        raise ValueError(f"{role} must have the shape, dtype and layout of the value; make it like that")
    if shares_memory(theirs, memory):
        raise ValueError(f"{role} shares memory with the value; pass a copy")
    return given if isinstance(given, Array) else theirs


class Active(Replayer):
    """A value and its derivative. Subscripts give active views, or for an `Array`, sides of a gmove."""

    _cells: Any = None
    """All of it as a `Buffer`, once a call has checked it."""

    def __init__(self, owner: Any, value: Any, derivative: Any, whole: "Active | None" = None) -> None:
        self._owner, self._value, self._derivative = owner, value, derivative
        self._whole = whole  # a tape zeroes an adjoint for as long as that lives

    @property
    def value(self) -> Any:
        """The array that was made active, not a copy. Assigning writes into it. Local."""
        return self._value

    @value.setter
    def value(self, values: Any) -> None:
        _assign(self._value, values)

    @property
    def local(self) -> Self:
        """The cells of an active `Array` that this rank owns, as an active ndarray. Local."""
        return self._block("local")

    @property
    def padded(self) -> Self:
        """This rank's cells of an active `Array` with their shadows, as an active ndarray. Local."""
        return self._block("padded")

    @property
    def T(self) -> Self:
        """The same cells, with the axes reversed. Local."""
        return self.transpose()

    def transpose(self, *axes: Any) -> Self:
        """The same cells, with the axes in another order. Local."""
        return self._part(lambda array: array.transpose(*axes))

    def beyond(self, axis: int, side: str) -> Any:
        """As `Array.beyond`, for a whole active `Array`. Local."""
        return self._value.beyond(axis, side)

    def __getitem__(self, key: Any) -> Self:
        keys = key if isinstance(key, tuple) else (key,)
        if not all(each is None or each is ... or type(each) is slice or _is_integer(each) for each in keys):
            raise IndexError(f"key={key!r} would copy active data; use integers and slices")
        if not any(each is ... for each in keys):
            keys = (*keys, ...)  # so that one cell is a view, too
        return self._part(lambda array: array[keys])

    def _block(self, name: str) -> Self:
        if not isinstance(self._value, Array):
            raise AttributeError(f"only a whole active mw.Array has .{name}; use {self} as it is")
        return self._part(attrgetter(name))

    def _part(self, cut: Callable[[Any], Any]) -> Self:
        return type(self)(self._owner, cut(self._value), cut(self._derivative), self._whole or self)

    @replayed
    def _exchange(self, operation: str, async_id: int | None, activations: int, *options: object) -> Action:
        """`activations` keeps a call from being replayed once the source of a seam may have become active."""
        action: Action = self._owner._halo_action(self, operation, async_id, options)
        return action

    def __array__(self, *_: object, **__: object) -> NoReturn:
        raise TypeError(f"{self} would lose its derivative; pass its .value")

    def __iter__(self) -> NoReturn:
        raise TypeError(f"{self} would lose its derivative; iterate over its .value")

    def __repr__(self) -> str:
        return f"Active(shape={self._value.shape}, dtype={self._value.dtype})"


class WithAdjoint(Active):
    """What `Tape.active` returns."""

    @property
    def adjoint(self) -> Any:
        """The adjoint, of the value's kind. Assigning writes into it. Local."""
        return self._derivative

    @adjoint.setter
    def adjoint(self, values: Any) -> None:
        _assign(self._derivative, values)


class WithTangent(Active):
    """What `Tangent.active` returns."""

    @property
    def tangent(self) -> Any:
        """The tangent, of the value's kind. Assigning writes into it. Local."""
        return self._derivative

    @tangent.setter
    def tangent(self, values: Any) -> None:
        _assign(self._derivative, values)


def value_of(data: Any) -> Any:
    return data._value if isinstance(data, Active) else data


def _is_integer(key: object) -> bool:
    return isinstance(key, int | np.integer) and not isinstance(key, bool)


def _assign(target: Any, values: Any) -> None:
    if values is not target:
        refuse_wrapped_gpu_memory("the value", values)
        assign(memory_of(target), memory_of(values))

"""Reductions over some nodes, of arrays in place and of scalars."""

import operator
from collections.abc import Callable
from functools import reduce
from math import isnan, nan
from typing import Any, TypeVar, cast, overload

import numpy as np
from mpi4py import MPI

from ..kernels.devices import assign, on_device, require_host, to_host
from ..runtime.agreement import another_call, gather_objects, show
from ..runtime.broadcast import in_parts
from .collectives import Call
from .memory import checked_array
from .operators import LOCATING, LOGICAL, OPERATORS, Values, operator_name, require_kind, winners
from .tasks import Target

T = TypeVar("T")
L = TypeVar("L")

_COMBINE: dict[str, Callable[[Any, Any], Any]] = {
    "sum": operator.add,
    "prod": operator.mul,
    "max": lambda a, b: a if a >= b or a != a else b,
    "min": lambda a, b: a if a <= b or a != a else b,
    "&": operator.and_,
    "|": operator.or_,
    "^": operator.xor,
}
# What a flag is where it holds and where it does not, so that the reduction itself computes "on any node".
_FLAGS = {"sum": (1.0, 0.0), "prod": (0.0, 1.0), "max": (1.0, 0.0), "min": (0.0, 1.0)}
# Reduced along with a scalar, these come out the same (or for a sum, added up) only if all use one operator.
_MARKS = {"sum": (1024, -1024), "prod": (0, 1), "max": (-3, 3), "min": (-5, 5)}
_EXACT_IN_A_FLOAT = 2**53


@overload
def reduction(
    value: T, op: str | MPI.Op = "sum", on: Target | None = None, async_id: int | None = None
) -> T: ...
@overload
def reduction(
    value: T, op: str, on: Target | None = None, async_id: int | None = None, *, location: L
) -> tuple[T, L]: ...
def reduction(
    value: Any,
    op: str | MPI.Op = "sum",
    on: Target | None = None,
    async_id: int | None = None,
    *,
    location: Any = None,
) -> Any:
    """Combine the nodes' values and return the result. An ndarray is combined in place, cell by cell.

    `op` is "sum", "prod", "max", "min", "&", "|", "^", "and", "or", "eqv" or "neqv". "firstmax", "firstmin",
    "lastmax" and "lastmin" take a `location`, an index or a tuple of them, and return `(value, location)`.
    Collective over `on`: nodes or a template section, and by default the executing nodes. Others keep theirs.
    """
    call = Call("reduction", on, async_id)
    if not call.nodes.is_member:
        return value if location is None else (value, location)
    if on_device(value) and async_id is None:
        copy = to_host(value)
        result = reduction(copy, cast(str, op), on, location=location)
        assign(value, copy)
        return value if location is None else (value, result[1])
    indices = [] if location is None else list(location) if isinstance(location, tuple) else [location]
    name = call.checked(
        lambda: _checked_operator(call, value, op, indices), lambda name: _described(name, value, indices)
    )
    if isinstance(value, np.ndarray) or name not in _MARKS:
        call.compare(_described(name, value, indices))
    if name in LOCATING:
        locate = _locate_in_arrays if isinstance(value, np.ndarray) else _locate_in_scalars
        value, indices = locate(call, name, value, indices)
        return value, tuple(indices) if isinstance(location, tuple) else indices[0]
    if isinstance(value, np.ndarray):
        return _reduce_array(call, name, value)
    if name in LOGICAL:
        return bool(_reduce_array(call, name, np.array(bool(value))))
    return _reduce_scalar(call, name, value)


def _described(name: str, value: object, indices: list[Any]) -> dict[str, object]:
    shape, dtype = (value.shape, value.dtype) if isinstance(value, np.ndarray) else ("a scalar", None)
    return {"op": name, "indices in location": len(indices), "shape": shape, "dtype": dtype}


def _checked_operator(call: Call, value: object, op: object, indices: list[Any]) -> str:
    name = operator_name(op)
    call.require_array("value", value)
    if isinstance(value, np.ndarray):
        require_kind(name, checked_array("value", value).dtype)
    elif isinstance(value, float | complex | np.generic):
        require_kind(name, np.dtype(type(value)))
    elif not isinstance(value, int):
        raise TypeError(f"value is a {type(value).__name__}; pass a number or a NumPy array, such as u.local")
    if name in LOCATING and not indices:
        raise TypeError(f"op={name!r} needs location=, the global index of the value or a tuple of indices")
    if indices and name not in LOCATING:
        raise TypeError(f"op={name!r} takes no location; use one of {LOCATING}")
    for index in indices:
        _check_index(index, value)
    return name


def _check_index(index: object, value: object) -> None:
    if not isinstance(value, np.ndarray):
        if not isinstance(index, int | np.integer):
            raise TypeError(f"location has the entry {index!r}; with a scalar value, pass integers")
        return
    require_host("the location of a reduction", index)
    array = checked_array("location", index)
    if array.dtype.kind not in "iu" or array.shape != value.shape:
        raise TypeError(
            f"location has an array of shape {array.shape} and dtype {array.dtype}; "
            f"pass integer arrays of the value's shape, {value.shape}"
        )


def _reduce_array(call: Call, name: str, values: Values) -> Values:
    _, encode, native = OPERATORS[name]
    buffer, op, decode = encode(values, native)

    def store() -> None:
        result = decode(buffer).reshape(values.shape)
        if not np.may_share_memory(result, values):
            np.copyto(values, result, casting="unsafe")

    call.complete([call.comm.Iallreduce(MPI.IN_PLACE, part, op) for part in in_parts(buffer)], store)
    return values


def _reduce_scalar(call: Call, name: str, value: Any) -> Any:
    """Nodes may differ in their types, as when one with no cells has the sum 0 and the others have floats.

    One reduction of floats serves the usual types, and tells the nodes when it cannot.
    """
    if name in _FLAGS:
        yes, no = _FLAGS[name]
        is_float = isinstance(value, float | np.float32 | np.float16)
        is_whole = isinstance(value, int | np.integer | np.bool_) and name != "prod"
        fits = is_float or (is_whole and abs(int(value)) * call.nodes.size <= _EXACT_IN_A_FLOAT)
        flags = (not fits, is_float, is_float and isnan(value))
        numbers = [float(value) if fits else no, *(yes if flag else no for flag in flags)]
        result, unfit, floats, nans = _reduce_marked(call, name, numbers)
        if unfit == no:
            return nan if nans != no else result if floats != no else int(result)
    return reduce(_COMBINE[name], gather_objects(call.comm, _plain(value), str(call)))


def _reduce_marked(call: Call, name: str, numbers: list[float]) -> list[float]:
    """Notices nodes that differ in the operator, with no second reduction."""
    # A minimum goes as a maximum, or it could wipe out what a node with the other left in the marks.
    sign, op = (-1, MPI.MAX) if name == "min" else (1, OPERATORS[name].op)
    buffer = np.array([*_MARKS[name], *(sign * number for number in numbers)])
    call.complete([call.comm.Iallreduce(MPI.IN_PLACE, buffer, op)], buffers=buffer)
    first, second, *results = buffer.tolist()
    times = call.nodes.size if name == "sum" else 1
    if (first / times, second / times) != _MARKS[name]:
        raise another_call(show("reduction", _described(name, 0.0, [])))
    return [sign * result for result in results]


def _plain(value: Any) -> Any:
    return value.item() if isinstance(value, np.generic) else value


def _locate_in_scalars(call: Call, name: str, value: Any, indices: list[Any]) -> tuple[Any, list[Any]]:
    offers = gather_objects(call.comm, (_plain(value), [int(index) for index in indices]), str(call))
    best = reduce(_COMBINE[name[-3:]], [offered for offered, _ in offers])
    ties = [offer for offer in offers if offer[0] == best or offer[0] != offer[0]]
    winner: tuple[Any, list[Any]] = (max if name.startswith("last") else min)(ties, key=lambda tie: tie[1])
    return winner


def _locate_in_arrays(call: Call, name: str, values: Values, indices: list[Any]) -> tuple[Any, list[Any]]:
    mine = np.empty(values.size, [("value", values.dtype), ("location", np.int64, (len(indices),))])
    mine["value"], mine["location"] = values.ravel(), np.stack([index.ravel() for index in indices], axis=-1)
    parts = [(part, np.empty((call.nodes.size, part.size), part.dtype)) for part in in_parts(mine)]

    def store() -> None:
        for part, offers in parts:
            part[...] = offers[winners(name, offers["value"], offers["location"]), np.arange(part.size)]
        for array, found in zip([values, *indices], [mine["value"], *mine["location"].T], strict=True):
            array[...] = found.reshape(values.shape)

    call.complete([call.comm.Iallgather(a.view(np.uint8), b.view(np.uint8)) for a, b in parts], store)
    return values, indices

"""Reductions over some nodes, of arrays in place and of scalars."""

import operator
import pickle
from collections.abc import Callable
from functools import reduce
from math import isnan, nan
from typing import Any, TypeVar, overload

import numpy as np
from mpi4py import MPI

from ..arrays.memory import checked_array
from ..arrays.tasks import Target
from ..compat.collective_buffers import Guarded, guarded_gather
from ..context.agreement import another_call, gathering, show
from ..context.broadcast import in_parts
from ..context.interrupts import significant_bytes
from ..gpu.devices import assign, on_device, require_host, to_host
from ..requests.composite import Steps
from .calls import Call, all_of
from .operators import LOCATING, LOGICAL, OPERATORS, Values, operator_name, require_kind, winners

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
    on_host = to_host(value) if on_device(value) and async_id is None else value
    indices = [] if location is None else list(location) if isinstance(location, tuple) else [location]
    name = call.parsed(lambda: _checked_operator(call, on_host, op, indices))
    is_array = isinstance(on_host, np.ndarray)

    def deliver(result: Any) -> Any:
        reduced, found = result if name in LOCATING else (result, [])
        if is_array:
            for array, cells in zip([on_host, *indices], [reduced, *found], strict=True):
                if not np.may_share_memory(array, cells):
                    np.copyto(array, cells.reshape(array.shape), casting="unsafe")
            if on_host is not value:
                assign(value, on_host)
            reduced, found = value, indices
        elif name in LOGICAL:
            reduced = bool(reduced[0])
        return _as_given(reduced, found, location)

    def sent() -> list[bytes]:
        given = on_host, *indices
        return [
            pickle.dumps(each) if isinstance(each, int) else significant_bytes(np.asarray(each))
            for each in given
        ]

    steps, compares = _steps(call, name, on_host, indices), is_array or name not in _MARKS
    result = call.run(_described(name, on_host, indices), steps, deliver, sent, compares)
    return result if async_id is None else _as_given(value, indices, location)


def _as_given(value: Any, indices: list[Any], location: object) -> Any:
    return (
        value if location is None else (value, tuple(indices) if isinstance(location, tuple) else indices[0])
    )


def _steps(call: Call, name: str, value: Any, indices: list[Any]) -> Steps[Any]:
    if name in LOCATING:
        locate = _locate_in_arrays if isinstance(value, np.ndarray) else _locate_in_scalars
        return locate(call, name, value, indices)
    if isinstance(value, np.ndarray):
        return _reduce_array(call, name, value)
    return (
        _reduce_array(call, name, np.array(bool(value)))
        if name in LOGICAL
        else _reduce_scalar(call, name, value)
    )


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


def _reduce_array(call: Call, name: str, values: Values) -> Steps[Values]:
    """A blocking call works on a copy, since an interrupt gives the array back to the program."""
    _, encode, native = OPERATORS[name]
    encoded, op, decode = encode(values, native)
    if call.async_id is None and np.may_share_memory(encoded, values):
        encoded = encoded.copy()
    guarded = Guarded(in_parts(encoded), op)

    def steps() -> Steps[Values]:
        yield from all_of(call.comm.Iallreduce(MPI.IN_PLACE, each, guarded.op) for each in guarded.buffers)
        guarded.write_back()
        return decode(encoded)

    return steps()


def _reduce_scalar(call: Call, name: str, value: Any) -> Steps[Any]:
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
        result, unfit, floats, nans = yield from _reduce_marked(call, name, numbers)
        if unfit == no:
            return nan if nans != no else result if floats != no else int(result)
    return reduce(_COMBINE[name], (yield from gathering(call.comm, _plain(value))))


def _reduce_marked(call: Call, name: str, numbers: list[float]) -> Steps[list[float]]:
    """Notices nodes that differ in the operator, with no second reduction."""
    # A minimum goes as a maximum, or it could wipe out what a node with the other left in the marks.
    sign, op = (-1, MPI.MAX) if name == "min" else (1, OPERATORS[name].op)
    buffer = np.array([*_MARKS[name], *(sign * number for number in numbers)])
    yield call.comm.Iallreduce(MPI.IN_PLACE, buffer, op)
    first, second, *results = buffer.tolist()
    times = call.nodes.size if name == "sum" else 1
    if (first / times, second / times) != _MARKS[name]:
        raise another_call(show("reduction", _described(name, 0.0, [])))
    return [sign * result for result in results]


def _plain(value: Any) -> Any:
    return value.item() if isinstance(value, np.generic) else value


def _locate_in_scalars(call: Call, name: str, value: Any, indices: list[Any]) -> Steps[tuple[Any, list[Any]]]:
    offers = yield from gathering(call.comm, (_plain(value), [int(index) for index in indices]))
    best = reduce(_COMBINE[name[-3:]], [offered for offered, _ in offers])
    ties = [offer for offer in offers if offer[0] == best or offer[0] != offer[0]]
    winner: tuple[Any, list[Any]] = (max if name.startswith("last") else min)(ties, key=lambda tie: tie[1])
    return winner


def _locate_in_arrays(
    call: Call, name: str, values: Values, indices: list[Any]
) -> Steps[tuple[Any, list[Any]]]:
    mine = np.empty(values.size, [("value", values.dtype), ("location", np.int64, (len(indices),))])
    mine["value"], mine["location"] = values.ravel(), np.stack([index.ravel() for index in indices], axis=-1)
    parts = [(part, *guarded_gather(part.view(np.uint8), call.nodes.size)) for part in in_parts(mine)]

    def steps() -> Steps[tuple[Any, list[Any]]]:
        yield from all_of(call.comm.Iallgather(*buffers) for _, _, buffers in parts)
        for part, raw, _ in parts:
            offers = raw[:, : part.nbytes].view(part.dtype)
            part[...] = offers[winners(name, offers["value"], offers["location"]), np.arange(part.size)]
        return mine["value"], list(mine["location"].T)

    return steps()

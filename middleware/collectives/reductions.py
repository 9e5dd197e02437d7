"""Reductions over some nodes, of arrays in place and of scalars."""

import operator
import pickle
from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any, TypeVar, overload

import numpy as np
from mpi4py import MPI

from ..arrays.memory import checked_array
from ..arrays.tasks import Target
from ..binding import _core
from ..binding.replay import shortcut
from ..compat.collective_buffers import Guarded, guarded_gather
from ..context.agreement import gathering
from ..context.counts import in_parts
from ..context.interrupts import Offer, significant_bytes
from ..geometry.arguments import flags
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


@overload
def reduction(
    value: T, op: str | MPI.Op = "sum", on: Target | None = None, async_id: int | None = None
) -> T: ...
@overload
def reduction(
    value: T,
    op: str,
    on: Target | None = None,
    async_id: int | None = None,
    *,
    location: L,
    descending: Any = False,
) -> tuple[T, L]: ...
@shortcut
def reduction(
    value: Any,
    op: str | MPI.Op = "sum",
    on: Target | None = None,
    async_id: int | None = None,
    *,
    location: Any = None,
    descending: Any = False,
) -> Any:
    """Combine the values of some nodes. Collective over `on`; other ranks get their own value back.

    Parameters
    ----------
    value : number, tuple of numbers or ndarray
        This node's. A tuple is combined entry by entry, and an ndarray cell by cell and in place.
    op : str or MPI.Op
        "sum", "prod", "max", "min", "&", "|", "^", "and", "or", "eqv" or "neqv"; or with a `location`,
        "firstmax", "firstmin", "lastmax" or "lastmin".
    on : Nodes, Template or template section, optional
        The nodes that take part: by default, the executing ones.
    async_id : int, optional
        With one, the value must be an ndarray, which is off limits until `wait_async`.
    location : int, tuple of int or ndarray, optional
        The global index of the value.
    descending : bool or sequence of bool
        For the whole `location` or each of its indices: whether that loop runs downwards, so that a
        larger index comes first.

    Returns
    -------
    number, tuple or ndarray
        The result, with the same bits on every node; with a `location`, `(value, location)`.

    Examples
    --------
    >>> mw.reduction((1, 0.5), "max")
    (1, 0.5)
    >>> mw.reduction(1) == MPI.COMM_WORLD.size
    True
    """
    call = Call("reduction", on, async_id)
    if not call.nodes.is_member:
        return value if location is None else (value, location)
    on_host = to_host(value) if on_device(value) and async_id is None else value
    indices = [] if location is None else list(location) if isinstance(location, tuple) else [location]
    name, flips = call.parsed(
        lambda: (_checked_operator(call, on_host, op, indices), _flips(descending, indices))
    )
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
        return _as_given(reduced, found, location)

    def sent() -> list[bytes]:
        given = *(on_host if isinstance(on_host, tuple) else [on_host]), *indices
        return [
            pickle.dumps(each) if isinstance(each, int) else significant_bytes(np.asarray(each))
            for each in given
        ]

    arguments = _described(name, on_host, indices) | (
        {"descending": tuple(map(bool, flips))} if flips else {}
    )
    result = call.run(arguments, *ways_of(call, name, on_host, indices, flips), deliver, sent)
    return result if async_id is None else _as_given(value, indices, location)


def _flips(descending: object, indices: list[Any]) -> list[int]:
    """For each index, the bits to flip. Flipping all turns its order round, and cannot overflow."""
    if not indices and descending is not False:
        raise TypeError(f"descending={descending!r} orders a location, but there is none; leave it out")
    return [-each for each in flags("descending", descending, len(indices))]


def _as_given(value: Any, indices: list[Any], location: object) -> Any:
    return (
        value if location is None else (value, tuple(indices) if isinstance(location, tuple) else indices[0])
    )


def ways_of(
    call: Call, name: str, value: Any, indices: list[Any], flips: Sequence[int] = ()
) -> tuple[Offer, Callable[[Any], object], Callable[[], Steps[Any]]]:
    """By a tally and by MPI. A blocking call takes a copy, since an interrupt gives the array back."""
    if name in LOCATING:
        locate = _locate_in_arrays if isinstance(value, np.ndarray) else _locate_in_scalars
        steps = locate(call, name, value, indices, flips)
        return Offer(declines=True), _as_it_is, lambda: steps
    if not isinstance(value, np.ndarray):
        return Offer(value, name), _as_it_is, partial(_reduce_numbers, call, name, value)
    if call.async_id is not None and value.nbytes > _core.MOST_SMALL_BYTES:
        return Offer(declines=True), _as_it_is, partial(_reduce_array, call, name, value)
    copy = np.array(value, value.dtype.newbyteorder("="), order="C")
    return (
        Offer(copy, name),
        partial(np.frombuffer, dtype=copy.dtype),
        partial(_reduce_array, call, name, copy),
    )


def _as_it_is(value: T) -> T:
    return value


def _described(name: str, value: object, indices: list[Any]) -> dict[str, object]:
    kind = f"a tuple of {len(value)}" if isinstance(value, tuple) else "a scalar"
    shape, dtype = (value.shape, value.dtype) if isinstance(value, np.ndarray) else (kind, None)
    return {"op": name, "indices in location": len(indices), "shape": shape, "dtype": dtype}


def _checked_operator(call: Call, value: object, op: object, indices: list[Any]) -> str:
    name = operator_name(op)
    call.require_array("value", value)
    if isinstance(value, np.ndarray):
        require_kind(name, checked_array("value", value).dtype)
    elif isinstance(value, tuple) and name not in LOCATING:
        for k, entry in enumerate(value):
            _check_number(f"value[{k}]", entry, name, "pass a tuple of numbers")
    else:
        _check_number(
            "value", value, name, "pass a number or a NumPy array; an mw.Array has sum(), min() and max()"
        )
    if name in LOCATING and not indices:
        raise TypeError(f"op={name!r} needs location=, the global index of the value or a tuple of indices")
    if indices and name not in LOCATING:
        raise TypeError(f"op={name!r} takes no location; use one of {LOCATING}")
    for index in indices:
        _check_index(index, value)
    return name


def _check_number(name: str, value: object, op: str, advice: str) -> None:
    if isinstance(value, float | complex | np.generic):
        require_kind(op, np.dtype(type(value)))
    elif not isinstance(value, int):
        raise TypeError(f"{name} is of type {type(value).__name__}; {advice}")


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
    _, encode, native = OPERATORS[name]
    encoded, op, decode = encode(values, native)
    guarded = Guarded(in_parts(encoded), op)
    yield from all_of(call.comm.Iallreduce(MPI.IN_PLACE, each, guarded.op) for each in guarded.buffers)
    guarded.write_back()
    return decode(encoded)


def _reduce_numbers(call: Call, name: str, value: Any) -> Steps[Any]:
    """In Python's own arithmetic, so the nodes may differ in their types, and integers have no limit."""
    entries = value if isinstance(value, tuple) else (value,)
    if name in LOGICAL:
        results = (yield from _reduce_array(call, name, np.array(list(map(bool, entries)), bool))).tolist()
    else:
        offers = yield from gathering(call.comm, list(map(_plain, entries)))
        results = [reduce(_COMBINE[name], column) for column in zip(*offers, strict=True)]
    return tuple(results) if isinstance(value, tuple) else results[0]


def _plain(value: Any) -> Any:
    return value.item() if isinstance(value, np.generic) else value


def _locate_in_scalars(
    call: Call, name: str, value: Any, indices: list[Any], flips: Sequence[int]
) -> Steps[tuple[Any, list[Any]]]:
    offers = yield from gathering(call.comm, (_plain(value), [int(index) for index in indices]))
    best = reduce(_COMBINE[name[-3:]], [offered for offered, _ in offers])
    ties = [offer for offer in offers if offer[0] == best or offer[0] != offer[0]]
    winner: tuple[Any, list[Any]] = (max if name.startswith("last") else min)(
        ties, key=lambda tie: list(map(operator.xor, tie[1], flips))
    )
    return winner


def _locate_in_arrays(
    call: Call, name: str, values: Values, indices: list[Any], flips: Sequence[int]
) -> Steps[tuple[Any, list[Any]]]:
    mine = np.empty(values.size, [("value", values.dtype), ("location", np.int64, (len(indices),))])
    mine["value"], mine["location"] = values.ravel(), np.stack([index.ravel() for index in indices], axis=-1)
    parts = [(part, *guarded_gather(part.view(np.uint8), call.nodes.size)) for part in in_parts(mine)]

    def steps() -> Steps[tuple[Any, list[Any]]]:
        yield from all_of(call.comm.Iallgather(*buffers) for _, _, buffers in parts)
        for part, raw, _ in parts:
            offers = raw[:, : part.nbytes].view(part.dtype)
            part[...] = offers[
                winners(name, offers["value"], offers["location"] ^ flips), np.arange(part.size)
            ]
        return mine["value"], list(mine["location"].T)

    return steps()

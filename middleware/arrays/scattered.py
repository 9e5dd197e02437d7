"""take and put: each rank reads or writes any cells of an array, which it names by arrays of indices."""

from collections.abc import Sequence
from functools import lru_cache
from itertools import accumulate, product
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..geometry.arguments import require_writable
from ..gpu.devices import pick, placed_like, store, to_host
from ..transfer.sparse_exchange import Agreed, Form, Packets
from .assignment import local_values
from .index_arrays import Indices, integers, located, node_numbers, stable_order
from .memory import is_array
from .migration import depart
from .share import Share
from .tasks import require_members

_INDEX: Form = np.dtype(np.intp), ()


def take(array: Share, index: object) -> NDArray[Any] | None:
    require_members("take", array.nodes)
    if not array.nodes.is_member:
        return None
    exchange, padded = array.nodes._sparse_exchange(), array.padded
    try:
        shape, owners, places = _located(array, index)
        questions = depart(exchange, owners, places)
    except Exception as error:
        exchange.refuse("take", error)
        raise
    asking = _call("take", array.subject, (_INDEX,) * len(places))
    answering = _call("the answers of take", array.subject, ((padded.dtype, ()),))
    own: Packets = {}

    def answer(asked: Packets) -> Packets:
        found = pick(_owned(array), questions.joined(asked, asking.width))
        counts = {rank: len(packet) // asking.width for rank, packet in asked.items()}
        counts = dict(sorted({**counts, exchange.rank: len(owners) - questions.count_leaving}.items()))
        answers = {
            rank: found[stop - count : stop].view(np.uint8)
            for (rank, count), stop in zip(counts.items(), accumulate(counts.values()), strict=True)
        }
        own[exchange.rank] = answers.pop(exchange.rank)
        return answers

    answers = exchange.ask(asking, questions.packets, answering, answer) | own
    in_order = np.concatenate([np.frombuffer(answers[rank], np.uint8) for rank in sorted(answers)])
    cells = np.empty(len(owners), padded.dtype)
    cells[stable_order(owners, exchange.size)] = in_order.view(padded.dtype)
    return placed_like(padded, cells.reshape(shape))


def put(array: Share, index: object, values: object, op: object) -> None:
    require_members("put", array.nodes)
    if not array.nodes.is_member:
        return
    exchange, dtype = array.nodes._sparse_exchange(), array.padded.dtype
    try:
        if not isinstance(op, str) or op not in ("set", "sum"):
            raise ValueError(f"op={op!r}: pass 'set' or 'sum'")
        if op == "sum" and dtype.kind not in "iufcm":
            raise TypeError(f"op='sum' adds cells, which dtype={dtype} does not allow; use a numeric dtype")
        require_writable(array.subject, array.padded)
        shape, owners, places = _located(array, index)
        entries = depart(
            exchange, *_for_each_replica(array, owners, [*places, _values(values, dtype, shape, op == "sum")])
        )
    except Exception as error:
        exchange.refuse("put", error)
        raise
    call = _call("put", array.subject, (*[_INDEX] * len(places), (dtype, ())), op)
    *places, cells = entries.joined(exchange.run(call, entries.packets), call.width)
    store(_owned(array), places, cells, adds=op == "sum")


@lru_cache(64)
def _call(operation: str, subject: str, forms: tuple[Form, ...], op: str | None = None) -> Agreed:
    return Agreed.on(operation, {"array": subject} | ({"op": op} if op else {}), forms)


def _located(array: Share, index: object) -> tuple[tuple[int, ...], Indices, list[Indices]]:
    """The shape of the index; and flat, each cell's owner and its place in that one's `_owned`."""
    layout = array.layout
    if not isinstance(index, tuple):
        if layout.ndim > 1:
            raise TypeError(
                f"index is of type {type(index).__name__}; pass a tuple with an array for each axis"
            )
        index = (index,)
    coords, local = located(layout, index)
    shape = coords[0].shape
    places = [
        np.broadcast_to(integers("index", entry) % axis.size, shape).ravel() if axis.full else own.ravel()
        for axis, entry, own in zip(layout.axes, index, local, strict=True)
    ]
    return shape, node_numbers(layout, coords, array.nodes.coords).ravel(), places


def _owned(array: Share) -> NDArray[Any]:
    """`padded` without the shadows in front, so that a place does not depend on how wide those are here."""
    coords = array.nodes.coords or ()
    return array.padded[tuple(slice(axis.before(axis.coord(coords)), None) for axis in array.layout.axes)]


def _values(values: object, dtype: np.dtype[Any], shape: tuple[int, ...], adds: bool) -> NDArray[Any]:
    if isinstance(values, np.ndarray) and not values.size:  # it may have any dtype, as `np.array([])` has
        values = np.empty(values.shape, dtype)
    given = to_host(local_values("values", values, dtype))
    if adds and dtype.kind in "iu" and not is_array(values) and not np.array_equal(given, np.asarray(values)):
        raise TypeError(f"values has fractions, which a sum in {dtype} would lose; round them, or use floats")
    cells = np.empty(shape, dtype)
    try:
        with np.errstate(all="ignore"):
            cells[...] = given
    except ValueError:
        raise ValueError(
            f"values has shape {given.shape}; pass one that broadcasts to the index's, {shape}"
        ) from None
    return cells.reshape(-1)


def _for_each_replica(
    array: Share, owners: Indices, columns: Sequence[NDArray[Any]]
) -> tuple[Indices, list[NDArray[Any]]]:
    """`owners` are in line with this rank. Every other node that holds the cell must get it too."""
    layout, mine = array.layout, array.nodes.coords or ()
    if not layout.replicated:
        return owners, list(columns)
    shape = layout.grid.shape
    lines = [range(extent) if k in layout.replicated else [mine[k]] for k, extent in enumerate(shape)]
    shifts = np.ravel_multi_index(tuple(np.transpose(list(product(*lines)))), shape) - array.nodes.rank
    return np.add.outer(shifts, owners).ravel(), [np.tile(each, len(shifts)) for each in columns]

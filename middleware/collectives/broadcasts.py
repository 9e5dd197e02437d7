"""Broadcasts over some nodes, of arrays in place and of objects."""

import pickle
from typing import Any, NamedTuple, TypeVar, cast

import numpy as np
from numpy.typing import NDArray

from ..arrays.memory import checked_array, checked_dtype, refuse_wrapped_gpu_memory
from ..arrays.tasks import Target
from ..binding import _core
from ..binding.replay import shortcut
from ..compat.collective_buffers import Guarded
from ..context.broadcast import broadcasting, pickle_of, value_of
from ..context.counts import in_parts
from ..context.interrupts import Offer, significant_bytes
from ..gpu.devices import assign, on_device, to_host
from ..requests.composite import Steps
from .calls import Call, all_of, node_number

T = TypeVar("T")

_CHUNK_BYTES = 1 << 20

_core.engine.pickle, _core.engine.unpickle = pickle.dumps, value_of


class _Outline(NamedTuple):
    shape: tuple[int, ...]
    dtype: np.dtype[Any]

    def __repr__(self) -> str:
        return repr(tuple(self))


@shortcut
def bcast(value: T, root: int | Target = 0, on: Target | None = None, async_id: int | None = None) -> T:
    """Give all the nodes the root's value. Collective over `on`; other ranks get `value` back.

    Parameters
    ----------
    value : ndarray or object
        An ndarray is filled in place. Anything else that pickles is just returned, and the other nodes may
        pass None for either.
    root : int, Nodes or template section
        A number among the nodes, or one node or template cell.
    on : Nodes, Template or template section, optional
        The nodes that take part: by default, the executing ones.
    async_id : int, optional
        With one, all pass an ndarray, which is off limits until `wait_async`.

    Returns
    -------
    ndarray or object
        The root's value.

    Examples
    --------
    >>> mw.bcast({"dt": 0.1} if MPI.COMM_WORLD.rank == 0 else None)
    {'dt': 0.1}
    """
    call = Call("bcast", on, async_id)
    if not call.nodes.is_member:
        return value
    on_host = to_host(value) if on_device(value) and async_id is None else value
    source = call.parsed(lambda: _checked_root(call, on_host, root))
    if async_id is None:
        return cast(T, _broadcast_now(call, value, on_host, source))
    _start_broadcast(call, cast(NDArray[Any], value), source)
    return value


def _offer_of(call: Call, array: NDArray[Any], root: int) -> Offer:
    if array.nbytes > (call.turns.most_broadcast_bytes if call.async_id is None else _core.MOST_SMALL_BYTES):
        return Offer(declines=True)
    return Offer(
        np.array(array, order="C") if call.nodes.rank == root else np.empty(array.shape, array.dtype),
        root=root,
    )


def _start_broadcast(call: Call, array: NDArray[Any], root: int) -> None:
    def by_mpi() -> Steps[NDArray[np.uint8]]:
        guarded = Guarded(in_parts(raw := _bytes_of(array)))
        yield from all_of(call.comm.Ibcast(each, root) for each in guarded.buffers)
        if call.nodes.rank != root:
            guarded.write_back()
        return raw

    def deliver(raw: Any) -> None:
        if call.nodes.rank != root and not np.may_share_memory(raw, array):
            array[...] = np.frombuffer(raw, array.dtype).reshape(array.shape)

    call.run({"root": root, "value": _outline(array)}, _offer_of(call, array, root), bytes, by_mpi, deliver)


def _broadcast_now(call: Call, value: object, on_host: Any, root: int) -> object:
    """Through MPI the root first says what it has, so others may pass None, or hear of a wrong array."""
    is_root, outline = call.nodes.rank == root, _outline(on_host)
    header = pickle_of(outline or value) if is_root else b""
    cells = np.asarray(on_host, order="C") if outline else None

    def read(result: bytearray) -> tuple[Any, Any]:
        if outline is None:
            return None, value_of(result)
        return outline, np.frombuffer(result, outline.dtype).reshape(outline.shape)

    def by_mpi() -> Steps[tuple[Any, Any]]:
        """MPI gets copies of a chunk at a time, since an interrupt gives the array back to the program."""
        nonlocal cells
        theirs = value_of((yield from broadcasting(call.comm, header, root)))
        if not isinstance(theirs, _Outline):
            return None, theirs
        cells = cells if cells is not None and theirs == outline else np.empty(*theirs)
        buffer = np.empty(min(cells.nbytes, _CHUNK_BYTES), np.uint8)
        for start in range(0, cells.nbytes, _CHUNK_BYTES):
            chunk, place = buffer[: cells.nbytes - start], slice(start, start + _CHUNK_BYTES)
            if is_root:
                chunk[:] = _bytes_of(cells)[place]
            yield call.comm.Ibcast(chunk, root)
            if not is_root:
                _bytes_of(cells)[place] = chunk
        return theirs, cells

    def let_go() -> object:
        """What this rank sends. From here on the steps use a copy of the array."""
        nonlocal cells
        cells = None if cells is None else cells.copy()
        return header, is_root and cells is not None and significant_bytes(cells)

    def deliver(received: tuple[Any, Any]) -> object:
        theirs, other = received
        if outline not in (None, theirs):
            raise ValueError(
                f"bcast: value has (shape, dtype) {outline}, but the root has "
                f"{theirs or f'a {type(other).__name__}'}; pass an array like the root's, or None"
            )
        if outline and not is_root and (on_host is not value or not np.may_share_memory(other, on_host)):
            assign(cast(NDArray[Any], value), other)
        return value if outline or is_root else other

    offer = Offer(header, root=root) if cells is None else _offer_of(call, cells, root)
    return call.run({"root": root}, offer, read, by_mpi, deliver, let_go)


def _checked_root(call: Call, value: object, root: object) -> int:
    source = node_number("root", root, call.nodes)
    call.require_array("value", value)
    if isinstance(value, np.ndarray):
        refuse_wrapped_gpu_memory("value", value)
        checked_dtype(value.dtype)
        if call.nodes.rank != source or isinstance(value, np.ma.MaskedArray):
            checked_array("value", value)
    return source


def _outline(value: object) -> _Outline | None:
    return _Outline(value.shape, value.dtype) if isinstance(value, np.ndarray) else None


def _bytes_of(array: NDArray[Any]) -> NDArray[np.uint8]:
    """A view, if the array is in C order."""
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)

"""Barriers and broadcasts over some nodes, and what they share with reductions."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeVar, cast

import numpy as np
from mpi4py import MPI
from numpy.typing import NDArray

from ..arrays.memory import checked_array, checked_dtype, refuse_wrapped_gpu_memory
from ..arrays.nodes import Nodes
from ..arrays.tasks import Target, nodes_of, require_members
from ..binding import _core
from ..compat.collective_buffers import Guarded
from ..context.agreement import agree, agreement, another_call, ballot, show
from ..context.broadcast import broadcasting, in_parts, pickle_of, value_of
from ..context.interrupts import in_turn, significant_bytes, turns_of
from ..geometry.arguments import position
from ..gpu.devices import assign, on_device, require_host, to_host
from ..requests.async_ids import checked_async_id, join_async
from ..requests.composite import Steps
from ..requests.lifetime import require_mpi
from ..requests.settings import settings

T = TypeVar("T")

_CHUNK_BYTES = 1 << 20


class Call:
    """One call of a collective operation `on` some nodes: by default, the executing ones."""

    def __init__(self, operation: str, on: Target | None, async_id: int | None) -> None:
        require_mpi(operation)
        self.operation, self.nodes = operation, Nodes() if on is None else nodes_of(on)
        self.async_id = None if async_id is None else checked_async_id(async_id)
        require_members(operation, self.nodes)

    @property
    def comm(self) -> MPI.Intracomm:
        return self.nodes._private_comm()

    def parsed(self, parse: Callable[[], T]) -> T:
        """`parse()`. In check mode, if it raises, the other nodes raise too."""
        try:
            return parse()
        except Exception as error:
            if settings().check:
                agree(self.comm, self.operation, {}, error)
            raise

    def run(
        self,
        arguments: Mapping[str, object],
        steps: Steps[Any],
        deliver: Callable[[Any], object] | None = None,
        sent: Callable[[], object] = lambda: None,
        compares: bool = False,
    ) -> Any:
        """What `deliver` makes of the result of `steps`; or None, if it is left for the async wait.

        All nodes raise if they differ in their `arguments`: in check mode, or if the call `compares` them,
        since MPI takes them on trust. The steps of an async call must make all their MPI calls at once.
        """
        comm, checks = self.comm, settings().check
        if checks:
            arguments = {**arguments, "asynchronous": self.async_id is not None}
        compares = checks or (compares and self.nodes.size > 1)
        if self.async_id is None:
            if compares:
                steps = in_turn(agreement(comm, self.operation, arguments), steps)
            return turns_of(comm).run((self.operation, arguments), steps, self, sent, deliver)
        if checks:
            agree(comm, self.operation, arguments)
        elif compares:
            steps = _beside_a_vote(comm, show(self.operation, arguments), steps)
        return join_async(self.async_id, turns_of(comm).start(steps, self, deliver))

    def require_array(self, name: str, value: object) -> None:
        require_host(f"an async {self.operation}", value)
        if self.async_id is not None and not isinstance(value, np.ndarray):
            raise TypeError(
                f"{name} is a {type(value).__name__}, which an async {self.operation} cannot update; "
                f"pass np.array({name}), and read it after the wait"
            )

    def __str__(self) -> str:
        return f"{self.operation} waiting for all of {self.nodes} to call it"


def _beside_a_vote(comm: MPI.Intracomm, shown: dict[str, str], steps: Steps[T]) -> Steps[T]:
    """Compares a call with no wait at its start, so its data is on the way before the nodes know."""
    vote = comm.Iallreduce(MPI.IN_PLACE, largest := ballot(shown), MPI.MAX)
    first = next(steps)
    yield vote
    if largest[0] != -largest[1]:
        _core.keep_forever(steps)  # MPI may never end calls that do not match, nor let go of their buffers
        raise another_call(shown)
    yield first
    return (yield from steps)


def all_of(calls: Iterable[MPI.Request]) -> Steps[None]:
    """One step for the MPI calls that a generator makes."""
    natives = list(calls)
    yield lambda: all(map(MPI.Request.Test, natives))  # Testall would hide the class of an error


def barrier(on: Target | None = None, async_id: int | None = None) -> None:
    """Return, or complete `async_id`, once all the nodes have called this.

    Collective over `on`: nodes or a template section, and by default the executing nodes. Others go on.
    """
    meet("barrier", on, async_id)


def meet(operation: str, on: Target | None, async_id: int | None) -> None:
    call = Call(operation, on, async_id)
    if call.nodes.is_member:
        call.run({}, all_of(comm.Ibarrier() for comm in [call.comm]))


def bcast(value: T, root: int | Target = 0, on: Target | None = None, async_id: int | None = None) -> T:
    """Return the root's `value`. An ndarray is filled in place; anything else that pickles is just returned.

    `root` is a number among the nodes, or one node or template cell. With `async_id`, all pass an ndarray.
    Collective over `on`: nodes or a template section, and by default the executing nodes. Others get `value`.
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


def _start_broadcast(call: Call, array: NDArray[Any], root: int) -> None:
    raw = _bytes_of(array)
    guarded = Guarded(in_parts(raw))

    def deliver(_: None) -> None:
        if call.nodes.rank != root:
            guarded.write_back()
            if not array.flags.c_contiguous:
                array[...] = raw.view(array.dtype).reshape(array.shape)

    steps = all_of(call.comm.Ibcast(each, root) for each in guarded.buffers)
    call.run({"root": root, "value": _outline(array)}, steps, deliver, compares=True)


def _broadcast_now(call: Call, value: object, on_host: Any, root: int) -> object:
    """The root first says what it has, so that the others may pass None, and a wrong array is noticed."""
    is_root, outline = call.nodes.rank == root, _outline(on_host)
    header = pickle_of((outline, None if outline else value)) if is_root else b""
    cells = np.asarray(on_host, order="C") if outline else None

    def steps() -> Steps[tuple[Any, Any]]:
        """MPI gets copies of a chunk at a time, since an interrupt gives the array back to the program."""
        nonlocal cells
        theirs, other = value_of((yield from broadcasting(call.comm, header, root)))
        if theirs is None:
            return None, other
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

    return call.run({"root": root}, steps(), deliver, let_go)


def node_number(name: str, node: object, nodes: Nodes) -> int:
    """The number among `nodes` of a node given by that number, as nodes, or as a template section."""
    if not isinstance(node, Target):
        return position(name, node, nodes.size)
    ranks = nodes_of(node)._ranks_in(nodes._context)
    if len(ranks) != 1 or ranks[0] not in nodes._grid.ranks:
        raise ValueError(f"{name}={node!r}: pass exactly one node, from among {nodes}")
    return nodes._grid.ranks.index(ranks[0])


def _checked_root(call: Call, value: object, root: object) -> int:
    source = node_number("root", root, call.nodes)
    call.require_array("value", value)
    if isinstance(value, np.ndarray):
        refuse_wrapped_gpu_memory("value", value)
        checked_dtype(value.dtype)
        if call.nodes.rank != source or isinstance(value, np.ma.MaskedArray):
            checked_array("value", value)
    return source


def _outline(value: object) -> tuple[tuple[int, ...], np.dtype[Any]] | None:
    return (value.shape, value.dtype) if isinstance(value, np.ndarray) else None


def _bytes_of(array: NDArray[Any]) -> NDArray[np.uint8]:
    """A view, if the array is in C order."""
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)

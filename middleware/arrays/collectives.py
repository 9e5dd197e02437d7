"""Barriers and broadcasts over some nodes, and what they share with reductions."""

from collections.abc import Callable, Mapping
from typing import Any, TypeVar, cast

import numpy as np
from mpi4py import MPI
from numpy.typing import NDArray

from ..geometry.arguments import position
from ..kernels.devices import assign, on_device, require_host, to_host
from ..runtime.agreement import agree, agreeing, show
from ..runtime.async_table import checked_async_id, join_async
from ..runtime.broadcast import broadcast_object, in_parts
from ..runtime.calls import NativeCalls, Vote
from ..runtime.lifetime import require_mpi
from ..runtime.settings import settings
from .memory import checked_array, checked_dtype, refuse_wrapped_gpu_memory
from .nodes import Nodes
from .tasks import Target, nodes_of, require_members

T = TypeVar("T")


class Call:
    """One call of a collective operation `on` some nodes: by default, the executing ones."""

    def __init__(self, operation: str, on: Target | None, async_id: int | None) -> None:
        require_mpi(operation)
        self.operation, self.nodes = operation, Nodes() if on is None else nodes_of(on)
        self.async_id = None if async_id is None else checked_async_id(async_id)
        self._vote: Vote | None = None
        require_members(operation, self.nodes)

    @property
    def comm(self) -> MPI.Intracomm:
        return self.nodes._private_comm()

    def checked(self, parse: Callable[[], T], describe: Callable[[T], Mapping[str, object]]) -> T:
        """`parse()`. In check mode all nodes raise if one does, or if how they `describe` it differs."""
        if not settings().check:
            return parse()
        with agreeing(self.comm, self.operation) as shown:
            parsed = parse()
            shown.update(describe(parsed), asynchronous=self.async_id is not None)
        return parsed

    def compare(self, shown: Mapping[str, object]) -> None:
        """Raise on all nodes if they differ in what MPI takes on trust: now, or else at the async wait."""
        if settings().check or self.nodes.size == 1:
            return
        if self.async_id is None:
            agree(self.comm, self.operation, shown)
        else:
            self._vote = Vote(self.comm, show(self.operation, shown))

    def complete(
        self, natives: list[MPI.Request], finish: Callable[[], object] = lambda: None, buffers: object = None
    ) -> None:
        request = NativeCalls(natives, self, finish, buffers, self._vote)
        if self.async_id is None:
            request.Wait()
        else:
            join_async(self.async_id, request)

    def require_array(self, name: str, value: object) -> None:
        require_host(f"an async {self.operation}", value)
        if self.async_id is not None and not isinstance(value, np.ndarray):
            raise TypeError(
                f"{name} is a {type(value).__name__}, which an async {self.operation} cannot update; "
                f"pass np.array({name}), and read it after the wait"
            )

    def __str__(self) -> str:
        return f"{self.operation} waiting for all of {self.nodes} to call it"


def barrier(on: Target | None = None, async_id: int | None = None) -> None:
    """Return, or complete `async_id`, once all the nodes have called this.

    Collective over `on`: nodes or a template section, and by default the executing nodes. Others go on.
    """
    meet("barrier", on, async_id)


def meet(operation: str, on: Target | None, async_id: int | None) -> None:
    call = Call(operation, on, async_id)
    if call.nodes.is_member:
        call.checked(dict, dict)
        call.complete([call.comm.Ibarrier()])


def bcast(value: T, root: int | Target = 0, on: Target | None = None, async_id: int | None = None) -> T:
    """Return the root's `value`. An ndarray is filled in place; anything else that pickles is just returned.

    `root` is a number among the nodes, or one node or template cell. With `async_id`, all pass an ndarray.
    Collective over `on`: nodes or a template section, and by default the executing nodes. Others get `value`.
    """
    call = Call("bcast", on, async_id)
    if not call.nodes.is_member:
        return value
    if on_device(value) and async_id is None:
        copy = to_host(value)
        assign(cast(NDArray[Any], value), bcast(copy, root, on))
        return value
    source = call.checked(
        lambda: _checked_root(call, value, root),
        lambda source: {"root": source, "value": None if async_id is None else _outline(value)},
    )
    is_root = call.nodes.rank == source
    if async_id is not None:
        call.compare({"root": source, "value": _outline(value)})
        return cast(T, _broadcast_array(call, cast(NDArray[Any], value), source))
    # The root first says what it has, so that the others may pass None, and a wrong array is noticed.
    outline = _outline(value)
    header = (outline, None if outline else value) if is_root else None
    sent, other = broadcast_object(call.comm, header, source, str(call))
    if sent is not None:
        array = cast(NDArray[Any], value) if sent == outline else np.empty(*sent)
        other = _broadcast_array(call, array, source)
    if outline not in (None, sent):
        theirs = sent or f"a {type(other).__name__}"
        raise ValueError(
            f"bcast: value has (shape, dtype) {outline}, but the root has {theirs}; "
            "pass an array like the root's, or None"
        )
    return cast(T, other)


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


def _broadcast_array(call: Call, array: NDArray[Any], root: int) -> NDArray[Any]:
    packed = np.ascontiguousarray(array)
    raw = packed.reshape(-1).view(np.uint8)
    staged = call.nodes.rank != root and not array.flags.c_contiguous
    natives = [call.comm.Ibcast(part, root) for part in in_parts(raw)]
    call.complete(natives, lambda: np.copyto(array, packed) if staged else None)
    return array

"""Communication as pure functions of one ndarray, with their derivatives: what a framework binds."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any, NamedTuple, cast

import numpy as np
from mpi4py import MPI
from numpy.typing import NDArray

from ..arrays.array import Array
from ..arrays.assignment import assignment_of, parties
from ..arrays.gmove import gmove
from ..arrays.halo import checked_options, halo_action
from ..arrays.seams import with_seams
from ..arrays.sections import ArraySection, Subscriptable
from ..arrays.tasks import require_members
from ..binding import _core
from ..context.context import context_of
from ..context.journal import Journal, exchange, once
from ..geometry.arguments import integer
from ..geometry.halo_options import HaloOptions
from ..p2p.envelope import describe_message
from ..requests.lifetime import require_mpi
from ..requests.native import NativeOperation
from ..transfer.cache import cache
from .active import memory_of, require_differentiable
from .likeness import contents
from .patterns import Patterns, operator_name
from .private import private_comm
from .reversals import Reversal
from .transposes import halo_adjoint, move_adjoint
from .votes import Votes

Function = Callable[[NDArray[Any]], NDArray[Any]]
Shape = tuple[int, ...]


class Form(NamedTuple):
    """What is known of a tensor before it has values."""

    shape: Shape
    dtype: np.dtype[Any]


@dataclass(frozen=True, eq=False)
class Map:
    """The derivative of `apply` multiplies by `weights`, if there are any, and then applies `linear`."""

    name: str
    takes: Shape
    gives: Shape
    apply: Function
    linear: Function | None
    transpose: Function | None
    weights: "Map | None" = None

    def derivative(self) -> "Map":
        if self.linear is None:
            raise NotImplementedError(f"{self.name} has first derivatives only")
        return Map(self.name, self.takes, self.gives, self.linear, self.linear, self.transpose)

    def transposed(self) -> "Map":
        if self.transpose is None:
            raise NotImplementedError(f"{self.name} has first derivatives only")
        return Map(
            f"reverse of {self.name}", self.gives, self.takes, self.transpose, self.transpose, self.linear
        )

    def __repr__(self) -> str:
        return self.name


def _twin(like: object, name: str, form: Form) -> Array:
    """Tensors are copied through a twin of the array that lends its layout, which itself is never touched."""
    if not isinstance(like, Array):
        raise TypeError(f"like={like!r}: pass the mw.Array whose layout the tensor has")
    require_differentiable(name, form.dtype)
    if form.shape != like.padded.shape:
        raise ValueError(
            f"{name} has shape {form.shape}, but this rank's block of {like} with its shadows has shape "
            f"{like.padded.shape}; pad it"
        )
    role = f"{form.dtype} {name}"
    return cache.get((_twin, id(like), role), lambda: like._twin(role, np.zeros(*form)), [like])


# One for all communicators: a backward pass that is begun again must not repeat the calls that it finished.
_journal = Journal()


def _load(into: Any, data: NDArray[Any], out_of: Any) -> None:
    if out_of is not into:
        memory_of(out_of)[...] = 0
    memory_of(into)[...] = data


def _through(into: Any, run: Callable[[], object], out_of: Any) -> Function:
    def function(data: NDArray[Any]) -> NDArray[Any]:
        _journal.require_rest("a differentiable array call")
        _load(into, data, out_of)
        run()
        return memory_of(out_of).copy()

    return function


def _back_through(into: Any, reversal: Reversal, out_of: Any) -> Function:
    def stages(data: NDArray[Any]) -> NDArray[Any]:
        once(_load, into, data, out_of)
        first, result = once(lambda: (reversal, out_of))
        first.run()
        return memory_of(result).copy()

    return _resumable(_journal, "reverse of an array call", memory_of(out_of).shape, stages)


def _resumable(journal: Journal, name: str, arguments: object, stages: Function) -> Function:
    return lambda data: journal.run(name, lambda: (arguments, contents(data)), partial(stages, data))


def _exchange(operation: str, twin: Array, options: HaloOptions) -> None:
    require_members(operation, twin.nodes)
    cache.get(
        (operation, id(twin), options),
        partial(halo_action, operation, [twin._share], [options], None),
        [twin],
    )()


def halo_map(operation: str, form: Form, like: object, *arguments: object) -> Map:
    twin = _twin(like, "tensor", form)
    *plain, seams = arguments
    _, (options,) = checked_options(operation, [twin._share], (*plain, None), blocking=False)
    if seams is not None:
        _, (options, *others) = with_seams([cast(Array, like)._share], [options], seams)
        if others:
            raise ValueError(f"seams names another array than like={like}; pass only seams within that one")
    linear = options.zeroed
    apply, derivative = (
        _through(twin, partial(_exchange, operation, twin, each), twin) for each in (options, linear)
    )
    transpose = _back_through(
        twin, Reversal(partial(halo_adjoint, [twin._share], operation, (linear,), False)), twin
    )
    return Map(operation, form.shape, form.shape, apply, derivative, transpose)


def gmove_maps(target: Form, source: Form, target_like: object, source_like: object) -> tuple[Map, Map]:
    """What is kept of the target and what comes from the source. Each is zero where the other is not."""
    if target.dtype != source.dtype:
        raise TypeError(f"target has dtype {target.dtype} and source {source.dtype}; convert one of them")
    (into, taker), (out_of, giver) = (
        _side("target", target, target_like),
        _side("source", source, source_like),
    )
    nodes = parties("gmove", taker, giver)
    assignment_of("gmove", nodes, taker, giver).work()  # raises now, not in a callback
    keep = _through(into, partial(gmove, taker, 0), into)
    move = _through(out_of, partial(gmove, taker, giver), into)
    back = _back_through(into, Reversal(lru_cache(partial(move_adjoint, nodes, taker, giver, None))), out_of)
    return (
        Map("gmove's target", target.shape, target.shape, keep, keep, keep),
        Map("gmove", source.shape, target.shape, move, move, back),
    )


def _side(name: str, form: Form, like: object) -> tuple[Any, Any]:
    """The whole memory, and the side of the gmove in it."""
    if like is None:
        require_differentiable(name, form.dtype)
        return (np.zeros(*form),) * 2
    if not isinstance(like, Subscriptable):
        raise TypeError(
            f"{name}_like={like!r}: pass an mw.Array, a section of one, or None for a local tensor"
        )
    section = like._as_section()
    twin = _twin(section._array, name, form)
    return twin, ArraySection(twin, section._selection)


def allreduce_map(form: Form, op: MPI.Op, comm: MPI.Comm | None) -> Map:
    require_differentiable("tensor", form.dtype)
    name, checked = operator_name(op, form.dtype), _checked_comm(comm)

    def collective(role: str, work: Callable[[Patterns, NDArray[Any]], NDArray[Any]]) -> Function:
        def stages(data: NDArray[Any]) -> NDArray[Any]:
            """The set-up is part of every run: one rank alone may have traced the function anew."""
            context = context_of(checked)
            context.service(Votes).agree("allreduce", {"shape": form.shape, "dtype": form.dtype, "op": name})
            return work(Patterns(context.service(private_comm), "allreduce"), data.flatten()).reshape(
                form.shape
            )

        def among_tapes(data: NDArray[Any]) -> NDArray[Any]:
            return _resumable(context_of(checked).service(Journal), "allreduce", role, stages)(data)

        return _resumable(_journal, "allreduce", (role, checked), among_tapes)

    apply = collective(name, lambda patterns, cells: patterns.reduce(op, None, cells))
    total = collective("total", lambda patterns, cells: patterns.reduce(MPI.SUM, None, cells))
    partials = collective("partials", lambda patterns, cells: patterns.partials(op, cells)[1])
    shapes, level = (form.shape, form.shape), np.zeros_like
    second = (None, None) if name == "prod" else (level, level)
    weights = None if name == "sum" else Map(f"allreduce with MPI.{name.upper()}", *shapes, partials, *second)
    return Map("allreduce", *shapes, apply, total, total, weights)


def sendrecv_map(form: Form, dest: int, source: int, tag: int, comm: MPI.Comm | None, shape: Any) -> Map:
    require_differentiable("tensor", form.dtype)
    checked, tag = _checked_comm(comm), integer("tag", tag, 0)
    for name, rank in ("dest", dest), ("source", source):
        if integer(name, rank) != MPI.PROC_NULL and not 0 <= rank < checked.size:
            raise ValueError(f"{name}={rank}: pass a rank from 0 to {checked.size - 1}, or MPI.PROC_NULL")
    gives = form.shape if shape is None else np.broadcast_shapes(shape)
    forward, back = (
        _resumable(_journal, "sendrecv", way, partial(_sendrecv, *way))
        for way in [(checked, dest, source, tag, gives), (checked, source, dest, tag, form.shape)]
    )
    return Map("sendrecv", form.shape, gives, forward, forward, back)


def _sendrecv(
    comm: MPI.Comm, dest: int, source: int, tag: int, shape: Shape, data: NDArray[Any]
) -> NDArray[Any]:
    require_mpi("sendrecv")
    result, status = np.zeros(shape, data.dtype), once(MPI.Status)
    description = describe_message("sendrecv", dest, tag, "")
    sending = once(lambda: NativeOperation(comm.Isend(data.flatten(), dest, tag), description))
    if source != MPI.PROC_NULL:
        description = describe_message("sendrecv", source, tag, "")
        once(_core.wait_until, partial(comm.Iprobe, source, tag, status), description)
        if status.count != result.nbytes:
            raise ValueError(
                f"sendrecv: rank {source} sent {status.count} bytes, but shape={shape} of {data.dtype} has "
                f"{result.nbytes}; pass the shape of the sender's tensor, and use its dtype"
            )
        result = exchange(partial(comm.Irecv, result.reshape(-1), source, tag), description, result)
    sending.Wait()
    return result


def _checked_comm(comm: object) -> MPI.Intracomm:
    require_mpi("use of a communicator")
    if comm is not None and not (isinstance(comm, MPI.Intracomm) and comm):
        raise TypeError(f"comm={comm!r}: pass a live intracommunicator, or None for MPI.COMM_WORLD")
    return MPI.COMM_WORLD if comm is None else comm

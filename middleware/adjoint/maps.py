"""Communication as pure functions of one ndarray, with their derivatives: what a framework binds."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
from mpi4py import MPI
from numpy.typing import NDArray

from ..arrays.array import Array
from ..arrays.assignment import assignment_of, parties
from ..arrays.gmove import gmove
from ..arrays.schedules import MOST_SCHEDULES, checked_options
from ..arrays.sections import ArraySection, Subscriptable
from ..geometry.arguments import integer
from ..kernels import _core
from ..p2p.envelope import describe_message
from ..runtime.context import context_of
from ..runtime.lifetime import require_mpi
from ..runtime.recency import recent
from ..runtime.waiting import NativeOperation, wait_native
from .active import memory_of, require_differentiable
from .patterns import Patterns, operator_name
from .private import private_comm
from .reversals import Reversal
from .transposes import MoveAdjoint, bind_halo_adjoint, halo_call, linear_part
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


# Tensors are copied through a twin of the array that lends its layout, which itself is never touched.
_twins: WeakKeyDictionary[Array, dict[Hashable, Array]] = WeakKeyDictionary()
_reversals: WeakKeyDictionary[Array, dict[Hashable, Reversal]] = WeakKeyDictionary()


def _twin(like: object, name: str, form: Form) -> Array:
    if not isinstance(like, Array):
        raise TypeError(f"like={like!r}: pass the mw.Array whose layout the tensor has")
    require_differentiable(name, form.dtype)
    if form.shape != like.padded.shape:
        raise ValueError(
            f"{name} has shape {form.shape}, but this rank's block of {like} with its shadows has shape "
            f"{like.padded.shape}; pad it"
        )
    twins, role = _twins.setdefault(like, {}), f"{form.dtype} {name}"
    if role not in twins:
        twins[role] = like._twin(role, np.zeros(form.shape, form.dtype))
    return twins[role]


def _through(into: Any, run: Callable[[], object], out_of: Any) -> Function:
    def function(data: NDArray[Any]) -> NDArray[Any]:
        if out_of is not into:
            memory_of(out_of)[...] = 0
        memory_of(into)[...] = data
        run()
        return memory_of(out_of).copy()

    return function


def halo_map(operation: str, form: Form, like: object, *arguments: object) -> Map:
    twin = _twin(like, "tensor", form)
    (options,) = checked_options(operation, [twin._halo], arguments, share_errors=False)
    linear = linear_part(options)
    bind = partial(Reversal, partial(bind_halo_adjoint, twin._halo, operation, linear, False))
    reversal = recent(_reversals.setdefault(twin, {}), (operation, linear), bind, MOST_SCHEDULES)
    runs = halo_call(twin, operation, options, None), halo_call(twin, operation, linear, None), reversal.run
    apply, derivative, transpose = (_through(twin, run, twin) for run in runs)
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
    assignment_of("gmove", nodes, taker, giver)  # raises now, not in a callback
    keep = _through(into, partial(gmove, taker, 0), into)
    move = _through(out_of, partial(gmove, taker, giver), into)
    back = _through(into, Reversal(partial(MoveAdjoint, nodes, taker, giver, None)).run, out_of)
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

    def patterns() -> Patterns:
        """Collective, and so part of every run: one rank alone may have traced the function anew."""
        context = context_of(checked)
        context.service(Votes).agree("allreduce", {"shape": form.shape, "dtype": form.dtype, "op": name})
        return Patterns(context.service(private_comm), "allreduce")

    def reduce(op: MPI.Op, data: NDArray[Any]) -> NDArray[Any]:
        return patterns().reduce(op, None, data.ravel()).reshape(form.shape)

    def partials(data: NDArray[Any]) -> NDArray[Any]:
        return patterns().partials(op, data.ravel())[1].reshape(form.shape)

    shapes, total, level = (form.shape, form.shape), partial(reduce, MPI.SUM), np.zeros_like
    second = (None, None) if name == "prod" else (level, level)
    weights = None if name == "sum" else Map(f"allreduce with MPI.{name.upper()}", *shapes, partials, *second)
    return Map("allreduce", *shapes, partial(reduce, op), total, total, weights)


def sendrecv_map(form: Form, dest: int, source: int, tag: int, comm: MPI.Comm | None, shape: Any) -> Map:
    require_differentiable("tensor", form.dtype)
    checked, tag = _checked_comm(comm), integer("tag", tag, 0)
    for name, rank in ("dest", dest), ("source", source):
        if integer(name, rank) != MPI.PROC_NULL and not 0 <= rank < checked.size:
            raise ValueError(f"{name}={rank}: pass a rank from 0 to {checked.size - 1}, or MPI.PROC_NULL")
    gives = form.shape if shape is None else np.broadcast_shapes(shape)
    forward = partial(_sendrecv, checked, dest, source, tag, gives)
    return Map(
        "sendrecv",
        form.shape,
        gives,
        forward,
        forward,
        partial(_sendrecv, checked, source, dest, tag, form.shape),
    )


def _sendrecv(
    comm: MPI.Comm, dest: int, source: int, tag: int, shape: Shape, data: NDArray[Any]
) -> NDArray[Any]:
    require_mpi("sendrecv")
    result, status = np.zeros(shape, data.dtype), MPI.Status()
    sending = NativeOperation(
        comm.Isend(data.ravel(), dest, tag), describe_message("sendrecv", dest, tag, "")
    )
    if source != MPI.PROC_NULL:
        description = describe_message("sendrecv", source, tag, "")
        _core.wait_until(partial(comm.Iprobe, source, tag, status), description)
        if status.count != result.nbytes:
            raise ValueError(
                f"sendrecv: rank {source} sent {status.count} bytes, but shape={shape} of {data.dtype} has "
                f"{result.nbytes}; pass the shape of the sender's tensor, and use its dtype"
            )
        wait_native(comm.Irecv(result.reshape(-1), source, tag), description)
    sending.Wait()
    return result


def _checked_comm(comm: object) -> MPI.Intracomm:
    require_mpi("use of a communicator")
    if comm is not None and not (isinstance(comm, MPI.Intracomm) and comm):
        raise TypeError(f"comm={comm!r}: pass a live intracommunicator, or None for MPI.COMM_WORLD")
    return MPI.COMM_WORLD if comm is None else comm

"""allreduce and sendrecv of a tensor."""

from collections import Counter
from functools import cache, partial
from math import isqrt, prod
from typing import Any

import numpy as np
from mpi4py import MPI
from numpy.typing import NDArray

from ..arrays.nodes import Nodes
from ..binding import _core
from ..binding.cell_types import CELL_TYPES
from ..collectives.calls import Call
from ..collectives.reductions import ways_of
from ..context.agreement import digest
from ..context.context import context_of
from ..context.journal import Journal, exchange, once
from ..context.tallies import combine
from ..geometry.arguments import integer
from ..gpu.devices import assign, to_host
from ..p2p.envelope import describe_message
from ..requests.lifetime import require_mpi
from ..requests.native import NativeOperation
from ..requests.settings import settings
from ..transfer.messages import SIGNATURE_BYTES, bytes_type
from .likeness import contents
from .maps import WEIGHTS, Arrays, Communication, Form, Map, Runner, known_to_numpy, only_thread
from .patterns import OPERATORS, Patterns, operator_name

_COUNTS = isqrt(_core.CALL_NUMBERS)
_journal = Journal()


class Allreduce(Communication):
    name, in_place = "allreduce", 1

    def __init__(self, form: Form, op: MPI.Op, comm: MPI.Comm | None) -> None:
        self.inputs = self.outputs = [form]
        self.op, self.comm = operator_name(op, form.dtype), _checked_comm(comm)
        self.is_linear, self.has_second_derivatives = self.op == "sum", self.op != "prod"
        if not self.is_linear:
            self.name = f"allreduce with MPI.{self.op.upper()}"

    def runner(self, map: Map) -> Runner:
        return (_Weigher if map.steps == WEIGHTS else _Reducer)(map, self)


class _Reducer(Runner):
    def __init__(self, map: Map, call: Allreduce) -> None:
        super().__init__(map)
        self._comm, self._op = call.comm, "sum" if map.is_derivative else call.op
        self._arguments = {"shape": map.takes[0].shape, "dtype": map.takes[0].dtype}
        self._signature = digest((self.name, self._arguments))
        self._nodes: Nodes | None = None

    def _run(self, buffers: Arrays, number: int) -> int:
        # Not while the call is traced, which one rank alone may do anew.
        self._nodes = self._nodes or Nodes(comm=self._comm)
        call, result = Call(self.name, self._nodes, None), buffers[1]
        values = np.asarray(to_host(result), known_to_numpy(result.dtype))
        offer, read, by_mpi = ways_of(call, self._op, values, [])
        reduced = call.run(
            {**self._arguments, "number of its call": number} if self.is_derivative else self._arguments,
            offer._replace(signature=self._signature ^ number),
            read,
            by_mpi,
            sent=values.tobytes,
        )
        assign(result, reduced.reshape(result.shape))
        is_plain = result.dtype in CELL_TYPES and result.dtype.kind != "b" and not settings().check
        if is_plain and 0 < values.nbytes <= _core.MOST_SMALL_BYTES:
            scratch = np.empty_like(values)
            reduction = combine, call.turns, self.name, self._arguments, scratch, self._op
            self._learn_reduction(reduction, scratch.ctypes.data, self._signature, only_thread())
        return number if self.is_derivative else call.turns.begun


class _Weigher(Runner):
    """Gives the derivative of a reduction by this rank's cells."""

    def __init__(self, map: Map, call: Allreduce) -> None:
        super().__init__(map)
        self._comm, self._op = call.comm, OPERATORS[call.op]

    def _run(self, buffers: Arrays, number: int) -> int:
        context, result = context_of(self._comm), buffers[1]
        cells = to_host(result).astype(np.promote_types(known_to_numpy(result.dtype), np.float32)).reshape(-1)
        stages = partial(Patterns(context.channel.comm, "allreduce").partials, self._op, cells)
        _, weights = context.service(Journal).run(self.name, partial(contents, cells), stages)
        assign(result, weights.reshape(result.shape))
        return 0


class Sendrecv(Communication):
    name, in_place = "sendrecv", 0

    def __init__(
        self, form: Form, dest: int, source: int, tag: int, comm: MPI.Comm | None, shape: Any
    ) -> None:
        self.comm, self.tag = _checked_comm(comm), integer("tag", tag, 0)
        self.peers = integer("dest", dest), integer("source", source)
        for name, rank in zip(("dest", "source"), self.peers, strict=True):
            if rank != MPI.PROC_NULL and not 0 <= rank < self.comm.size:
                raise ValueError(
                    f"{name}={rank}: pass a rank from 0 to {self.comm.size - 1}, or MPI.PROC_NULL"
                )
        self.inputs = [form]
        self.outputs = [form if shape is None else Form(np.broadcast_shapes(shape), form.dtype)]

    def runner(self, map: Map) -> Runner:
        return _Messenger(map, self)


class _Messenger(Runner):
    """A call's number has two digits: the count of messages to its `dest`, and that from its `source`.

    The messages of a map with steps end with a signature. The others are plain, for any receive.
    """

    def __init__(self, map: Map, call: Sendrecv) -> None:
        super().__init__(map)
        self._call, self._way = call, -1 if map.is_reverse else 1
        self._signature = digest(self.name) if map.steps else None

    def _run(self, buffers: Arrays, number: int) -> int:
        data, result = to_host(buffers[0]), buffers[1]
        call = self._call
        identity = call.comm, call.peers, call.tag, result.shape, number
        stages = partial(self._stages, data, Form(result.shape, result.dtype), number)
        received, number = _journal.run(self.name, lambda: (identity, contents(data)), stages)
        if received is not None:
            assign(result, received)
        return number

    def _stages(self, data: NDArray[Any], form: Form, number: int) -> tuple[NDArray[Any] | None, int]:
        comm, tag = self._call.comm, self._call.tag
        number = number if self.is_derivative else once(self._next_number)
        dest, source = self._call.peers[:: self._way]
        ours, theirs = map(self._trailer, divmod(number, _COUNTS)[:: self._way])
        message = np.concatenate([data.reshape(-1).view(np.uint8), ours])
        description = describe_message(self.name, dest, tag, "")
        sending = once(lambda: NativeOperation(_started(comm.Isend, message, dest, tag), description))
        received = None if source == MPI.PROC_NULL else self._received(source, form, theirs)
        sending.Wait()
        return received, number

    def _received(self, source: int, form: Form, trailer: NDArray[np.uint8]) -> NDArray[Any]:
        comm, tag, status = self._call.comm, self._call.tag, once(MPI.Status)
        description = describe_message(self.name, source, tag, "")
        once(_core.wait_until, partial(comm.Iprobe, source, tag, status), description)
        message = np.empty(status.Get_elements(MPI.BYTE), np.uint8)
        message = exchange(partial(_started, comm.Irecv, message, source, tag), description, message)
        nbytes = prod(form.shape) * form.dtype.itemsize
        if len(message) != nbytes + len(trailer):
            raise ValueError(
                f"{self.name}: rank {source} sent {len(message)} bytes, but shape={form.shape} of "
                f"{form.dtype} needs {nbytes + len(trailer)}; pass the shape of the sender's tensor, and use "
                "its dtype"
            )
        if not np.array_equal(message[nbytes:], trailer):
            raise ValueError(f"{self.name}: rank {source} sent the message of another call with tag {tag}")
        return message[:nbytes].view(form.dtype).reshape(form.shape)

    def _trailer(self, count: int) -> NDArray[np.uint8]:
        signature = b"" if self._signature is None else (self._signature ^ count).to_bytes(SIGNATURE_BYTES)
        return np.frombuffer(signature, np.uint8)

    def _next_number(self) -> int:
        comm, (dest, source), tag = self._call.comm, self._call.peers, self._call.tag
        if not isinstance(counts := comm.Get_attr(_keyval()), Counter):
            comm.Set_attr(_keyval(), counts := Counter())
        counts.update(ways := [("to", dest, tag), ("from", source, tag)])
        sent, received = (counts[way] % _COUNTS for way in ways)
        return sent * _COUNTS + received


def _started(start: Any, message: NDArray[np.uint8], peer: int, tag: int) -> MPI.Request:
    with bytes_type(len(message)) as (count, datatype):
        request: MPI.Request = start((message, count, datatype), peer, tag)
        return request


@cache
def _keyval() -> int:
    return MPI.Comm.Create_keyval()


def _checked_comm(comm: object) -> MPI.Intracomm:
    require_mpi("use of a communicator")
    if comm is not None and not (isinstance(comm, MPI.Intracomm) and comm):
        raise TypeError(f"comm={comm!r}: pass a live intracommunicator, or None for MPI.COMM_WORLD")
    return MPI.COMM_WORLD if comm is None else comm

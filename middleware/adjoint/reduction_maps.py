"""allreduce of a tensor."""

from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np
from mpi4py import MPI

from ..arrays.nodes import Nodes
from ..binding import _core
from ..binding.cell_types import CELL_TYPES
from ..collectives.calls import Call
from ..collectives.reductions import ways_of
from ..context.agreement import digest
from ..context.context import context_of
from ..context.tags import PRODUCT_TAG
from ..context.tallies import combine
from ..gpu.devices import assign, to_host
from ..requests.settings import settings
from .deadlocks import Lookout
from .maps import Arrays, Communication, Form, Map, Runner, checked_comm, known_to_numpy, only_thread
from .patterns import operator_name
from .sendrecv_maps import Sendrecv


class Allreduce(Communication):
    name, in_place = "allreduce", 1

    def __init__(self, form: Form, op: MPI.Op, comm: MPI.Comm | None) -> None:
        self.inputs = self.outputs = [form]
        self._op, self.op, self.comm = op, operator_name(op, form.dtype), checked_comm(comm)
        self.is_linear, self.nbytes = self.op == "sum", form.nbytes
        self.has_smooth_weights = self.op == "prod"
        if not self.is_linear:
            self.name = f"allreduce with MPI.{self.op.upper()}"

    def runner(self, map: Map) -> Runner:
        return _Reducer(map, self)

    @cached_property
    def parts(self) -> list[Communication]:
        (form,), comm = self.inputs, self.comm
        if not self.has_smooth_weights:
            return [] if self.is_linear else [Allreduce(form, op, comm) for op in (self._op, MPI.SUM)]
        distances = [1 << k for k in range((comm.size - 1).bit_length())]
        return [_Shift(form, side * distance, comm) for distance in distances for side in (1, -1)]

    def weights(self, point: Any, run: Callable[[int, Any], Any], framework: Any) -> Any:
        ones = framework.ones_like(point)
        if not self.has_smooth_weights:  # the ranks that tie share it
            wins = framework.where((point == run(0, point)) | (point != point), ones, 0)
            return wins / run(1, wins).clip(1)
        # Over the ranks on either side. It has no division, which fails at zeros and loses what underflows.
        products = [ones, ones]
        for k, shift in enumerate(self.parts):
            assert isinstance(shift, _Shift)
            received = run(k, products[k % 2] * point)  # all ranks use it, so all differentiate it
            products[k % 2] = products[k % 2] * (
                received + 1 if shift.peers[1] == MPI.PROC_NULL else received
            )
        return products[0] * products[1]


class _Shift(Sendrecv):
    """Up the ranks, on the private duplicate of `comm`."""

    name, is_private = "shift for MPI.PROD", True

    def __init__(self, form: Form, distance: int, comm: MPI.Intracomm) -> None:
        dest, source = (
            r if 0 <= r < comm.size else MPI.PROC_NULL for r in (comm.rank + distance, comm.rank - distance)
        )
        super().__init__(form, dest, source, PRODUCT_TAG, comm, None)

    def carrier(self) -> MPI.Intracomm:
        return context_of(self.comm).channel.comm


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
        self._nodes._context.service(Lookout)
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
        has_bulk_hops = call.turns.most_broadcast_bytes > _core.MOST_SMALL_BYTES
        is_tallied = result.dtype in CELL_TYPES and (has_bulk_hops or values.nbytes <= _core.MOST_SMALL_BYTES)
        if is_tallied and values.size and not settings().check:
            scratch = np.empty_like(values)
            reduction = combine, call.turns, self.name, self._arguments, scratch, self._op
            self._learn_reduction(reduction, scratch.ctypes.data, self._signature, only_thread())
        return number if self.is_derivative else call.turns.begun

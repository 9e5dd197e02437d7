"""Forward mode: derivatives travel with the values, and nothing is recorded."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any
from weakref import WeakSet

import numpy as np
from mpi4py import MPI

from ..arrays import partitioned_reflect
from ..arrays.fields import halo_request
from ..arrays.gmove import gmove, gmove_init
from ..arrays.halo import halo_action
from ..context.journal import Journal, once
from ..requests.request import Prequest
from .active import Active, WithTangent, adopted, derivative_for, is_differentiable, value_of
from .array_requests import ActivePartitionedReflect, together
from .buffers import PairedBuffer
from .communicator import Calls, HaloCall
from .envelopes import Envelope
from .likeness import contents, place
from .nonblocking import Completion, Weights
from .operations import Steps
from .partitioned import PartitionedComposite, unobserved
from .patterns import Packed, Patterns
from .rounds import Members
from .tangent_messages import Bundles, Shadows
from .transfers import CollectiveTransfer
from .votes import largest_vote


class Tangent(Calls):
    """Communicates as `comm` does, and moves tangents along with values.

    Collective over `comm`.

    Parameters
    ----------
    comm : MPI.Intracomm, optional
        The communicator, wrapped or not: by default, `MPI.COMM_WORLD`.
    mode : str
        With "bundled" one message holds both; with "shadow" the tangent has a message of its own.

    Examples
    --------
    >>> tangent = mw.Tangent(mode="shadow")
    >>> x, total = tangent.active(np.zeros(2), np.ones(2)), tangent.active(np.zeros(2))
    >>> tangent.Allreduce(x, total)
    >>> assert (total.tangent == tangent.comm.size).all()
    """

    def __init__(self, comm: MPI.Comm | None = None, mode: str = "bundled") -> None:
        super().__init__(comm)
        self._unfinished = WeakSet()  # a request may be dropped in flight
        self._mode, self._bundled, self._driven_receives = mode, mode == "bundled", mode != "bundled"
        self._join()

    def _join(self) -> None:
        mode, context = self._mode, self._context
        error = (
            None
            if mode in ("bundled", "shadow")
            else ValueError(f"mode={mode!r}: pass 'bundled' or 'shadow'")
        )

        def stages() -> Bundles | Shadows:
            once(largest_vote, self._votes.turns, "Tangent", {"mode": mode}, error)
            return Bundles() if self._bundled else context.service(Shadows)

        self._messages = self._journal.run("Tangent", lambda: (context.number, mode), stages)

    def active(self, value: Any, tangent: Any = None) -> WithTangent:
        """Pair a value with a tangent, which then travels with it. Local.

        Parameters
        ----------
        value : ndarray or Array
            It is used in place. Its dtype is float32, float64, longdouble or complex.
        tangent : ndarray or Array, optional
            Other memory of the same kind, shape, dtype and layout, used in place. By default, new zeros.

        Returns
        -------
        active data
            It has `value` and `tangent`. Subscripts give active views.

        Examples
        --------
        >>> x = mw.Tangent().active(np.zeros(3), tangent=np.ones(3))
        >>> x[1:].tangent
        array([1., 1.])
        """
        value = adopted(value)
        return self._noted(WithTangent(self._owner, value, derivative_for(value, "tangent", tangent)))

    def _handles(self, buf: Any, receive: bool) -> bool:
        """A passive array may be sent a bundle, which would overflow it."""
        if receive and self._bundled and isinstance(buf, np.ndarray) and buf.flags.c_contiguous:
            return is_differentiable(buf.dtype)
        return super()._handles(buf, receive)

    def _send(self, cells: PairedBuffer, envelope: Envelope) -> Steps:
        return self._messages.send(self._comm, cells, envelope)

    def _receive(self, cells: PairedBuffer, envelope: Envelope) -> Steps:
        """Its frame keeps the context, as the program may free the communicator before the wait."""
        return (yield from self._messages.receive(self._comm, cells, envelope))

    def _partitioned(
        self,
        cells: PairedBuffer,
        envelope: Envelope,
        partitions: int,
        inits: Sequence[Callable[[], Prequest]],
    ) -> Prequest:
        return PartitionedComposite([init() for init in inits], partitions, unobserved, self._unfinished)

    def _transfer(self, transfer: CollectiveTransfer, patterns: Patterns) -> None:
        source, target = transfer.source, transfer.target
        if self._bundled and transfer.op == MPI.SUM:
            value, tangent = transfer.pattern.forward(np.stack(self._layers(source), axis=1)).T
        else:
            value, pattern = transfer.linearized(patterns)
            tangent = pattern.forward(source.read(source.derivative))
        target.write(target.value, value)
        target.write(target.derivative, tangent)

    def _layers(self, source: PairedBuffer) -> list[Packed]:
        return [source.read(source.value), source.read(source.derivative)]

    def _begun(self, name: str, transfer: CollectiveTransfer, members: Members, label: int) -> Completion:
        def write(weights: Weights, tangents: list[Packed]) -> None:
            terms = tangents if weights is None else [*map(np.multiply, weights, tangents)]
            transfer.target.write(transfer.target.derivative, transfer.pattern.received.joined(terms))

        return write

    def _halo(self, array: Active, call: HaloCall, async_id: int | None) -> Callable[[], object]:
        operation, values, options, tangents, linear = call
        arrays = array._value, array._derivative
        if self._bundled:
            both = halo_action(operation, values + tangents, options + linear, async_id)
            return partial(_after_the_rest, self._journal, operation, both)
        calls = (
            halo_action(operation, values, options, async_id),
            halo_action(operation, tangents, linear, async_id),
        )

        def identity() -> object:
            return contents(arrays), options

        return partial(self._journal.run, operation, identity, lambda: [once(call) for call in calls])

    def _halo_request(self, call: HaloCall) -> Prequest:
        operation, values, options, tangents, linear = call
        if self._bundled:
            return halo_request(operation, values + tangents, options + linear)
        parts = halo_request(operation, values, options), halo_request(operation, tangents, linear)
        return together(parts, self._unfinished)

    def _in_slabs(self, array: Active, call: HaloCall, plain: Any, axis: int) -> Prequest:
        slabs = len(plain.slabs)
        tangents = partitioned_reflect.PartitionedReflect(
            array._derivative, call.derivatives, call.linear, slabs, axis
        )
        return ActivePartitionedReflect([plain, tangents], slabs, unobserved, self._unfinished)

    def _moving(self, target: Active, source: Any, plain: Prequest) -> Prequest:
        tangents = gmove_init(target._derivative, source._derivative if isinstance(source, Active) else 0)
        return together([plain, tangents], self._unfinished)

    def _gmove(self, target: Any, source: Any, async_id: int | None) -> None:
        if not isinstance(target, Active):
            self._journal.require_rest("gmove")
            return gmove(target, value_of(source), async_id)

        def stages() -> None:
            once(gmove, target._value, value_of(source), async_id)
            gmove(target._derivative, source._derivative if isinstance(source, Active) else 0, async_id)

        self._journal.run("gmove", lambda: (place(target), contents(source)), stages)


def _after_the_rest(journal: Journal, operation: str, action: Callable[[], object]) -> None:
    if journal.pending:
        journal.require_rest(operation)
    action()

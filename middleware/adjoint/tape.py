"""Reverse mode: records communication, and runs its adjoint backwards."""

from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
from mpi4py import MPI

from ..arrays.assignment import parties, shares_among
from ..arrays.fields import halo_request
from ..arrays.gmove import gmove
from ..arrays.halo import halo_action
from ..arrays.nodes import Nodes
from ..arrays.sections import Subscriptable
from ..context.journal import once
from ..p2p.envelope import require_fit
from ..requests.async_ids import join_async
from ..requests.request import Prequest
from ..transfer.cache import cache
from ..transfer.work import Work
from .active import Active, WithAdjoint, adopted, derivative_for, memory_of, value_of
from .array_requests import ActivePartitionedReflect, together
from .buffers import PairedBuffer
from .collectives import barrier
from .communicator import Calls, HaloCall
from .envelopes import Envelope, fingerprint
from .ledger import MessageEnd
from .nonblocking import Completion, Weights
from .operations import Marker, Steps
from .partitioned import Notice, PartitionedComposite
from .patterns import LinearCollective, Packed, Patterns
from .record import CacheOwner, Record
from .reversals import Reversal, RoundReversal
from .rounds import Members
from .transfers import CollectiveTransfer
from .transposes import halo_adjoint, move_adjoint, slab_adjoints


class Tape(Calls):
    """Communicates as `comm` does, and records what happens to active data.

    Collective over `comm`.

    Parameters
    ----------
    comm : MPI.Intracomm, optional
        The communicator, wrapped or not: by default, `MPI.COMM_WORLD`.

    Examples
    --------
    >>> tape = mw.Tape()
    >>> x, total = tape.active(np.ones(2)), tape.active(np.zeros(2))
    >>> tape.Allreduce(x, total)
    >>> total.adjoint = 1 if tape.comm.rank == 0 else 0
    >>> tape.reverse()
    >>> x.adjoint
    array([1., 1.])
    """

    def __init__(self, comm: MPI.Comm | None = None) -> None:
        super().__init__(comm)
        self._record = Record(self._context, self._journal, self._unfinished)
        self._steps, self._ledger = self._record.steps, self._record.ledgers.own
        self._lanes: Counter[Hashable] = Counter()

    def _join(self) -> None:
        self._ledger = self._record.ledgers.on(self._comm, self._context)

    def active(self, value: Any, adjoint: Any = None) -> WithAdjoint:
        """Pair a value with an adjoint, so that the tape records the calls on it. Local.

        Parameters
        ----------
        value : ndarray or Array
            It is used in place. Its dtype is float32, float64, longdouble or complex.
        adjoint : ndarray or Array, optional
            Other memory of the same kind, shape, dtype and layout, used in place. By default, new zeros.

        Returns
        -------
        active data
            It has `value` and `adjoint`. Subscripts give active views.

        Examples
        --------
        >>> x = mw.Tape().active(np.ones(3))
        >>> x.adjoint
        array([0., 0., 0.])
        """
        value = adopted(value)
        active = WithAdjoint(self._owner, value, derivative_for(value, "adjoint", adjoint))
        memory = memory_of(active.adjoint)
        self._record.adjoints[id(memory)] = memory
        return self._noted(active)

    def record(self, function: Callable[..., object], /, *args: Any, **kwargs: Any) -> None:
        """Have `reverse` call `function(*args, **kwargs)` at this place: the adjoint of local work. Local.

        Parameters
        ----------
        function : callable
            It should add to the adjoints of what the work read, and zero those of what it overwrote.
        *args, **kwargs : Any
            Its arguments, which are kept as they are, not copied.

        Examples
        --------
        >>> tape = mw.Tape()
        >>> x, y = tape.active(np.ones(2)), tape.active(np.zeros(2))
        >>> def adjoint_of_scaling(factor):
        ...     x.adjoint += factor * y.adjoint
        ...     y.adjoint = 0
        >>> y.value = 3 * x.value
        >>> tape.record(adjoint_of_scaling, 3)
        >>> y.adjoint = 1
        >>> tape.reverse()
        >>> x.adjoint
        array([3., 3.])
        """
        if not callable(function):
            raise TypeError(f"function={function!r}: pass a function, which reverse will call")
        self._steps.append(partial(function, *args, **kwargs) if args or kwargs else function)

    def reverse(self) -> None:
        """Run the record backwards, on the adjoints as they are. It is kept, to be reversed again.

        The results are gradients of the sum of all ranks' objectives. Collective over the communicator, and
        over those given to `on`.
        """
        self._record.reverse()

    def clear(self) -> None:
        """Forget the record. Active data, its adjoints and persistent requests stay as they are. Local."""
        self._record.clear()

    def zero_adjoints(self) -> None:
        """Set the adjoint of everything that `active` has returned to zero, ready for a new seed. Local."""
        self._record.zero_adjoints()

    def Barrier(self) -> None:
        """As mpi4py's; `reverse` has a barrier at the same place. Collective over the communicator."""
        super().Barrier()
        self.record(barrier, self._journal, self._context, "reverse of Barrier")

    def _send(self, cells: PairedBuffer, envelope: Envelope) -> Steps:
        data = cells.read(cells.value)
        data = data.copy() if envelope.call == "Sendrecv_replace" else data
        request = getattr(self._comm, envelope.nonblocking_call)(data, envelope.peer, envelope.tag)
        message = self._ledger.add(True, cells.adjoint_only(), envelope)
        message.fingerprint = fingerprint(data)
        self.record(message.accumulate, 0, data.size)
        status = yield request
        if status.Is_cancelled():
            message.envelope = envelope._replace(peer=MPI.PROC_NULL)
        self.record(message.expect)
        return status

    def _receive(self, cells: PairedBuffer, envelope: Envelope) -> Steps:
        data = cells.read(cells.value)
        request = self._comm.Irecv(data, envelope.peer, envelope.tag)
        message = self._ledger.add(False, cells, envelope._replace(peer=MPI.PROC_NULL))
        status = yield request
        require_fit(status, data.nbytes)
        if not status.Is_cancelled():
            count = status.Get_elements(MPI.BYTE) // data.itemsize
            cells = cells.part(0, count)
            message.cells, message.fingerprint = cells.adjoint_only(), fingerprint(data[:count])
            message.envelope = envelope._replace(peer=status.source, tag=status.tag)
            if not cells.is_read_in_place:
                cells.write(cells.value, data)
            self.record(message.give_back, 0, count)
        return status

    def _partitioned(
        self,
        cells: PairedBuffer,
        envelope: Envelope,
        partitions: int,
        inits: Sequence[Callable[[], Prequest]],
    ) -> Prequest:
        request = inits[0]()
        round = partial(self._partitioned_round, cells, envelope, partitions, request)
        return PartitionedComposite([request], partitions, round, self._unfinished)

    def _partitioned_round(
        self, cells: PairedBuffer, envelope: Envelope, partitions: int, request: Any
    ) -> tuple[Notice, Callable[[], None]]:
        """A partition is written up to its `Pready` and read from its arrival, so those are its places."""
        message = self._ledger.add(envelope.call == "Psend_init", cells, envelope)
        unseen, length = set(range(partitions)), cells.size // partitions

        def notice(given: Sequence[int]) -> None:
            fresh = sorted(unseen.intersection(map(int, given)))
            unseen.difference_update(fresh)
            for run in np.split(fresh, np.flatnonzero(np.diff(fresh) > 1) + 1) if fresh else ():
                self._record_part(message, int(run[0]) * length, int(run[-1] + 1) * length)

        def end() -> None:
            message.pair = 1 + request._pair_number
            notice(list(unseen))  # for a send, those that another thread is just marking
            if message.sends:
                self.record(message.expect)

        return notice, end

    def _record_part(self, message: MessageEnd, begin: int, end: int) -> None:
        message.cuts += begin, end
        self.record(message.accumulate if message.sends else message.give_back, begin, end)

    def _transfer(self, transfer: CollectiveTransfer, patterns: Patterns) -> None:
        source, target = transfer.source, transfer.target
        result, pattern = transfer.linearized(patterns)
        target.write(target.value, result)
        stages = partial(_reverse_transfer, source.adjoint_only(), target.adjoint_only(), pattern)
        self.record(self._journal.run, "reverse", tuple, stages)

    def _layers(self, source: PairedBuffer) -> list[Packed]:
        return [source.read(source.value)]

    def _begun(self, name: str, transfer: CollectiveTransfer, members: Members, label: int) -> Completion:
        reversal = RoundReversal(name, transfer, members, label, partial(getattr, self._record, "reverses"))
        self._steps.append(reversal.finish)

        def completed(weights: Weights, _: object) -> None:
            reversal.weights = weights
            self._steps.append(reversal.start)

        return completed

    def _halo(self, array: Active, call: HaloCall, async_id: int | None) -> Callable[[], object]:
        operation, values, options, adjoints, linear = call
        key = tuple(adjoints), operation, tuple(linear), async_id is not None
        reversal = cache.get(
            (Reversal, id(array), key), lambda: Reversal(partial(halo_adjoint, *key)), [array]
        )
        forward = halo_action(operation, values, options, async_id)
        if async_id is not None:
            return partial(self._record_async, forward, reversal, async_id, f"{operation} of {array._value}")
        step, append = reversal.run, self._steps.append
        held, pending = self._record.held, self._journal.pending

        def run() -> None:
            if held or pending:
                return self._record.run_blocking(operation, forward, step)
            try:
                forward()
            except BaseException as error:
                self._record.hold(error, step)
                raise
            append(reversal.kept or step)  # a work runs no Python

        return run

    def _halo_request(self, call: HaloCall) -> Prequest:
        operation, values, options, adjoints, linear = call
        work = partial(halo_adjoint, adjoints, operation, tuple(linear), True)
        return self._recording(halo_request(operation, values, options), work)

    def _in_slabs(self, array: Active, call: HaloCall, plain: Any, axis: int) -> Prequest:
        slabs = len(plain.slabs)
        works = slab_adjoints(call.derivatives, tuple(call.linear), axis, slabs)
        reversals = {k: Reversal(partial(works.__getitem__, k)) for k in works}
        round = partial(self._slab_round, reversals, slabs)
        return ActivePartitionedReflect([plain], slabs, round, self._unfinished)

    def _slab_round(self, reversals: dict[int, Reversal], slabs: int) -> tuple[Notice, Callable[[], None]]:
        """In reverse, all slabs start at the place of the wait, and each ends at that of its `Pready`."""
        unseen = reversals.copy()

        def notice(given: Sequence[int]) -> None:
            self._steps.extend(each.finish for slab in given if (each := unseen.pop(slab, None)))

        def end() -> None:
            notice(list(unseen))  # those that another thread is just marking
            self._steps.extend(each.start for each in reversals.values())

        notice([slabs])
        return notice, end

    def _gmove(self, target: Any, source: Any, async_id: int | None) -> None:
        self._journal.require_rest("gmove")
        sides = value_of(target), value_of(source)
        forward = partial(gmove, *sides, async_id)
        if not isinstance(target, Active):
            return forward()
        owner = self._record.cache_owner = self._record.cache_owner or CacheOwner()
        reversal = Reversal(
            partial(_kept_move_adjoint, owner, *self._move(target, source, async_id is not None)), keeps=False
        )
        if async_id is not None:
            return self._record_async(forward, reversal, async_id, f"gmove into {target}")
        self._record.run_blocking("gmove", forward, reversal.run)

    def _moving(self, target: Active, source: Any, plain: Prequest) -> Prequest:
        return self._recording(plain, partial(move_adjoint, *self._move(target, source, overlaps=True)))

    def _move(self, target: Active, source: Any, overlaps: bool) -> tuple[Nodes, Any, Any, Hashable]:
        """The arguments of `move_adjoint`."""
        sides = target._value, value_of(source)
        nodes, lane = parties("gmove", *sides), None
        if overlaps and not all(isinstance(side, Subscriptable) for side in sides):
            # Local arrays have no names that would tell their transfers apart in reverse.
            key = *(share.identity for share in shares_among(*sides)), nodes._grid.ranks
            lane = self._lanes[key] = self._lanes[key] + 1
        return nodes, target._derivative, source._derivative if isinstance(source, Active) else None, lane

    def _recording(self, plain: Prequest, adjoint: Callable[[], Work]) -> Prequest:
        reversal, append, journal = Reversal(adjoint), self._steps.append, self._journal
        start, finish = reversal.start, reversal.finish

        @contextmanager
        def recorded() -> Iterator[None]:
            journal.require_rest("Start")
            append(finish)
            try:
                yield
            finally:
                append(start)

        return together([plain], self._unfinished, recorded)

    def _record_async(
        self, forward: Callable[[], object], reversal: Reversal, async_id: int, name: str
    ) -> None:
        self._journal.require_rest(name)
        forward()
        self._steps.append(reversal.finish)
        at_wait = partial(self._steps.append, reversal.start)
        join_async(async_id, Marker(at_wait, f"{name} with async_id={async_id}", self._unfinished))


def _kept_move_adjoint(record: CacheOwner, nodes: Nodes, target: Any, source: Any, lane: Hashable) -> Work:
    """A program may use any number of sections, so the record keeps only their arrays, and not their work."""
    key = id(record), _side_key(target), _side_key(source), nodes._grid.ranks, lane
    return cache.get(key, partial(move_adjoint, nodes, target, source, lane), [record])


def _side_key(side: Any) -> Hashable:
    if not isinstance(side, Subscriptable):
        return id(side)
    return id(side._as_section()._share), side._as_section()._selection


def _reverse_transfer(source: PairedBuffer, target: PairedBuffer, pattern: LinearCollective) -> None:
    source.write(source.derivative, pattern.backward(once(target.take_derivative)), add=True)

"""Reverse mode: records communication, and runs its adjoint backwards."""

from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Sequence
from functools import lru_cache, partial
from typing import Any
from weakref import WeakValueDictionary
from zlib import crc32

import numpy as np
from mpi4py import MPI

from ..arrays.assignment import parties, shares_among
from ..arrays.gmove import gmove
from ..arrays.halo import halo_action
from ..arrays.nodes import Nodes
from ..arrays.sections import Subscriptable
from ..binding._core import is_running, wait_until
from ..context.interrupts import significant_bytes
from ..context.journal import breaks_off, once
from ..gpu.devices import assign, to_host
from ..requests.async_ids import join_async
from ..requests.errors import Error
from ..requests.lifetime import require_mpi
from ..requests.request import Prequest
from ..transfer.cache import cache
from ..transfer.holding import Held
from ..transfer.work import Work
from .active import Active, WithAdjoint, adopted, derivative_for, memory_of, value_of
from .buffers import Buffer
from .collectives import barrier
from .communicator import Calls, HaloCall
from .envelopes import Envelope, fingerprint
from .ledger import Ledger, Message
from .operations import Marker, Steps
from .partitioned import Notice, Partitioned
from .patterns import Packed, Pattern, Patterns
from .resuming import is_ours, resumes
from .reversals import Reversal, started_among
from .transfers import Transfer
from .transposes import halo_adjoint, move_adjoint

_HALF_DONE = (
    "reverse was interrupted in a recorded function or other local work, so it cannot resume. If every rank "
    "stopped at the same place, call zero_adjoints or clear and set the seeds again; otherwise end the job"
)


class _Record:
    """Stands for one record in the cache, whose entries for it go when it is cleared."""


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
        self._steps: list[Callable[[], object]] = []
        self._ledger = Ledger(self._context)
        # By their memory, which the record keeps even where the user has dropped what `active` returned.
        self._adjoints: WeakValueDictionary[int, Any] = WeakValueDictionary()
        self._record: _Record | None = None
        self._lanes: Counter[Hashable] = Counter()
        self._stranded: list[Reversal] = []
        self._reversing = self._is_half_done = False
        self._held: list[Held] = []
        """Array calls that were interrupted, and that the other ranks have recorded."""
        self._place: tuple[bool, Iterator[Any]] | None = None
        """Where an interrupted reverse resumes."""
        self._kept: list[Any] = []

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
        active = WithAdjoint(self, value, derivative_for(value, "adjoint", adjoint))
        memory = memory_of(active.adjoint)
        self._adjoints[id(memory)] = memory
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

        The results are gradients of the sum of all ranks' objectives. Collective over the communicator.
        """
        if not is_running():
            require_mpi("reverse")
        if self._unfinished or self._reversing:
            self._require_rest("reverse")
        if self._is_half_done:
            raise RuntimeError(_HALF_DONE)
        if self._stranded:
            raise RuntimeError(
                "the last reverse failed with sums still on their way to the adjoints; "
                "call zero_adjoints or clear on every rank, and then set the seeds"
            )
        ledger, steps, length = self._ledger, self._steps, len(self._steps)
        if self._place is not None:
            has_messages, rest = self._take_up()
        elif ledger.messages or self._held or self._journal.pending:
            has_messages, rest = self._journal.run(*self._matching()), reversed(steps)
        else:
            try:  # a journal would take longer than the vote itself
                has_messages, rest = ledger.vote(False), reversed(steps)
            except BaseException as error:
                self._journal.break_off(error, *self._matching())
                raise
            if has_messages:
                has_messages = self._journal.run(*self._matching(), done=[True])
        self._reversing, step = True, None
        try:
            for step in rest:
                step()
            if has_messages:
                (step := ledger.finish)()
        except BaseException as error:
            self._break_off(error, step, rest, has_messages)
            raise
        finally:
            self._reversing = False
        if len(steps) != length:
            del steps[length:]
            raise RuntimeError(
                "a recorded function recorded on the tape being reversed; give it its own tape"
            )

    def clear(self) -> None:
        """Forget the record. Active data, its adjoints and persistent requests stay as they are. Local."""
        if self._unfinished or self._reversing:
            self._require_rest("clear")
        if self._journal.pending:
            self._journal.require_rest("clear")
        if self._stranded or self._is_half_done:
            self._finish_stranded()
        while self._held:
            self._held.pop().free()
        self._steps.clear()
        self._ledger.messages.clear()
        self._record = None

    def zero_adjoints(self) -> None:
        """Set the adjoint of everything that `active` has returned to zero, ready for a new seed. Local."""
        if self._place is not None:
            self._journal.require_rest("zero_adjoints")
        self._finish_stranded()
        for memory in self._adjoints.values():
            assign(memory, 0)

    def Barrier(self) -> None:
        """As mpi4py's; `reverse` has a barrier at the same place. Collective over the communicator."""
        super().Barrier()
        self.record(barrier, self._journal, self._private, "reverse of Barrier")

    def _matching(self) -> tuple[str, Callable[[], object], Callable[[], bool], None, bool]:
        """The call that comes before the steps of a reverse, as a journal takes it."""
        ledger, steps = self._ledger, self._steps
        error = _left_behind(self._held[0]) if self._held else None

        def reverse_nothing() -> bool:
            """All of it, so that a later call can finish it."""
            if ledger.match([], error):
                ledger.finish()
            return False

        stages = partial(ledger.match, ledger.messages, error) if steps else reverse_nothing
        return "reverse", lambda: (ledger, len(steps)), stages, None, not steps

    def _break_off(self, error: BaseException, step: Any, rest: Iterator[Any], has_messages: bool) -> None:
        if breaks_off(error) and resumes(step, error):
            remaining = [*rest] if step == self._ledger.finish else [step, *rest]
            self._place, self._kept = (has_messages, iter(remaining)), list(self._adjoints.values())
            self._journal.keep("reverse", self._state(), self._journal.pending.get(None), error)
            return
        if is_ours(step):
            self._journal.pending.pop(None, None)
        self._ledger.abandon()
        self._stranded = started_among(self._steps)
        if breaks_off(error):
            self._is_half_done = True
            error.add_note(_HALF_DONE)

    def _take_up(self) -> Any:
        if of_the_step := self._journal.take("reverse", self._state):
            self._journal.pending[None] = of_the_step
        place, self._place, self._kept = self._place, None, []
        return place

    def _state(self) -> object:
        """A reverse must not resume on adjoints that were seeded anew."""
        adjoints = [crc32(significant_bytes(to_host(memory))) for memory in self._kept]
        return self._ledger, len(self._steps), adjoints

    def _recorded(self, name: str, forward: Callable[[], object], step: Callable[[], object]) -> None:
        """A blocking array call. One that was interrupted is recorded when its round completes."""
        self._journal.require_rest(name)
        length = len(self._steps)
        try:
            forward()
        except BaseException as error:
            self._hold(error, step)
            raise
        if len(self._steps) == length:
            self._steps.append(step)

    def _hold(self, error: BaseException, step: Callable[[], object]) -> None:
        held, waiting, steps = getattr(error, "request", None), self._held, self._steps
        if isinstance(held, Held) and held.on_completion is None:

            def record() -> None:
                waiting[:] = [other for other in waiting if other.on_completion is not record]
                steps.append(step)

            held.on_completion = record
            waiting.append(held)

    def _finish_stranded(self) -> None:
        for reversal in self._stranded:
            while reversal.is_started:
                reversal.finish()
        self._stranded.clear()
        self._is_half_done = False

    def _require_rest(self, action: str) -> None:
        if self._reversing:
            raise RuntimeError(f"{action} from a function that this tape is replaying; give it its own tape")
        waiting = sorted(str(request) for request in self._unfinished if request)
        if waiting:
            message = (
                f"{action} with {len(waiting)} requests outstanding, such as {waiting[0]}: wait for them, "
                "or repeat the call that was interrupted"
            )
            raise Error(MPI.ERR_REQUEST, message)
        wait_until(lambda: not self._unfinished, f"{action} waiting for requests freed in flight")

    def _send(self, cells: Buffer, envelope: Envelope) -> Steps:
        data = cells.read(cells.value)
        data = data.copy() if envelope.call == "Sendrecv_replace" else data
        request = getattr(self._comm, envelope.nonblocking_call)(data, envelope.peer, envelope.tag)
        message = self._ledger.add(True, _adjoint_only(cells), envelope)
        message.fingerprint = fingerprint(data)
        self.record(message.accumulate, 0, data.size)
        status = yield request
        if status.Is_cancelled():
            message.envelope = envelope._replace(peer=MPI.PROC_NULL)
        self.record(message.expect)
        return status

    def _receive(self, cells: Buffer, envelope: Envelope) -> Steps:
        data = cells.read(cells.value)
        request = self._comm.Irecv(data, envelope.peer, envelope.tag)
        message = self._ledger.add(False, cells, envelope._replace(peer=MPI.PROC_NULL))
        status = yield request
        if not status.Is_cancelled():
            count = status.Get_elements(MPI.BYTE) // data.itemsize
            cells = cells.part(0, count)
            message.cells, message.fingerprint = _adjoint_only(cells), fingerprint(data[:count])
            message.envelope = envelope._replace(peer=status.source, tag=status.tag)
            if not cells.value.flags.c_contiguous:
                cells.write(cells.value, data)
            self.record(message.give_back, 0, count)
        return status

    def _partitioned(
        self, cells: Buffer, envelope: Envelope, partitions: int, init: Callable[[Any], Prequest]
    ) -> Prequest:
        request = init(cells.read(cells.value))
        round = partial(self._partitioned_round, cells, envelope, partitions, request)
        return Partitioned([request], partitions, round, self._unfinished)

    def _partitioned_round(
        self, cells: Buffer, envelope: Envelope, partitions: int, request: Any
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

    def _record_part(self, message: Message, begin: int, end: int) -> None:
        message.cuts += begin, end
        self.record(message.accumulate if message.sends else message.give_back, begin, end)

    def _transfer(self, transfer: Transfer, patterns: Patterns) -> None:
        source, target, pattern, _, _, op = transfer
        data = source.read(source.value)
        result, partials = (pattern.forward(data), None) if op == MPI.SUM else patterns.partials(op, data)
        target.write(target.value, result)
        stages = partial(_reverse_transfer, _adjoint_only(source), _adjoint_only(target), pattern, partials)
        self.record(self._journal.run, "reverse", tuple, stages)

    def _halo(self, array: Active, call: HaloCall, async_id: int | None) -> Callable[[], object]:
        operation, values, adjoints, options = call
        key = tuple(adjoints), operation, tuple(each.zeroed for each in options), async_id is not None
        work = partial(halo_adjoint, *key)
        reversal = cache.get((Reversal, id(array), key), lambda: Reversal(lru_cache(work)), [array])
        forward = halo_action(operation, values, options, async_id)
        if async_id is not None:
            return partial(self._record_async, forward, reversal, async_id, f"{operation} of {array._value}")
        step, append = reversal.run, self._steps.append
        held, pending = self._held, self._journal.pending

        def run() -> None:
            if held or pending:
                return self._recorded(operation, forward, step)
            try:
                forward()
            except BaseException as error:
                self._hold(error, step)
                raise
            append(step)

        return run

    def _gmove(self, target: Any, source: Any, async_id: int | None) -> None:
        self._journal.require_rest("gmove")
        sides = value_of(target), value_of(source)
        forward = partial(gmove, *sides, async_id)
        if not isinstance(target, Active):
            return forward()
        nodes, lane = parties("gmove", *sides), None
        if async_id is not None and not all(isinstance(side, Subscriptable) for side in sides):
            # Local arrays have no names that would tell their transfers apart in reverse.
            key = *(share.identity for share in shares_among(*sides)), nodes._grid.ranks
            lane = self._lanes[key] = self._lanes[key] + 1
        given = source._derivative if isinstance(source, Active) else None
        self._record = self._record or _Record()
        reversal = Reversal(partial(_kept_move_adjoint, self._record, nodes, target._derivative, given, lane))
        if async_id is not None:
            return self._record_async(forward, reversal, async_id, f"gmove into {target}")
        self._recorded("gmove", forward, reversal.run)

    def _record_async(
        self, forward: Callable[[], object], reversal: Reversal, async_id: int, name: str
    ) -> None:
        self._journal.require_rest(name)
        forward()
        self._steps.append(reversal.finish)
        at_wait = partial(self._steps.append, reversal.start)
        join_async(async_id, Marker(at_wait, f"{name} with async_id={async_id}", self._unfinished))


def _kept_move_adjoint(record: _Record, nodes: Nodes, target: Any, source: Any, lane: Hashable) -> Work:
    """A program may use any number of sections, so the record keeps only their arrays, and not their work."""
    key = id(record), _side_key(target), _side_key(source), nodes._grid.ranks, lane
    return cache.get(key, partial(move_adjoint, nodes, target, source, lane), [record])


def _side_key(side: Any) -> Hashable:
    if not isinstance(side, Subscriptable):
        return id(side)
    return id(side._as_section()._share), side._as_section()._selection


def _left_behind(held: Held) -> RuntimeError:
    return RuntimeError(
        f"{held.work.label} was interrupted and not completed, so the "
        "record lacks it; repeat that call, or if it was left behind, clear the tape on every rank"
    )


def _adjoint_only(cells: Buffer) -> Buffer:
    """Lets go of the value, of which only the dtype is needed."""
    return cells._replace(value=np.empty(0, cells.value.dtype))


def _reverse_transfer(source: Buffer, target: Buffer, pattern: Pattern, partials: Packed | None) -> None:
    adjoint = pattern.backward(once(target.take_derivative))
    source.write(source.derivative, adjoint if partials is None else adjoint * partials.conj(), add=True)

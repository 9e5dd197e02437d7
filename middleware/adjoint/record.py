"""A tape's steps, and the sweep that runs them backwards."""

from collections.abc import Callable, Iterator, MutableSet
from functools import partial
from typing import Any
from weakref import WeakValueDictionary
from zlib import crc32

from mpi4py import MPI

from ..binding._core import is_running, wait_until
from ..context.context import Context
from ..context.interrupts import significant_bytes
from ..context.journal import Journal, breaks_off
from ..gpu.devices import assign, to_host
from ..requests.errors import Error
from ..requests.lifetime import require_mpi
from ..requests.request import Request
from ..transfer.holding import Held
from .ledger import HAS_MESSAGES, NOT_NEEDED, Ledgers
from .resuming import is_ours, resumes
from .reversals import Reversal, started_among

_HALF_DONE = (
    "reverse was interrupted in a recorded function or other local work, so it cannot resume. If every rank "
    "stopped at the same place, call zero_adjoints or clear and set the seeds again; otherwise end the job"
)


class CacheOwner:
    """Stands for a record in the cache, whose entries for it go when it is cleared."""


class Record:
    """What a tape shares with those that its `on` makes."""

    def __init__(self, context: Context, journal: Journal, unfinished: MutableSet[Request]) -> None:
        self._journal, self._unfinished = journal, unfinished
        self.steps: list[Callable[[], object]] = []
        self.ledgers = Ledgers(context)
        # By their memory, which the record keeps even where the user has dropped what `active` returned.
        self.adjoints: WeakValueDictionary[int, Any] = WeakValueDictionary()
        self.cache_owner: CacheOwner | None = None
        self.reverses = 0
        self.held: list[Held] = []
        """Array calls that were interrupted, and that the other ranks have recorded."""
        self._stranded: list[Reversal] = []
        self._reversing = self._is_half_done = False
        self._place: tuple[bool, Iterator[Any]] | None = None
        """Where an interrupted reverse resumes."""
        self._kept: list[Any] = []

    def reverse(self) -> None:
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
        ledgers, steps, length = self.ledgers, self.steps, len(self.steps)
        if self._place is not None:
            has_messages, rest = self._take_up()
        elif ledgers.own.messages or ledgers.others or self.held or self._journal.pending:
            has_messages, rest = self._journal.run(*self._matching()), reversed(steps)
        else:
            try:  # a journal would take longer than the vote itself
                has_messages, rest = ledgers.own.vote(NOT_NEEDED), reversed(steps)
            except BaseException as error:
                self._journal.break_off(error, *self._matching())
                raise
            if has_messages:
                has_messages = self._journal.run(*self._matching(), done=[[ledgers.own], HAS_MESSAGES])
        self._reversing, step = True, None
        self.reverses += 1
        try:
            for step in rest:
                step()
            if has_messages:
                (step := ledgers.finish)()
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
        if self._unfinished or self._reversing:
            self._require_rest("clear")
        if self._journal.pending:
            self._journal.require_rest("clear")
        if self._stranded or self._is_half_done:
            self._finish_stranded()
        while self.held:
            self.held.pop().free()
        self.steps.clear()
        self.ledgers.own.messages.clear()
        if self.ledgers.others:
            for ledger in self.ledgers.others.values():
                ledger.messages.clear()
        self.cache_owner = None

    def zero_adjoints(self) -> None:
        if self._place is not None:
            self._journal.require_rest("zero_adjoints")
        self._finish_stranded()
        for memory in self.adjoints.values():
            assign(memory, 0)

    def _matching(self) -> tuple[str, Callable[[], object], Callable[[], bool], None, bool]:
        """The call that comes before the steps of a reverse, as a journal takes it."""
        ledgers, steps = self.ledgers, self.steps
        error = _left_behind(self.held[0]) if self.held else None

        def reverse_nothing() -> bool:
            """All of it, so that a later call can finish it."""
            if ledgers.match(error, is_empty=True):
                ledgers.finish()
            return False

        stages = partial(ledgers.match, error) if steps else reverse_nothing
        return "reverse", lambda: (ledgers, len(steps)), stages, None, not steps

    def _break_off(self, error: BaseException, step: Any, rest: Iterator[Any], has_messages: bool) -> None:
        if breaks_off(error) and resumes(step, error):
            remaining = [*rest] if step == self.ledgers.finish else [step, *rest]
            self._place, self._kept = (has_messages, iter(remaining)), list(self.adjoints.values())
            self._journal.keep("reverse", self._state(), self._journal.pending.get(None), error)
            return
        if is_ours(step):
            self._journal.pending.pop(None, None)
        self.ledgers.abandon()
        self._stranded = started_among(self.steps)
        if breaks_off(error):
            self._is_half_done = True
            error.add_note(_HALF_DONE)

    def _take_up(self) -> Any:
        if of_the_step := self._journal.take("reverse", self._state):
            self._journal.pending[None] = of_the_step
        place, self._place, self._kept = self._place, None, []
        self.reverses -= 1  # it is the same one
        return place

    def _state(self) -> object:
        """A reverse must not resume on adjoints that were seeded anew."""
        adjoints = [crc32(significant_bytes(to_host(memory))) for memory in self._kept]
        return self.ledgers, len(self.steps), adjoints

    def run_blocking(self, name: str, forward: Callable[[], object], step: Callable[[], object]) -> None:
        """A blocking array call. One that was interrupted is recorded when its round completes."""
        self._journal.require_rest(name)
        length = len(self.steps)
        try:
            forward()
        except BaseException as error:
            self.hold(error, step)
            raise
        if len(self.steps) == length:
            self.steps.append(step)

    def hold(self, error: BaseException, step: Callable[[], object]) -> None:
        held, waiting, steps = getattr(error, "request", None), self.held, self.steps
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

        def have_ended() -> bool:
            for request in list(self._unfinished):  # the wait loop does not poll freed requests
                request._advance()
            return not self._unfinished

        wait_until(have_ended, f"{action} waiting for requests freed in flight")


def _left_behind(held: Held) -> RuntimeError:
    return RuntimeError(
        f"{held.work.label} was interrupted and not completed, so the "
        "record lacks it; repeat that call, or if it was left behind, clear the tape on every rank"
    )

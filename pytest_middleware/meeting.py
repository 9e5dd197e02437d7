"""Keeps the ranks of a test run in step, and ends the job when some of them are stuck.

Ranks meet after each step: all send a note to rank 0, which answers with a verdict. A watchdog thread on
each rank keeps listening while the main thread is in a test. This stays apart from the library's own wait
loop, because it has to work when a test has just broken that.
"""

import faulthandler
import math
import os
import threading
from collections.abc import Callable
from dataclasses import dataclass
from os import sched_yield
from time import monotonic, sleep  # by name, since tests patch the `time` module
from typing import Any, NoReturn

from mpi4py import MPI

from .outcome import name_ranks
from .stacks import WATCHDOG, describe_threads, place_in_mpi

_NOTE, _VERDICT, _WHERE_ARE_YOU, _STACK, _BLOCKED = range(5)
HELP_WANTED = "help wanted"  # a verdict: the others are blocked, so help them and come again
_WATCH_PERIOD = 0.5
_SECONDS_TO_ANSWER = 4.0
_SECONDS_TO_REPORT = 15.0


@dataclass
class Note:
    """What a rank brings to a meeting."""

    step: str
    content: Any
    trouble: str = ""  # why the others may be waiting in vain for this rank
    traceback: str = ""  # to print if rank 0 cannot
    is_skip: bool = False  # the others may take their time, unless they block
    can_help: bool = False  # if they block, this rank wants to hear so before the job is ended
    is_optional: bool = False  # ranks that have gone on to the next meeting are left out of this one


@dataclass
class Deadlock:
    """Why the job is being ended, and what is known of each rank."""

    reason: str
    notes: dict[int, Note]
    stacks: str


def _pause(since: float) -> None:
    """Give up the core: briefly at first, then for a tenth of the time waited so far."""
    waited = monotonic() - since
    if waited < 1e-3:
        sched_yield()
    else:
        sleep(min(waited / 10, 0.01))


class Meetings:
    """Collective over COMM_WORLD to make. On rank 0, `report` is called, from any thread, before an abort."""

    def __init__(self, grace: float, start_limit: float, report: Callable[[Deadlock], None]) -> None:
        self._grace = grace
        self._report = report
        self._stderr = os.dup(2)  # pytest redirects descriptor 2 during tests
        self._lock = threading.Lock()
        self._closed = threading.Event()
        self._notes: dict[int, Note] = {}
        self._verdicts: list[Any] = []
        self._trouble_since = self._limit = self._place_since = math.inf
        self._place: object = None
        self._helped_at = -math.inf
        self._blocked: set[int] = set()  # the ranks that have been in one MPI call for the grace period
        self._began = monotonic()
        self._arm_native_timer(start_limit, exit=True)
        self._comm, duplicating = MPI.COMM_WORLD.Idup()
        while not duplicating.Test():
            _pause(self._began)
        self.rank, self.size = self._comm.rank, self._comm.size
        self._threads_may_call_mpi = MPI.Query_thread() == MPI.THREAD_MULTIPLE
        self.start_clock(start_limit)
        threading.Thread(target=self._watch, name=WATCHDOG, daemon=True).start()

    def start_clock(self, limit: float) -> None:
        """Local. Allow `limit` seconds from now until the next call."""
        with self._lock:
            self._began, self._limit = monotonic(), limit
            if self.rank == 0:
                self._arm_native_timer(limit + _SECONDS_TO_REPORT, exit=True)
            else:
                self._arm_native_timer(limit + _SECONDS_TO_ANSWER / 2, exit=False)

    def meet(self, note: Note, decide: Callable[[dict[int, Any]], Any] = dict) -> Any:
        """Collective. Rank 0 passes every rank's content to `decide`, and all ranks get the result.

        An optional meeting gives the contents as they are, since rank 0 may be at the next one.
        """
        if MPI.Is_finalized():  # by the project's own last fixture or hook
            return decide({self.rank: note.content})
        arrived = monotonic()
        with self._lock:
            self._take_note(self.rank, note)
            self._place = None
            sending = self._comm.isend(note, 0, _NOTE) if self.rank else MPI.Request()
            if self.rank and not self._threads_may_call_mpi and note.traceback:
                self._say(f"\nRank {self.rank}, which rank 0 may never hear:\n{note.traceback}\n")
        while True:
            with self._lock:
                self._receive()
                if self.rank == 0 and len(self._notes) == self.size and not self._verdicts:
                    self._decide(decide)
                if self._verdicts:
                    sending.wait()
                    del self._notes[self.rank]
                    self._restart_grace()
                    return self._verdicts.pop()
                self._check_clock(may_call_mpi=True)
            _pause(arrived)

    def close(self) -> None:
        """Collective. Stop watching."""
        with self._lock:
            self._closed.set()
            faulthandler.cancel_dump_traceback_later()
            os.close(self._stderr)
            if not MPI.Is_finalized():
                self._comm.Free()

    def _decide(self, decide: Callable[[dict[int, Any]], Any]) -> None:
        notes = {rank: note for rank, note in self._notes.items() if note.is_optional} or dict(self._notes)
        if len({note.step for note in notes.values()}) > 1:
            self._abort_from_root(f"the ranks are out of step ({self._troubles()})", may_call_mpi=True)
        contents = {rank: notes[rank].content for rank in sorted(notes)}
        verdict = contents if notes[min(notes)].is_optional else decide(contents)
        self._answer(list(notes), verdict)

    def _answer(self, ranks: list[int], verdict: Any) -> None:
        for rank in ranks:
            if rank:
                del self._notes[rank]
                self._comm.send(verdict, rank, _VERDICT)
            else:
                self._verdicts.append(verdict)
        self._restart_grace()

    def _restart_grace(self) -> None:
        """Forget the troubles of the notes that have been answered."""
        self._trouble_since = math.inf
        for rank, note in self._notes.items():
            self._take_note(rank, note)

    def _take_note(self, rank: int, note: Note) -> None:
        self._notes[rank] = note
        self._blocked.discard(rank)
        if note.trouble and not note.is_skip:
            self._trouble_since = min(self._trouble_since, monotonic())

    def _troubles(self) -> str:
        by_trouble: dict[str, list[int]] = {}
        for rank, note in self._notes.items():
            if note.trouble:
                by_trouble.setdefault(note.trouble, []).append(rank)
        return "; ".join(f"{name_ranks(ranks)} {trouble}" for trouble, ranks in by_trouble.items())

    def _receive(self) -> dict[int, str]:
        """Handle the messages that have come, and return the stacks among them."""
        status, stacks = MPI.Status(), {}
        while (message := self._comm.improbe(status=status)) is not None:
            content = message.recv()
            if status.tag == _NOTE:
                self._take_note(status.source, content)
            elif status.tag == _VERDICT:
                self._verdicts.append(content)
            elif status.tag == _STACK:
                stacks[status.source] = content
            elif status.tag == _BLOCKED:
                self._blocked ^= {status.source}
            else:
                faulthandler.cancel_dump_traceback_later()
                self._comm.send(describe_threads(), 0, _STACK)
        return stacks

    def _watch(self) -> None:
        while not self._closed.wait(_WATCH_PERIOD):
            with self._lock:
                # Leave quick tests alone: a call from here also advances the test's own messages.
                if self._closed.is_set() or monotonic() - self._began < _WATCH_PERIOD:
                    continue
                may_call_mpi = self._threads_may_call_mpi and not MPI.Is_finalized()
                if may_call_mpi:
                    self._receive()
                # A main thread that is at the meeting checks the clock itself, and may always call MPI.
                if self.rank not in self._notes:
                    if may_call_mpi:
                        self._tell_if_blocked()
                    self._check_clock(may_call_mpi)

    def _tell_if_blocked(self) -> None:
        """Tell rank 0 each time that this changes."""
        place = place_in_mpi()
        if place is None or place != self._place:
            self._place, self._place_since = place, monotonic()
        is_blocked = monotonic() > self._place_since + max(self._grace, _WATCH_PERIOD)
        if is_blocked != (self.rank in self._blocked):
            self._blocked ^= {self.rank}
            if self.rank:
                self._comm.send(None, 0, _BLOCKED)

    def _is_stalled(self) -> bool:
        """Whether some ranks have skipped, and all that are not waiting for them here are blocked."""
        if monotonic() < self._helped_at + self._grace + 2 * _WATCH_PERIOD:  # what they last said is old
            return False
        return bool(self._blocked and len(self._blocked | set(self._notes)) == self.size and self._troubles())

    def _check_clock(self, may_call_mpi: bool) -> None:
        # The other ranks act only if rank 0 has failed to.
        now = monotonic() - (self.rank and _SECONDS_TO_ANSWER + _SECONDS_TO_REPORT)
        if now > self._trouble_since + self._grace:
            reason = f"{self._troubles()}, and others had not finished {self._grace:g} s later (--mpi-grace)"
        elif self._is_stalled():
            if helpers := [rank for rank, note in self._notes.items() if note.can_help]:
                self._helped_at = now
                return self._answer(helpers, HELP_WANTED)
            reason = f"{self._troubles()}, and the others blocked in MPI for {self._grace:g} s (--mpi-grace)"
        elif now > self._began + self._limit:
            reason = f"the time limit of {self._limit:g} s has passed (--mpi-timeout)"
        else:
            return
        if self.rank == 0:
            self._abort_from_root(reason, may_call_mpi)
        note = self._notes.get(self.rank)
        details = note.traceback if note else describe_threads()
        self._abort(f"\nRank {self.rank} ends the job, as rank 0 is silent: {reason}\n{details}\n")

    def _abort_from_root(self, reason: str, may_call_mpi: bool) -> NoReturn:
        self._arm_native_timer(_SECONDS_TO_ANSWER + _SECONDS_TO_REPORT, exit=True)
        try:
            stacks = self._gather_stacks(may_call_mpi)
            self._report(Deadlock(reason, self._notes, stacks))
        except Exception as error:
            self._abort(f"\nEnding the job: {reason}. The report failed too: {error!r}\n")
        self._abort("")

    def _gather_stacks(self, may_call_mpi: bool) -> str:
        asked, stacks = monotonic(), {0: describe_threads()}
        missing = [rank for rank in range(self.size) if rank not in self._notes]
        for rank in missing:
            if rank and may_call_mpi:
                self._comm.send(None, rank, _WHERE_ARE_YOU)
        while set(missing) - set(stacks) and monotonic() < asked + _SECONDS_TO_ANSWER:
            stacks |= self._receive() if may_call_mpi else {}
            _pause(asked)
        silent = "  No answer. Past the time limit, it writes its stack to standard error.\n"
        parts = [f"Stack of rank {rank}:\n{stacks.get(rank, silent)}" for rank in missing]
        if waiting := set(range(self.size)) - set(missing):
            parts.append(f"Finished and waiting for the others: {name_ranks(waiting)}\n")
        return "\n".join(parts)

    def _say(self, text: str) -> None:
        os.write(self._stderr, text.encode(errors="replace"))

    def _abort(self, last_words: str) -> NoReturn:
        self._say(last_words)
        sleep(0.3)  # launchers drop the output that they have not forwarded yet
        if not MPI.Is_finalized():
            MPI.COMM_WORLD.Abort(1)
        os._exit(1)

    def _arm_native_timer(self, seconds: float, exit: bool) -> None:
        """Have a C thread print the stacks later, which works even if a test never releases the GIL."""
        if seconds < threading.TIMEOUT_MAX:
            faulthandler.dump_traceback_later(seconds, file=self._stderr, exit=exit)
        else:
            faulthandler.cancel_dump_traceback_later()

"""Starts a rank's profile, and brings those of all ranks together at the end.

The records travel as control messages, which are all read before a job ends. So no rank waits for one.
"""

import pickle
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

from mpi4py import MPI

from ..compat.world import world
from ..context.context import Context
from ..context.peer import Kind
from ..requests.engine import engine
from ..requests.shutdown import Stage, at_shutdown
from .recording import Recorder, Timings
from .table import table_of
from .timers import add_timers
from .trace import write_trace

MOST_EVENTS_OF_A_RANK, MOST_EVENTS = 200_000, 2_000_000


class Profiler:
    """Times the calls of `api` from now on."""

    def __init__(self, api: dict[str, Any], trace: Path | None) -> None:
        self._recorder, self._trace = Recorder(MOST_EVENTS_OF_A_RANK if trace else 0), trace
        self._widest: Context | None = None
        """Of all contexts so far. It is kept even if the program frees its communicator."""
        self._records: list[Timings] = []
        add_timers(self._recorder, api)
        engine.on_new_context.append(self._consider)
        at_shutdown(Stage.DELIVER, self._hand_in)
        at_shutdown(Stage.REPORT, self._report)

    def _consider(self, context: Context) -> None:
        is_wider = self._widest is None or context.size > self._widest.size
        if is_wider and world.holds(context.channel.comm):  # each job reports for itself
            self._widest = context
            self._recorder.most_events = min(self._recorder.most_events, MOST_EVENTS // context.size)

    def _hand_in(self) -> None:
        record, context = self._recorder.finish(engine.world_rank), self._widest
        if context is None or context.rank == 0:
            self._records.append(record)
        else:
            with suppress(MPI.Exception):  # that rank has failed
                context.channel.send(0, Kind.PROFILE, payload=pickle.dumps(record))

    def _report(self) -> None:
        messages = [message for channel in engine.channels for message in channel.inbox[Kind.PROFILE]]
        self._records += [pickle.loads(message.payload) for message in messages]
        if not (records := sorted(self._records, key=lambda record: record.rank)):
            return
        text = table_of(records) + (self._write_trace(self._trace, records) if self._trace else "")
        for stream, output in (sys.stdout, ""), (sys.__stderr__, text):  # so that the table comes last
            with suppress(OSError, ValueError):  # the program may have closed it
                print(output, end="", file=stream, flush=True)

    def _write_trace(self, path: Path, records: list[Timings]) -> str:
        """Returns a line that says what became of it."""
        if first := records[0].rank:  # these ranks have no communicator in common with rank 0
            path = path.with_stem(f"{path.stem}-{first}")
        try:
            write_trace(path, records)
        except OSError as error:
            return f"middleware: could not write the trace to {path}: {error}\n"
        is_cut = any(len(each.events) < sum(cost.count for cost in each.costs.values()) for each in records)
        cut = f"; it ends after {max(len(each.events) for each in records):,} calls of a rank" * is_cut
        return f"middleware: the trace is in {path}{cut}\n"

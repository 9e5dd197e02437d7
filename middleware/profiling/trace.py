"""The trace of a profiled job, in the JSON format of Chrome's trace events, which Perfetto opens."""

import json
from collections.abc import Iterator, Sequence
from functools import cache
from pathlib import Path

from .recording import Timings
from .table import place_of

_MICROSECONDS = 1e6


def write_trace(path: Path, records: Sequence[Timings]) -> None:
    draft = path.with_name(f".{path.name}.draft")
    try:
        with draft.open("w", encoding="utf-8") as file:
            file.write('{"traceEvents": [\n')
            file.writelines(",\n" * bool(k) + json.dumps(entry) for k, entry in enumerate(_entries(records)))
            file.write("\n]}\n")
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def _entries(records: Sequence[Timings]) -> Iterator[dict[str, object]]:
    origin = min((event.began for record in records for event in record.events), default=0.0)
    place = cache(place_of)
    for record in records:
        process = record.rank + 1  # Perfetto takes process 0 for the kernel's
        yield {"ph": "M", "pid": process, "name": "process_name", "args": {"name": f"rank {record.rank}"}}
        for event in record.events:
            details = {"site": place(event.site), "bytes": event.nbytes}
            yield {
                "ph": "X",
                "pid": process,
                "tid": event.thread,
                "name": event.site.call,
                "ts": round((event.began - origin) * _MICROSECONDS, 3),
                "dur": round(event.seconds * _MICROSECONDS, 3),
                "args": {**details, "waiting_us": round(event.waiting * _MICROSECONDS, 3)},
            }

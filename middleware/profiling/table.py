"""The table with which a profiled job ends."""

import os
from collections import defaultdict
from collections.abc import Callable, Sequence

from .recording import Cost, Site, Timings

# Ranks that wait about equally long have no late one among them.
_LEAST_LEAD_SECONDS, _LEAST_LEAD_SHARE = 1e-3, 0.25
_HEADS = "Call", "Site", "Ranks", "Count", "Bytes", "Moving (ms)", "Waiting (ms)", "Late"
_TEXT_COLUMNS = 2
_FOLDER = os.getcwd() + os.sep  # by the end, the program may have left or removed it


def table_of(records: Sequence[Timings]) -> str:
    sites: dict[Site, dict[int, Cost]] = defaultdict(dict)
    for record in records:
        for site, cost in record.costs.items():
            sites[site][record.rank] = cost
    slowest_first = sorted(sites, key=lambda site: -max(t.moving + t.waiting for t in sites[site].values()))
    rows = [_HEADS, *((site.call, place_of(site), *_figures(sites[site])) for site in slowest_first)]
    rows.append(("All calls", "", *_figures({record.rank: _sum_of(record) for record in records})))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = [
        "  ".join(
            (str.ljust if k < _TEXT_COLUMNS else str.rjust)(cell, widths[k]) for k, cell in enumerate(row)
        )
        for row in rows
    ]
    ranks = f"{len(records)} ranks" if len(records) > 1 else f"rank {records[0].rank}"
    seconds = max(record.seconds for record in records)
    title = f"middleware: profile of {ranks} over {seconds:.3f} s; a..b is the least and the most of any rank"
    return "".join(f"{line.rstrip()}\n" for line in (title, *lines, _between_calls(records)))


def _between_calls(records: Sequence[Timings]) -> str:
    """Calls in several threads overlap, and can add up to more than all the time."""
    costs = [(record, _sum_of(record)) for record in records]
    rest = sorted((max(0.0, each.seconds - cost.moving - cost.waiting), each.rank) for each, cost in costs)
    ends = dict.fromkeys(f"{1e3 * seconds:,.1f} ms on rank {rank}" for seconds, rank in (rest[0], rest[-1]))
    return f"middleware: outside these calls, {' to '.join(ends)}"


def place_of(site: Site) -> str:
    return f"{site.file.removeprefix(_FOLDER)}:{site.line}" if site.file else "(compiled)"


def _sum_of(record: Timings) -> Cost:
    rows = [(each.count, each.nbytes, each.moving, each.waiting) for each in record.costs.values()]
    return Cost(*map(sum, zip(*rows, strict=True)))


def _figures(by_rank: dict[int, Cost]) -> list[str]:
    def spread(name: str, show: Callable[[float], str]) -> str:
        values = [getattr(cost, name) for cost in by_rank.values()]
        return "..".join(dict.fromkeys([show(min(values)), show(max(values))]))

    counts = [spread(name, "{:,}".format) for name in ("count", "nbytes")]
    times = [spread(name, lambda seconds: f"{1e3 * seconds:,.1f}") for name in ("moving", "waiting")]
    return [str(len(by_rank)), *counts, *times, _late_rank(by_rank)]


def _late_rank(by_rank: dict[int, Cost]) -> str:
    """The others wait for the rank that comes last, and it waits for nobody."""
    late = min(by_rank, key=lambda rank: by_rank[rank].waiting)
    most = max(cost.waiting for cost in by_rank.values())
    lead = most - by_rank[late].waiting
    return f"rank {late}" if lead > max(_LEAST_LEAD_SECONDS, _LEAST_LEAD_SHARE * most) else ""

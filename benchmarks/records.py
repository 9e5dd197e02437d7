"""Results kept as lines of JSON, so that several jobs can make one report."""

import argparse
import json
import os
from collections import defaultdict
from pathlib import Path
from statistics import median

SHARED, MESSAGES, NETWORK = "shared memory", "MPI on one host", "MPI between hosts"
Cases = dict[tuple, list[dict[str, float]]]


def record_file(description: str) -> Path | None:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--record", type=Path, metavar="FILE", help="append the results to this file")
    return parser.parse_args().record


def record(path: Path | None, benchmark: str, case: tuple, micros: dict[str, float]) -> None:
    """Collective over all ranks."""
    from mpi4py.MPI import COMM_WORLD, Get_processor_name  # here, since those who only read need no MPI

    transport = MESSAGES if os.environ.get("MIDDLEWARE_SHARED_MEMORY") == "0" else SHARED
    if len(set(COMM_WORLD.allgather(Get_processor_name()))) > 1:
        transport = NETWORK
    line = {"benchmark": benchmark, "transport": transport, "case": case, "us": micros}
    if path and COMM_WORLD.rank == 0:
        with path.open("a") as file:
            print(json.dumps(line), file=file)


def runs(path: Path, benchmark: str) -> dict[str, Cases]:
    """For each transport and case, the microseconds of every run."""
    found: dict = defaultdict(lambda: defaultdict(list))
    for line in map(json.loads, path.read_text().splitlines()):
        if line["benchmark"] == benchmark:
            found[line["transport"]][tuple(line["case"])].append(line["us"])
    return {transport: dict(cases) for transport, cases in found.items()}


def count_runs(cases: Cases) -> str:
    count = min(map(len, cases.values()))
    return "one run" if count == 1 else f"medians of {count} runs"


def median_time(repeats: list[dict[str, float]], name: str) -> float:
    return median(micros[name] for micros in repeats)


def median_ratio(repeats: list[dict[str, float]], name: str, reference: str) -> float:
    """Ratios are taken within each run, since only interleaved times can be compared."""
    return median(micros[name] / micros[reference] for micros in repeats)


def print_table(title: str, header: list[str], rows: list[list[str]]) -> None:
    """In Markdown, aligned for the terminal."""
    widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]
    rule = ["-" * widths[0], *("-" * (width - 1) + ":" for width in widths[1:])]
    print(f"\n{title}:\n")
    for first, *rest in header, rule, *rows:
        print("|", " | ".join([first.ljust(widths[0]), *map(str.rjust, rest, widths[1:])]), "|")

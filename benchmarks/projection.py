"""Fits latency and bandwidth to what transports.py recorded, and projects `reflect` to 10,000 ranks.

    python benchmarks/projection.py FILE

An exchange costs the copies that a rank alone would make, plus latency + bytes / bandwidth for each
neighbour, one after another. The neighbours and bytes are those of the library's own plans.
"""

import math
import sys
from collections import Counter
from itertools import product
from pathlib import Path
from statistics import median
from typing import NamedTuple

import numpy as np
from records import NETWORK, SHARED, Cases, count_runs, median_time, print_table, runs

from middleware.geometry.grid import Grid
from middleware.geometry.halo import reflect_plan
from middleware.geometry.halo_options import halo_options
from middleware.geometry.layout import Layout

Shape = tuple[int, ...]
HOST = 5, 5, 4  # the ranks of one host, as a block of the grid
GRIDS = (5, 5, 4), (10, 10, 10), (25, 20, 20)


class Link(NamedTuple):
    latency: float
    """Microseconds per neighbour."""
    per_byte: float
    """Microseconds per byte sent, while as many are received."""

    def cost(self, nbytes: int) -> float:
        return self.latency + nbytes * self.per_byte


# Not measured: 2 µs, and one 100 Gb/s adapter for all the ranks of a host.
ASSUMED_FABRIC = Link(2.0, 1 / 12_500)


def added_by_a_neighbour(repeats: list[dict[str, float]]) -> float:
    return median(micros["paired"] - micros["alone"] for micros in repeats)


def fit(rows: Cases) -> Link:
    """Least squares of the relative error, so that short messages count as much as long ones."""
    sizes = [nbytes for (nbytes,) in rows]
    added = [added_by_a_neighbour(repeats) for repeats in rows.values()]
    weights = [1 / median_time(repeats, "paired") for repeats in rows.values()]
    per_byte, latency = np.polyfit(sizes, added, 1, w=weights)
    return Link(latency, per_byte)


def span_of_errors(link: Link, cases: Cases) -> str:
    ratios = [
        (median_time(repeats, "alone") + link.cost(case[-1])) / median_time(repeats, "paired")
        for case, repeats in cases.items()
    ]
    return f"{min(ratios):.2f} to {max(ratios):.2f}"


def host_traffic(ranks: Shape, size: int) -> list[tuple[list[int], list[int]]]:
    """For each rank of one host, the bytes to each neighbour on it and off it. All hosts are alike."""
    grid = Grid.of(*ranks)
    layout = Layout.distribute(tuple(size * extent for extent in ranks), "block", grid).with_shadow(1)
    options = halo_options(layout, np.dtype(float), periodic=True)
    here = {grid.rank_at(coords) for coords in product(*map(range, HOST))}
    traffic = []
    for rank in here:
        sent: Counter[int] = Counter()
        for move in reflect_plan(layout, rank, options).sends:
            sent[move.peer] += 8 * move.source.size
        traffic.append(
            ([sent[peer] for peer in sent.keys() & here], [sent[peer] for peer in sent.keys() - here])
        )
    return traffic


def project(ranks: Shape, size: int, copies: float, memory: Link, network: Link) -> float:
    """Microseconds for the slowest rank, or for the host's one link to carry all that leaves."""
    traffic = host_traffic(ranks, size)
    slowest = max(sum(map(memory.cost, near)) + sum(map(network.cost, far)) for near, far in traffic)
    leaving = sum(sum(far) for _, far in traffic)
    return copies + max(slowest, leaving * ASSUMED_FABRIC.per_byte)


def main() -> None:
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    rows, cubes = (runs(Path(sys.argv[1]), benchmark) for benchmark in ("rows", "cubes"))
    links = {transport: fit(cases) for transport, cases in rows.items()}
    print_table(
        f"Fitted on two ranks ({count_runs(rows[SHARED])}); the spans are modelled over measured times",
        ["Transport", "Latency, µs", "Bandwidth, GB/s", "Rows (fitted)", "Cubes (not fitted)"],
        [
            [name, f"{link.latency:.2f}", f"{1e-3 / link.per_byte:.2f}"]
            + [span_of_errors(link, cases[name]) for cases in (rows, cubes)]
            for name, link in links.items()
        ],
    )
    networks = {"Measured link, µs": links[NETWORK]} if NETWORK in links else {}
    networks["Assumed fabric, µs"] = ASSUMED_FABRIC
    copies = {size: median_time(repeats, "alone") for (size, _, _), repeats in cubes[SHARED].items()}
    print_table(
        "PROJECTION, not a measurement: one periodic reflect of width 1, with corners",
        ["Block", "Ranks", "Hosts", *networks],
        [
            [f"{size}^3", f"{math.prod(ranks):,}", str(math.prod(ranks) // math.prod(HOST))]
            + [f"{project(ranks, size, copies[size], links[SHARED], link):.0f}" for link in networks.values()]
            for size, ranks in product(copies, GRIDS)
        ],
    )


if __name__ == "__main__":
    main()

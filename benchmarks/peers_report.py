"""Tables and a chart from what peers.py or peer_ghosts.py recorded, one file for each MPI.

python benchmarks/peers_report.py exchange-mpich.jsonl exchange-openmpi.jsonl --chart peers.png
"""

import argparse
from collections.abc import Callable
from pathlib import Path
from statistics import geometric_mean

import matplotlib
from matplotlib.figure import Figure
from records import SHARED, Cases, count_runs, median_ratio, median_time, print_table, runs

OURS = "middleware"
MPI_NAMES = {"mpich": "MPICH", "openmpi": "Open MPI"}
LABELS = {
    "C": "C, by hand",
    "mpi4py": "mpi4py, by hand",
    "DMDA": "PETSc DMDA (copies the block)",
    "VecScatter": "PETSc VecScatter, by hand",
}


def slowdowns(cases: Cases) -> dict[str, list[float]]:
    """For each library, its time over ours in each case."""
    libraries = [name for name in next(iter(cases.values()))[0] if ":" not in name]
    return {name: [median_ratio(repeats, name, OURS) for repeats in cases.values()] for name in libraries}


def block(ndim: int, size: int, width: int, axis: int) -> dict[str, str]:
    return {"Block": f"{size}^{ndim}, width {width}", "Split": str(axis)}


def mesh(_owned: int, count: int, width: int) -> dict[str, str]:
    return {"Ghost rows": f"{count:,}", "Doubles": str(width)}


def tabulate(title: str, cases: Cases, describe: Callable[..., dict[str, str]]) -> None:
    others = {name: ratios for name, ratios in slowdowns(cases).items() if name != OURS}
    rows = [
        [*describe(*case).values(), f"{median_time(repeats, OURS):.1f}"]
        + [f"{ratios[k]:.2f}" for ratios in others.values()]
        for k, (case, repeats) in enumerate(cases.items())
    ]
    rows.append(["Geometric mean", "", "", *(f"{geometric_mean(ratios):.2f}" for ratios in others.values())])
    title = f"{title}; our speed-up over each ({count_runs(cases)})"
    print_table(title, [*describe(*next(iter(cases))), f"{OURS}, µs", *others], rows)


def draw(panels: dict[str, dict[str, list[float]]], path: Path) -> None:
    matplotlib.rcParams.update({"font.size": 10})
    figure = Figure(figsize=(7.5, 2.9), layout="constrained")
    everything = {name: ratios for panel in reversed(panels.values()) for name, ratios in panel.items()}
    order = sorted(everything, key=lambda name: geometric_mean(everything[name]))
    grid = figure.subplots(1, len(panels), sharex=True, sharey=True, squeeze=False)[0]
    for axes, (title, panel) in zip(grid, panels.items(), strict=True):
        means = {order.index(name): geometric_mean(ratios) for name, ratios in panel.items()}
        colours = ["#d9541e" if name == OURS else "#8496a9" for name in panel]
        bars = axes.barh(list(means), list(means.values()), height=0.7, color=colours)
        axes.bar_label(bars, fmt="%.1f\N{MULTIPLICATION SIGN}", padding=3)
        axes.set_yticks(range(len(order)), [LABELS.get(name, name) for name in order])
        axes.set(xticks=[], ylim=(len(order) - 0.5, -0.5), xmargin=0.18)
        axes.set_title(title, loc="left", fontsize="medium")
        axes.tick_params(length=0)
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    figure.suptitle("Time of one halo exchange (shorter is better)", fontweight="bold")
    note = f"2 ranks on one host; geometric mean of {len(everything[OURS])} periodic 2-D and 3-D cases"
    figure.supxlabel(note, fontsize="small", color="#555555")
    figure.savefig(path, dpi=130)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("records", type=Path, nargs="+")
    parser.add_argument("--chart", type=Path, metavar="FILE", help="the picture to write")
    args = parser.parse_args()
    panels = {}
    for path in args.records:
        mpi = MPI_NAMES.get(path.stem.partition("-")[2], path.stem)
        for transport, cases in runs(path, "ghosts").items():
            tabulate(f"{mpi}, ours by {transport}", cases, mesh)
        for transport, cases in runs(path, "peers").items():
            tabulate(f"{mpi}, ours by {transport}", cases, block)
            if transport == SHARED:
                panels[mpi] = slowdowns(cases)
    if args.chart:
        draw(panels, args.chart)


if __name__ == "__main__":
    main()

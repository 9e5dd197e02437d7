"""A table from what stencil.py recorded.

python benchmarks/stencil_report.py FILE
"""

import sys
from pathlib import Path

from records import SHARED, count_runs, median_ratio, median_time, print_table, runs

VARIANTS = "blocking", "overlapped", "split only"


def speed_up(repeats: list[dict[str, float]], name: str) -> float:
    """Over mpi4py. Each time is first set against that of the kernel alone in its run."""
    return median_ratio(repeats, "mpi4py", "compute") / median_ratio(repeats, name, "compute")


def main() -> None:
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    transports = runs(Path(sys.argv[1]), "stencil")
    rows = [
        [transport, f"{size}^3", str(axis), f"{median_time(repeats, 'compute'):.0f}"]
        + [f"{speed_up(repeats, name):.2f}" for name in (*VARIANTS, "compute")]
        for transport, cases in transports.items()
        for (size, axis), repeats in cases.items()
    ]
    header = ["Ours by", "Block", "Split", "Kernel, µs", *VARIANTS, "kernel alone"]
    print_table(f"Whole steps, as speed-ups over mpi4py ({count_runs(transports[SHARED])})", header, rows)


if __name__ == "__main__":
    main()

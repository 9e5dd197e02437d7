"""A table from what stencil.py recorded.

python benchmarks/stencil_report.py FILE
"""

import sys
from pathlib import Path

from records import SHARED, count_runs, median_ratio, median_time, print_table, runs

VARIANTS = "mpi4py", "blocking", "overlapped", "split only"


def main() -> None:
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    transports = runs(Path(sys.argv[1]), "stencil")
    rows = [
        [transport, f"{size}^3", str(axis), f"{median_time(repeats, 'compute'):.0f}"]
        + [f"{median_ratio(repeats, name, 'compute'):.2f}" for name in VARIANTS]
        for transport, cases in transports.items()
        for (size, axis), repeats in cases.items()
    ]
    header = ["Ours by", "Block", "Split", "Kernel, µs", *VARIANTS]
    print_table(
        f"Whole steps, as multiples of the kernel alone ({count_runs(transports[SHARED])})", header, rows
    )


if __name__ == "__main__":
    main()

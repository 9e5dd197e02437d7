"""What a neighbour adds to `reflect`, by the size of the message: the input of projection.py.

    mpiexec -n 2 python benchmarks/transports.py

Each case is timed on two ranks, and with each rank alone as its own neighbour, which leaves only the copies.
The model is fitted to the rows, whose faces are contiguous, and is tested on the cubes.
"""

import sys

import numpy as np
from mpi4py import MPI
from records import record, record_file
from timing import WORLD, Runner, race, repeat, show

import middleware as mw

ROW_CELLS = [4**power for power in range(9)]
CUBE_SIZES = 32, 64, 128


def exchange(comm: MPI.Intracomm, block: tuple[int, ...], shadow: tuple[int, ...], axis: int) -> Runner:
    grid = tuple(comm.size if d == axis else 1 for d in range(len(block)))
    shape = [cells * ranks for cells, ranks in zip(block, grid, strict=True)]
    u = mw.zeros(mw.Template(shape, onto=mw.Nodes(grid, comm)), shadow=shadow)
    u.local = np.ravel_multi_index(u.indices(), shape)
    u.reflect(periodic=True)
    cells = [np.arange(i.min() - w, i.max() + w + 1) for i, w in zip(u.indices(), shadow, strict=True)]
    if not np.array_equal(u.padded, np.ravel_multi_index(np.ix_(*cells), shape, mode="wrap")):
        print("wrong shadow values", file=sys.stderr)
        WORLD.Abort(1)
    return repeat(lambda: u.reflect(periodic=True))


def measure(block: tuple[int, ...], shadow: tuple[int, ...], axis: int) -> dict[str, float]:
    comms = {"alone": MPI.COMM_SELF, "paired": WORLD}
    return race({name: exchange(comm, block, shadow, axis) for name, comm in comms.items()}, batches=21)


def main() -> None:
    path = record_file(__doc__)
    if WORLD.size != 2:
        sys.exit(f"Run this on 2 ranks, not {WORLD.size}")
    show("us/exchange", "split", "bytes sent", "alone", "paired")
    for cells in ROW_CELLS:
        micros, nbytes = measure((4, cells), (1, 0), 0), 2 * cells * 8
        show(f"4x{cells}", 0, nbytes, *micros.values())
        record(path, "rows", (nbytes,), micros)
    for size in CUBE_SIZES:
        for axis in 0, 2:
            micros, nbytes = measure((size,) * 3, (1, 1, 1), axis), 2 * (size + 2) ** 2 * 8
            show(f"{size}^3", axis, nbytes, *micros.values())
            record(path, "cubes", (size, axis, nbytes), micros)


if __name__ == "__main__":
    main()

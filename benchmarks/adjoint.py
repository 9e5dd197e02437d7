"""What a tape adds to a reflect: the time to record and reverse it, and the bytes that it keeps.

    mpiexec -n 2 python benchmarks/adjoint.py

The ratios are for tapes that take 30 ms and 4 ms to record and reverse, and for a tape of one step. Exits 1
if the first is over 3, or a record takes 500 bytes.
"""

import sys
import tracemalloc

import numpy as np
from mpi4py import MPI
from timing import WORLD, race, show

import middleware as mw

# (dimensions, cells per rank along each, shadow width); each is split along its first and last axis.
GRIDS = [(2, 1024, 1), (3, 128, 2)]
MOST_TIMES_PLAIN, MOST_BYTES = 3, 500


def make(ndim: int, size: int, width: int, axis: int) -> mw.Array:
    grid = tuple(WORLD.size if d == axis else 1 for d in range(ndim))
    return mw.zeros(mw.Template(tuple(size * g for g in grid), onto=mw.Nodes(grid)), shadow=width)


def verify(tape: mw.Tape, x) -> None:
    """The dot-product test, in integers so that it is exact."""
    before, seed = np.random.default_rng(WORLD.rank).integers(9, size=(2, *x.value.padded.shape), dtype="i1")
    x.value, x.adjoint = before, seed
    tape.reflect(x, periodic=True)
    tape.reverse()
    if WORLD.allreduce((x.value.padded * seed).sum() - (x.adjoint.padded * before).sum()):
        sys.exit("wrong adjoint")


def measure(u: mw.Array) -> tuple[float, ...]:
    tape = mw.Tape(WORLD)
    x = tape.active(u)
    u.padded = x.adjoint = 0  # touch the pages

    def plain(times: int) -> None:
        for _ in range(times):
            u.reflect(periodic=True)

    def taped(times: int) -> None:
        for _ in range(times):
            tape.reflect(x, periodic=True)
        tape.reverse()
        tape.clear()

    def one_by_one(times: int) -> None:
        for _ in range(times):
            taped(1)

    # A batch starts with its array out of the cache, which weighs most on a short tape.
    runners = {"plain": plain, "taped": taped, "one by one": one_by_one}
    long, short = race(runners, batches=15, batch_s=0.03), race(runners)
    verify(tape, x)
    ratios = (
        long["taped"] / long["plain"],
        short["taped"] / short["plain"],
        long["one by one"] / long["plain"],
    )
    return long["plain"], *ratios


def bytes_per_reflect(steps: int, async_id: int | None) -> float:
    tape = mw.Tape(WORLD)
    x = tape.active(make(2, 16, 1, 0))
    tracemalloc.start()
    for _ in range(steps):
        tape.reflect(x, periodic=True, async_id=async_id)
        if async_id is not None:
            mw.wait_async(async_id)
    used = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    return WORLD.allreduce(used, MPI.MAX) / steps


def main() -> int:
    ratios, sizes = [], []
    show("us/reflect", "split", "plain", "x 30ms tape", "x 4 ms tape", "x 1 step")
    for ndim, size, width in GRIDS:
        for axis in 0, ndim - 1:
            row = measure(make(ndim, size, width, axis))
            ratios.append(row[1])
            show(f"{size}^{ndim} w{width}", axis, *row)
    show("bytes/record", "blocking", "async")
    for steps in 10**4, 10**5:
        sizes += [bytes_per_reflect(steps, async_id) for async_id in (None, 0)]
        show(steps, *sizes[-2:])
    return int(max(ratios) > MOST_TIMES_PLAIN or max(sizes) >= MOST_BYTES)


if __name__ == "__main__":
    sys.exit(main())

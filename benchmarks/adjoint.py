"""The speed of a tape and a tangent against two plain calls, one for the values and one for the derivatives.

    mpiexec -n 2 python benchmarks/adjoint.py

First a reflect, on tapes that take 30 ms and 4 ms to record and reverse and on a tape of one step, and the
bytes that a tape keeps. Exits 1 if the first speed-up is below 2/3, or a record takes 500 bytes.

Then the other calls of a time loop, on a tape and on a bundled tangent. The plain call is ours for a reflect
or gmove, and else mpi4py's. `--calls` measures only those.
"""

import sys
import tracemalloc
from functools import partial

import numpy as np
from mpi4py import MPI
from timing import WORLD, race, repeat, show

import middleware as mw

# (dimensions, cells per rank along each, shadow width); each is split along its first and last axis.
GRIDS = [(2, 1024, 1), (3, 128, 2)]
# The cells of the other calls, and the side of each rank's square in those that take one.
SIDES = {WORLD.size * 8: 16, WORLD.size << 15: 256}
LEAST_SPEEDUP, MOST_BYTES = 2 / 3, 500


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
    cases = (long, "taped"), (short, "taped"), (long, "one by one")
    return long["plain"], *(2 * times["plain"] / times[name] for times, name in cases)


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


def hypot_in_place(given, room, _) -> None:
    np.hypot(np.frombuffer(given), np.frombuffer(room), out=np.frombuffer(room))


def hypot_partials(a, b):
    length = np.hypot(a, b)
    return a / length, b / length


def one_round(request, slabs: int = 0) -> None:
    request.Start()
    for slab in range(slabs):
        request.Pready(slab)
    request.Wait()


def calls_of(owner, cells: int, row: MPI.Comm, column: MPI.Datatype) -> dict:
    """Those of a tape or a tangent; with no `owner`, the plain ones."""
    active = owner.active if owner else lambda data: data
    comm, arrays, side = owner or WORLD, owner or mw, SIDES[cells]
    x, y, zeros, grid = map(active, [*np.ones((2, cells)), np.zeros(cells), np.ones((side, side))])
    u, v = (active(make(2, side, 1, 0)) for _ in range(2))
    columns, right = [[grid, (1, k), column] for k in (0, 1)], (WORLD.rank + 1) % WORLD.size
    op = mw.Operator(np.hypot, hypot_partials) if owner else MPI.Op.Create(hypot_in_place)
    return {
        "on(row)": partial((owner.on(row) if owner else row).Allreduce, x, y),
        "reduction": partial(owner.reduction, zeros)
        if owner
        else partial(comm.Allreduce, MPI.IN_PLACE, zeros),
        "bcast": partial(owner.bcast if owner else comm.Bcast, zeros),
        "Operator": partial(comm.Allreduce, x, y, op),
        "Scan": partial(comm.Scan, x, y),
        "Iallreduce": lambda: comm.Iallreduce(x, y).Wait(),
        "Ialltoall": lambda: comm.Ialltoall(x, y).Wait(),
        "datatype": partial(comm.Sendrecv, columns[0], right, 0, columns[1]),
        "reflect_init": partial(one_round, arrays.reflect_init(u, periodic=True)),
        "partitioned": partial(one_round, arrays.partitioned_reflect_init(u, 4, periodic=True), 4),
        "gmove_init": partial(one_round, arrays.gmove_init(v, u[::-1])),
    }


def record_and_reverse(tape: mw.Tape, call, times: int) -> None:
    repeat(call)(times)
    tape.reverse()
    tape.clear()


def measure_calls(cells: int) -> None:
    tape, row, side = mw.Tape(WORLD), WORLD.Dup(), SIDES[cells]
    column = MPI.DOUBLE.Create_vector(side, 1, side).Create_resized(0, 8).Commit()
    plain, taped, tangent = (calls_of(owner, cells, row, column) for owner in (None, tape, mw.Tangent(WORLD)))
    for name in plain:
        runners = repeat(plain[name]), partial(record_and_reverse, tape, taped[name]), repeat(tangent[name])
        once, *others = race(dict(enumerate(runners)), batches=15, batch_s=0.008).values()
        show(name, cells, once, *(2 * once / each for each in others))


def measure_reflects() -> int:
    speedups, sizes = [], []
    show("reflect", "split", "plain us", "x 30ms tape", "x 4 ms tape", "x 1 step")
    for ndim, size, width in GRIDS:
        for axis in 0, ndim - 1:
            row = measure(make(ndim, size, width, axis))
            speedups.append(row[1])
            show(f"{size}^{ndim} w{width}", axis, *row)
    show("bytes/record", "blocking", "async")
    for steps in 10**4, 10**5:
        sizes += [bytes_per_reflect(steps, async_id) for async_id in (None, 0)]
        show(steps, *sizes[-2:])
    return int(min(speedups) < LEAST_SPEEDUP or max(sizes) >= MOST_BYTES)


def main() -> int:
    status = 0 if "--calls" in sys.argv else measure_reflects()
    show("call", "cells", "plain us", "x tape", "x tangent")
    for cells in SIDES:
        measure_calls(cells)
    return status


if __name__ == "__main__":
    sys.exit(main())

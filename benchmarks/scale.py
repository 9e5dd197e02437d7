"""How planning, buffers and handles grow: with the ranks, with the array, and with the arrays made.

    mpiexec -n 2 python benchmarks/scale.py

Run it again with MIDDLEWARE_SHARED_MEMORY=0 for the buffers of the message path. Linux only.
Exits 1 if a bound is missed.
"""

import os
import sys
import tracemalloc
from functools import partial
from pathlib import Path

import numpy as np
from mpi4py import MPI
from timing import WORLD, race, repeat, show

import middleware as mw
from middleware.geometry.grid import Grid
from middleware.geometry.halo import reflect_plan
from middleware.geometry.halo_options import halo_options
from middleware.geometry.layout import Layout
from middleware.transfer.hosts import connect

ARRAYS = 10_000
WARM_UP = 1_000


def plan_a_middle_rank(side: int, dist: str) -> None:
    """Everything from the grid on, for 64^3 cells on each of side^3 ranks."""
    grid = Grid.of(side, side, side)
    layout = Layout.distribute((64 * side,) * 3, dist, grid).with_shadow(2)
    options = halo_options(layout, np.dtype(float), periodic=True)
    plan = reflect_plan(layout, grid.rank_at((side // 2,) * 3), options)
    if len(plan.receives) != 26:
        sys.exit(f"a rank of {grid.size} has {len(plan.receives)} neighbours, not 26")


def planning() -> bool:
    show("us/plan", "64 ranks", "10^6 ranks", "speed-up")
    ratios = []
    for dist in "balanced", "block":
        runners = {str(side): repeat(partial(plan_a_middle_rank, side, dist)) for side in (4, 100)}
        few, many = race(runners, batches=15).values()
        ratios.append(few / many)
        show(dist, few, many, ratios[-1])
    return min(ratios) >= 0.5


def shared_room(nodes: mw.Nodes) -> int:
    mailbox = connect(nodes._context).mailbox
    return mailbox.room if mailbox else 0


def buffer_ratio(ndim: int, size: int, width: int, axis: int) -> float:
    comm = WORLD.Dup()  # a new communicator has no shared memory to reuse
    grid = tuple(WORLD.size if k == axis else 1 for k in range(ndim))
    u = mw.zeros(mw.Template([size * extent for extent in grid], onto=mw.Nodes(grid, comm)), shadow=width)
    u.local = 1
    room = shared_room(u.nodes)
    tracemalloc.start()
    for _ in range(100):
        u.reflect(periodic=True)
    private = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    if not (u.padded == 1).all():
        sys.exit("wrong shadow values")
    halo, shared = u.padded.nbytes - u.local.nbytes, room - shared_room(u.nodes)
    private, shared = max(WORLD.allgather((private, shared)), key=sum)
    ratio = (private + shared) / halo
    show(
        f"{size}^{ndim} w{width}", axis, *(n / 1024 for n in (u.padded.nbytes, halo, private, shared)), ratio
    )
    comm.Free()
    return ratio


def buffers() -> bool:
    """Private memory is the peak that Python and NumPy allocate, the plan included. Worst rank."""
    show("KiB", "split", "array", "halo", "private", "shared", "x halo")
    cases = [(2, 1024, 1), (3, 32, 1), (3, 128, 2)]
    return max(buffer_ratio(*case, axis) for case in cases for axis in (0, case[0] - 1)) <= 4


def in_use() -> dict[str, int]:
    """MPI numbers a new handle after those that are live, so a leak makes these numbers rise."""
    comm, window = MPI.COMM_SELF.Dup(), MPI.Win.Allocate(8, comm=MPI.COMM_SELF)
    levels = {
        "RSS KiB": int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGESIZE") // 1024,
        "shared KiB": -shared_room(mw.Nodes()) // 1024,
        "files": len(os.listdir("/proc/self/fd")),
        "comms": comm.py2f(),
        "windows": window.py2f(),
    }
    window.Free()
    comm.Free()
    return levels


def make_and_drop(count: int) -> None:
    for k in range(count):
        nodes = mw.Nodes((-1, 1)) if k % 3 else mw.Nodes((-1, 1))[:1]
        u = mw.zeros(mw.Template((32 + k % 20, 32), onto=nodes), shadow=1)
        u.local = k
        u.reflect(periodic=True)
        if nodes.is_member and u.padded[0, 0] != k:
            sys.exit("wrong shadow values")


def churn() -> bool:
    in_use()
    make_and_drop(WARM_UP)
    before, began = in_use(), MPI.Wtime()
    make_and_drop(ARRAYS)
    each = (MPI.Wtime() - began) / ARRAYS * 1e6
    growth = {name: WORLD.allreduce(level - before[name], MPI.MAX) for name, level in in_use().items()}
    show("growth over", *growth, "us/array")
    show(ARRAYS, *growth.values(), each)
    return growth.pop("RSS KiB") < 1024 and growth.pop("shared KiB") < 64 and max(growth.values()) <= 0


def main() -> int:
    missed = []
    for measure in planning, buffers, churn:
        if not measure():
            missed.append(measure.__name__)
        show()
    show(f"missed: {', '.join(missed)}" if missed else "all bounds hold")
    return int(bool(missed))


if __name__ == "__main__":
    sys.exit(main())

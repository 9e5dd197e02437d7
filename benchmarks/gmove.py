"""gmove against hand-written mpi4py, and the memory that it takes.

Run as `mpiexec -n 2 python benchmarks/gmove.py`. The baselines prepare all they can before the clock starts.
"""

import tracemalloc
from collections.abc import Callable
from math import prod
from pathlib import Path
from time import perf_counter

import numpy as np
from mpi4py import MPI
from timing import WORLD, race, repeat, show

import middleware as mw
from middleware.geometry.assignment import Side, plan_assignment
from middleware.geometry.grid import Grid
from middleware.geometry.layout import Layout
from middleware.geometry.selection import Selection

CUBE = (256, 256, 256)
LINE = (10**7,)
Baseline = Callable[[mw.Array, mw.Array], Callable[[], None]]


def spread_along(axis: int) -> list[str]:
    return ["balanced" if k == axis else "*" for k in range(3)]


def flat_indices(array: mw.Array) -> np.ndarray:
    return sum(along * prod(array.shape[k + 1 :]) for k, along in enumerate(array.indices()))


def slab_types(local: np.ndarray, axis: int) -> list[MPI.Datatype]:
    types = []
    for share in np.array_split(np.arange(local.shape[axis]), WORLD.size):
        sizes, starts = list(local.shape), [0] * local.ndim
        sizes[axis], starts[axis] = len(share), int(share[0])
        types.append(MPI.DOUBLE.Create_subarray(local.shape, sizes, starts).Commit())
    return types


def alltoallw(to_axis: int, from_axis: int) -> Baseline:
    """One subarray type per peer on each side, as in mpi4py-fft."""

    def prepare(target: mw.Array, source: mw.Array) -> Callable[[], None]:
        places = ([1] * WORLD.size, [0] * WORLD.size)
        sent = [source.local, places, slab_types(source.local, to_axis)]
        received = [target.local, places, slab_types(target.local, from_axis)]
        return lambda: WORLD.Alltoallw(sent, received)

    return prepare


def alltoallv(target: mw.Array, source: mw.Array) -> Callable[[], None]:
    """An index array sorts a block's cells by cyclic owner. They arrive in place, with no unpacking."""
    owners = source.indices()[0] % WORLD.size
    order = np.argsort(owners, kind="stable")
    sent = np.bincount(owners, minlength=WORLD.size).tolist()
    received = WORLD.alltoall(sent)
    values, packed = source.local, np.empty_like(source.local)

    def run() -> None:
        np.take(values, order, out=packed, mode="clip")  # the default mode copies through a buffer
        WORLD.Alltoallv([packed, sent], [target.local, received])

    return run


def resident_bytes(field: str) -> int:
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) * 1024 for line in lines if line.startswith(field))


def peak_growth(call: Callable[[], None]) -> float:
    """How far this process's resident memory, shared pages included, rises during three calls."""
    try:
        Path("/proc/self/clear_refs").write_text("5")
    except OSError:
        return float("nan")
    before = resident_bytes("VmRSS")
    for _ in range(3):
        call()
    return resident_bytes("VmHWM") - before


def compare(name: str, shape: tuple[int, ...], to: list[str], of: list[str], baseline: Baseline) -> None:
    target, source = (mw.zeros(mw.Template(shape, dist)) for dist in (to, of))
    source.local[...], target.local[...], expected = flat_indices(source), -1, flat_indices(target)
    calls = {"gmove": lambda: mw.gmove(target, source), "mpi4py": baseline(target, source)}
    travelling = (source.local.nbytes + target.local.nbytes) * (1 - 1 / WORLD.size)
    extra = WORLD.allreduce(peak_growth(calls["gmove"]) / max(travelling, 1), MPI.MAX)
    for label, call in calls.items():
        target.local[...] = -1
        call()
        if not WORLD.allreduce(np.array_equal(target.local, expected), MPI.LAND):
            raise SystemExit(f"{label} gave a wrong result in case {name}")
    times = race({label: repeat(call) for label, call in calls.items()}, batches=7)
    show(name, times["gmove"] / 1e3, times["mpi4py"] / 1e3, times["mpi4py"] / times["gmove"], extra)


def plan_size(name: str, shape: tuple[int, ...], to: list[object], of: list[object]) -> None:
    sides = [Side(Layout.distribute(shape, dist, Grid.of(64)), Selection.whole(shape)) for dist in (to, of)]
    began = perf_counter()
    plan_assignment(*sides, rank=1)
    seconds = perf_counter() - began
    tracemalloc.start()
    plan = plan_assignment(*sides, rank=1)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    show(name, len(plan.sends + plan.receives + plan.copies), peak / 1e3, seconds * 1e3)


def main() -> None:
    show(f"{MPI.get_vendor()[0]}, {WORLD.size} ranks. Memory: peak growth over the bytes sent and received.")
    show("case", "gmove ms", "mpi4py ms", "speed-up", "memory")
    for of, to in ((0, 1), (1, 0), (1, 2), (2, 1)):
        compare(f"axis {of} to {to}", CUBE, spread_along(to), spread_along(of), alltoallw(to, of))
    compare("to cyclic", LINE, ["cyclic"], ["block"], alltoallv)

    show("\nOne rank's plan for 10^12 cells on 64 ranks.")
    show("case", "moves", "peak kB", "ms")
    plan_size("axis 0 to 1", (10**4,) * 3, [*spread_along(1)], [*spread_along(0)])
    plan_size("to cyclic", (10**12,), ["cyclic"], ["block"])
    plan_size("to Cyclic64", (10**12,), [mw.Cyclic(64)], ["block"])
    plan_size("63 to 64", (10**12,), [mw.Cyclic(64)], [mw.Cyclic(63)])


if __name__ == "__main__":
    main()

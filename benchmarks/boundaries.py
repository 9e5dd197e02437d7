"""Time reflects with walls and a fold, beside a periodic one and the same boundary in mpi4py and NumPy.

    mpiexec -n 2 python boundaries.py

Exits 1 if one takes over 1.5 times the periodic reflect or loses to mpi4py, or if three fields in one call
are no faster than three calls.
"""

import sys
from collections.abc import Callable
from functools import partial

import numpy as np
from mpi4py import MPI
from reflect import GRIDS
from timing import WORLD, race, repeat, show

import middleware as mw

RANK, SIZE = WORLD.rank, WORLD.size
KINDS = "Dirichlet", "Neumann", "profile", "fold"
VALUE, MOST_OF_PERIODIC = 0.5, 1.5


def by_hand(a: np.ndarray, width: int, split: int, kind: str) -> Callable[[], None]:
    """Axis after axis. The fold ends axis 0 and reverses the last axis, and all axes after 0 then wrap."""
    steps: list[Callable[[], object]] = []

    def swap(edge: np.ndarray, shadow: np.ndarray, dest: int, source: int) -> None:
        out, into = np.empty(edge.shape), np.empty(edge.shape)
        steps.append(partial(np.copyto, out, edge))
        steps.append(partial(WORLD.Sendrecv, out, dest, 9, into, source, 9))
        steps.extend([partial(np.copyto, shadow, into)] * (source != MPI.PROC_NULL))

    for axis in range(a.ndim):
        b, wraps = np.moveaxis(a, axis, 0), kind == "fold" and axis > 0
        shadows, edges = (b[:width], b[-width:]), (b[width : 2 * width], b[-2 * width : -width])
        lo, hi = (
            each % SIZE if wraps or 0 <= each < SIZE else MPI.PROC_NULL for each in (RANK - 1, RANK + 1)
        )
        if axis == split:
            swap(edges[0], shadows[1], lo, hi)
            swap(edges[1], shadows[0], hi, lo)
        for side, shadow in enumerate(shadows):
            mirror = edges[side][::-1]
            if axis == split and (lo, hi)[side] != MPI.PROC_NULL:
                continue
            if wraps:
                steps.append(partial(np.copyto, shadow, edges[1 - side]))
            elif kind == "fold" and side:
                if split:
                    swap(mirror[..., ::-1], shadow, SIZE - 1 - RANK, SIZE - 1 - RANK)
                steps.append(partial(np.negative, shadow if split else mirror[..., ::-1], out=shadow))
            elif kind == "Neumann":
                layers = np.arange(1, 2 * width, 2)[:: 1 if side else -1].reshape(-1, *[1] * (a.ndim - 1))
                steps.append(partial(np.add, mirror, layers * VALUE, out=shadow))
            else:
                twice = np.full(b.shape[1:], 2 * VALUE) if kind == "profile" else 2 * VALUE
                steps.append(partial(np.subtract, twice, mirror, out=shadow))

    def exchange() -> None:
        for step in steps:
            step()

    return exchange


def ours(u: mw.Array, width: int, kind: str) -> Callable[[], None]:
    if kind == "fold":
        seams = [mw.Seam(u.beyond(0, "hi"), u[: -width - 1 : -1, ..., ::-1], sign=-1)]
        periodic, wall = (False, *[True] * (u.ndim - 1)), mw.Dirichlet(VALUE)
        return lambda: u.reflect(periodic=periodic, wall=wall, seams=seams)
    value = np.full(u.padded.shape[1:], VALUE) if kind == "profile" else VALUE
    physical = mw.Neumann(value) if kind == "Neumann" else mw.Dirichlet(value)
    return lambda: u.reflect(wall=physical)


def measure(ndim: int, size: int, width: int, split: int) -> bool:
    grid = tuple(SIZE if axis == split else 1 for axis in range(ndim))
    template = mw.Template(tuple(size * parts for parts in grid), onto=mw.Nodes(grid))
    u, v, w = (mw.zeros(template, shadow=width) for _ in range(3))
    u.local = np.random.default_rng(RANK).random(u.local_shape)
    calls = {
        "periodic": lambda: u.reflect(periodic=True),
        "3 calls": lambda: (u.reflect(periodic=True), v.reflect(periodic=True), w.reflect(periodic=True)),
        "1 call": lambda: mw.reflect(u, v, w, periodic=True),
    }
    for kind in KINDS:
        calls[kind], calls[f"{kind} by hand"] = ours(u, width, kind), by_hand(u.padded, width, split, kind)
        calls[kind]()
        found = u.padded.copy()
        calls["periodic"]()
        calls[f"{kind} by hand"]()
        np.testing.assert_array_equal(found, u.padded)
    micros = race({name: repeat(call) for name, call in calls.items()}, batches=21)
    of_periodic = [micros["periodic"] / micros[kind] for kind in KINDS]
    gains = [micros[f"{kind} by hand"] / micros[kind] for kind in KINDS] + [
        micros["3 calls"] / micros["1 call"]
    ]
    show(f"{size}^{ndim} w{width}", split, micros["periodic"], *of_periodic, *gains)
    return 1 / min(of_periodic) <= MOST_OF_PERIODIC and min(gains) > 1


def main() -> int:
    show("", "", "us", *["x periodic"] * len(KINDS), *["x mpi4py"] * len(KINDS), "x 3 calls")
    show("block", "split", "periodic", *KINDS, *KINDS, "3 fields")
    met = [measure(ndim, size, width, split) for ndim, size, width in GRIDS for split in (0, ndim - 1)]
    return int(not all(met))


if __name__ == "__main__":
    sys.exit(main())

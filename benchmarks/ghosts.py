"""Time halo calls over an index list beside C + MPI and mpi4py, and the making of `Ghosts`, on two ranks.

mpiexec -n 2 python ghosts.py [--geomean X] [--worst Y]
"""

import ctypes
import sys
from collections.abc import Callable
from functools import partial

import numpy as np
from timing import WORLD, address, load_c, race, repeat, show, verdict

import middleware as mw

# (rows a rank owns, ghost rows, doubles in a row)
MESHES = [
    (4_000, 100, 1),
    (100_000, 2_000, 1),
    (100_000, 2_000, 5),
    (1_000_000, 30_000, 1),
    (1_000_000, 30_000, 5),
]
PEER = 1 - WORLD.rank


def wanted_rows(owned: int, count: int) -> np.ndarray:
    """Each rank wants these of the other's."""
    return np.sort(np.random.default_rng(0).choice(owned, count, replace=False)).astype(np.intc)


def with_ghosts(owned: int, wanted: np.ndarray, width: int) -> mw.Array:
    template = mw.Template((2 * owned, width), ["block", "*"])
    return mw.zeros(template, shadow=mw.Ghosts(template, PEER * owned + wanted))


def by_hand(a: np.ndarray, owned: int, wanted: np.ndarray) -> tuple[Callable[[], None], Callable[[], None]]:
    """A reflect and a reduce_shadow in mpi4py and NumPy, with ready buffers."""
    buffer, ghosts, rows = np.empty_like(a[owned:]), a[owned:], wanted.astype(np.intp)

    def reflect() -> None:
        WORLD.Sendrecv(np.take(a, rows, 0, buffer, "clip"), PEER, 0, ghosts, PEER, 0)

    def reduce_shadow() -> None:
        WORLD.Sendrecv(ghosts, PEER, 0, buffer, PEER, 0)
        a[rows] += buffer

    return reflect, reduce_shadow


def measure(c: ctypes.CDLL, owned: int, count: int, width: int) -> dict[str, float]:
    u = with_ghosts(owned, wanted := wanted_rows(owned, count), width)
    ghosts = ctypes.c_void_p(c.ghosts_create(address(u.padded), owned, width, address(wanted), count, PEER))
    reflect, reduce_shadow = map(repeat, by_hand(u.padded, owned, wanted))
    copies = {"C": partial(c.ghosts_run, ghosts), "mpi4py": reflect, "reflect": repeat(u.reflect)}
    sums = {"mpi4py sum": reduce_shadow, "reduce_shadow": repeat(u.reduce_shadow)}
    micros = race(copies) | race(sums)
    for run in copies.values():
        u.padded, u.local = -1, u.indices()[0]
        run(1)
        assert (PEER * owned + wanted == u.padded[owned:].T).all()
    for run in sums.values():
        u.padded, u.local = 1, 0
        run(1)
        assert (u.local[wanted] == 1).all() and u.local.sum() == count * width
    c.ghosts_free(ghosts)
    return micros


def measure_set_up(count: int) -> None:
    show("10^6 indices", "dist", "argsort, ms", "Ghosts", "x argsort")
    shuffled = np.random.default_rng(WORLD.rank).choice(10 * count, count, replace=False)
    for name, needed in ("shuffled", shuffled), ("sorted", np.sort(shuffled)):
        for dist in "block", "cyclic":
            sort, make = (
                partial(np.argsort, needed, stable=True),
                partial(mw.Ghosts, mw.Template(10 * count, [dist]), needed),
            )
            micros = race({"argsort": repeat(sort), "Ghosts": repeat(make)}, batches=3)
            show(name, dist, *(each / 1e3 for each in micros.values()), micros["argsort"] / micros["Ghosts"])


def main() -> int:
    c, speedups = load_c("ghosts.c"), []
    c.ghosts_create.restype = ctypes.c_void_p
    show("ghost rows", "doubles", "C, us", "reflect", "x C", "x mpi4py", "reduce", "x mpi4py")
    for owned, count, width in MESHES:
        in_c, in_mpi4py, ours, summed_by_hand, summed = measure(c, owned, count, width).values()
        speedups.append(in_c / ours)
        show(count, width, in_c, ours, speedups[-1], in_mpi4py / ours, summed, summed_by_hand / summed)
    measure_set_up(10**6)
    return verdict("ghosts", "C", speedups)


if __name__ == "__main__":
    sys.exit(main())

"""Whole steps of a 7-point stencil compiled by Numba, with and without overlap.

    mpiexec -n 2 python benchmarks/stencil.py

Every variant runs the same kernel on the same two arrays, and is checked against a serial NumPy solution.
"""

import sys
from collections.abc import Callable

import numba
import numpy as np
from mpi4py import MPI
from records import record, record_file
from reflect import by_hand
from timing import WORLD, Runner, race, show

import middleware as mw

NAMES = "compute", "mpi4py", "blocking", "overlapped", "split only"
SIZES = 32, 64, 128
DIFFUSION = 0.1
CHECKED_STEPS = 4


@numba.njit("void(f8[:, :, ::1], f8[:, :, ::1], i8[:, :, ::1])")
def diffuse(old, new, boxes):
    """Unsigned indices spare Numba the test for negative ones, which keeps it from vectorising."""
    one = np.uint64(1)
    for box in boxes:
        for i in range(box[0, 0], box[0, 1]):
            for j in range(box[1, 0], box[1, 1]):
                for k in range(np.uint64(box[2, 0]), np.uint64(box[2, 1])):
                    across = old[i - 1, j, k] + old[i + 1, j, k] + old[i, j - 1, k] + old[i, j + 1, k]
                    along = old[i, j, k - one] + old[i, j, k + one]
                    new[i, j, k] = old[i, j, k] + DIFFUSION * (across + along - 6 * old[i, j, k])


def bounds(*boxes: tuple[slice, ...]) -> np.ndarray:
    """Boxes of `local`, as the starts and stops in `padded` that the kernel takes."""
    return np.array([[(side.start + 1, side.stop + 1) for side in box] for box in boxes])


def variants(u: mw.Array, v: mw.Array, size: int, axis: int) -> dict[str, Runner]:
    whole, inner, boundary = bounds((slice(0, size),) * 3), bounds(u.inner()), bounds(*u.boundary())

    def compute_only(old: mw.Array, a: np.ndarray, b: np.ndarray) -> Callable[[], None]:
        return lambda: diffuse(a, b, whole)

    def with_mpi4py(old: mw.Array, a: np.ndarray, b: np.ndarray) -> Callable[[], None]:
        exchange = by_hand(a, size, 1, axis)

        def step() -> None:
            exchange()
            diffuse(a, b, whole)

        return step

    def blocking(old: mw.Array, a: np.ndarray, b: np.ndarray) -> Callable[[], None]:
        def step() -> None:
            old.reflect(periodic=True)
            diffuse(a, b, whole)

        return step

    def overlapped(old: mw.Array, a: np.ndarray, b: np.ndarray) -> Callable[[], None]:
        def step() -> None:
            old.reflect(periodic=True, async_id=0)
            diffuse(a, b, inner)
            mw.wait_async(0)
            diffuse(a, b, boundary)

        return step

    def split_only(old: mw.Array, a: np.ndarray, b: np.ndarray) -> Callable[[], None]:
        """Overlaps only the axis that has messages. It fills no corners there, which 7 points do not need."""
        far, near = tuple(int(d == axis) for d in range(3)), tuple(int(d != axis) for d in range(3))
        middle, ends = bounds(old.inner(far)), bounds(*old.boundary(far))

        def step() -> None:
            old.reflect(near, periodic=True)
            old.reflect(far, periodic=True, async_id=0)
            diffuse(a, b, middle)
            mw.wait_async(0)
            diffuse(a, b, ends)

        return step

    makers = dict(zip(NAMES, (compute_only, with_mpi4py, blocking, overlapped, split_only), strict=True))
    return {
        name: alternate(make(u, u.padded, v.padded), make(v, v.padded, u.padded))
        for name, make in makers.items()
    }


def alternate(*steps: Callable[[], None]) -> Runner:
    def run(times: int) -> None:
        for count in range(times):
            steps[count % 2]()

    return run


def solve_serially(field: np.ndarray) -> np.ndarray:
    for _ in range(CHECKED_STEPS):
        around = sum(np.roll(field, shift, axis) for axis in range(3) for shift in (-1, 1))
        field = field + DIFFUSION * (around - 6 * field)
    return field


def measure(size: int, axis: int) -> dict[str, float]:
    grid = tuple(WORLD.size if d == axis else 1 for d in range(3))
    template = mw.Template([size * ranks for ranks in grid], onto=mw.Nodes(grid))
    u, v = mw.zeros(template, shadow=1), mw.zeros(template, shadow=1)
    runners = variants(u, v, size, axis)
    start = np.random.default_rng(0).random(template.shape)
    right = solve_serially(start)[u.indices()]
    for name in NAMES[1:]:
        u.padded = v.padded = np.nan
        u.local = start[u.indices()]
        runners[name](CHECKED_STEPS)
        if not WORLD.allreduce(np.allclose(u.local, right, rtol=0, atol=1e-13), MPI.LAND):
            sys.exit(f"{name}: differs from the serial solution")
    return race(runners, batches=21)


def main() -> None:
    path = record_file(__doc__)
    show("us/step", "split", *NAMES)
    for size in SIZES:
        for axis in 0, 2:
            micros = measure(size, axis)
            show(f"{size}^3", axis, *micros.values())
            record(path, "stencil", (size, axis), micros)


if __name__ == "__main__":
    main()

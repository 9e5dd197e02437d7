"""Time `Array.reflect` on a GPU beside CuPy slices with a staged Sendrecv. It needs CuPy and a device.

    mpiexec -n 2 python gpu.py [--size N] [--worst X]

Each rank has size^3 cells, on GPU number (its rank on the host) modulo (the GPUs that it sees). Exits 1 if
the speed-up is below X in any case.
"""

import argparse
import sys
from collections.abc import Callable
from typing import Any

import numpy as np
from mpi4py import MPI
from timing import WORLD, Runner, race, show

import middleware as mw

WIDTH = 1


def open_gpu() -> Any:
    try:
        import cupy

        count = cupy.cuda.runtime.getDeviceCount()
    except (ImportError, RuntimeError) as error:
        sys.exit(f"This benchmark needs CuPy and a GPU: {error}")
    cupy.cuda.Device(WORLD.Split_type(MPI.COMM_TYPE_SHARED).rank % count).use()
    return cupy


def by_hand(cupy: Any, a: Any, size: int, axis: int) -> Callable[[], None]:
    """Axis after axis, with buffers made once and pinned, as a careful CuPy user writes it."""
    lo, hi = (WORLD.rank - 1) % WORLD.size, (WORLD.rank + 1) % WORLD.size
    starts = (size + WIDTH, 0, WIDTH, size)
    faces = [[a[(slice(None),) * d + (slice(s, s + WIDTH),)] for s in starts] for d in range(a.ndim)]
    packed, contiguous = cupy.zeros(faces[axis][0].shape), axis == 0
    out, into = (
        np.ndarray(packed.shape, float, cupy.cuda.alloc_pinned_memory(8 * packed.size)) for _ in range(2)
    )

    def staged(edge: Any, shadow: Any, dest: int, source: int) -> None:
        if not contiguous:
            packed[...] = edge
        (edge if contiguous else packed).get(out=out)  # it waits for the stream, so `into` is free too
        WORLD.Sendrecv(out, dest, 9, into, source, 9)
        (shadow if contiguous else packed).set(into, cupy.cuda.get_current_stream())
        if not contiguous:
            shadow[...] = packed

    def exchange() -> None:
        for d, (shadow_hi, shadow_lo, edge_lo, edge_hi) in enumerate(faces):
            for edge, shadow, dest, source in (edge_lo, shadow_hi, lo, hi), (edge_hi, shadow_lo, hi, lo):
                if d == axis:
                    staged(edge, shadow, dest, source)
                else:
                    shadow[...] = edge

    return exchange


def to_the_end(cupy: Any, call: Callable[[], object]) -> Runner:
    def run(times: int) -> None:
        for _ in range(times):
            call()
        cupy.cuda.get_current_stream().synchronize()

    return run


def verify(name: str, run: Runner, u: mw.Array) -> None:
    cells = [np.arange(-WIDTH, own.size + WIDTH) + own.flat[0] for own in u.indices()]
    right = np.ravel_multi_index(np.ix_(*cells), u.shape, mode="wrap") + WORLD.bcast(np.random.rand())
    u.padded = -1
    u.local = right[(slice(WIDTH, -WIDTH),) * 3]
    run(1)
    if not WORLD.allreduce(np.array_equal(u.padded.get(), right), MPI.LAND):
        sys.exit(f"{name}: wrong shadow values")


def measure(cupy: Any, size: int, axis: int) -> dict[str, float]:
    grid = tuple(WORLD.size if d == axis else 1 for d in range(3))
    u = mw.zeros(mw.Template(tuple(size * g for g in grid), onto=mw.Nodes(grid)), shadow=WIDTH, device="cuda")
    runners = {
        "CuPy slices": to_the_end(cupy, by_hand(cupy, u.padded, size, axis)),
        "reflect": to_the_end(cupy, lambda: u.reflect(periodic=True)),
    }
    for name, run in runners.items():
        verify(name, run, u)
    return race(runners, batch_s=0.02)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", type=int, default=256)
    parser.add_argument("--worst", type=float, default=0)
    args = parser.parse_args()
    cupy, ratios = open_gpu(), []
    gpu = cupy.cuda.runtime.getDeviceProperties(cupy.cuda.runtime.getDevice())["name"].decode()
    show(f"{gpu}, CuPy {cupy.__version__}, {MPI.get_vendor()[0]}, {WORLD.size} ranks")
    show("us/exchange", "split", "CuPy slices", "reflect", "speed-up")
    for axis in 0, 2:
        micros = measure(cupy, args.size, axis)
        ratios.append(micros["CuPy slices"] / micros["reflect"])
        show(f"{args.size}^3 w{WIDTH}", axis, *micros.values(), ratios[-1])
    return int(min(ratios) < args.worst)


if __name__ == "__main__":
    sys.exit(main())

"""Time and extra memory of saves, loads and appends, beside a plain write of the same bytes with its flush.

mpiexec -n 2 python benchmarks/checkpoint.py [--mib 256] [--layouts rows ...] [--steps 10000]

The plain write is each rank's block into a file of its own. Every write goes to a new path, in TMPDIR.
"""

import argparse
import ctypes
import os
import re
import shutil
import tempfile
from pathlib import Path
from statistics import median

import numpy as np
from mpi4py import MPI
from timing import WORLD, show

import middleware as mw

LAYOUTS = {
    "rows": (["balanced", "*", "*"], "C"),
    "columns": (["*", "*", "balanced"], "C"),
    "cyclic": (["*", "*", "cyclic"], "C"),
    "Fortran": (["*", "*", "balanced"], "F"),
}
DIMS = "x", "y", "z"


def resident_mib(field):
    return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


def measure(call, *arguments):
    """Seconds, and the growth of the peak resident memory in MiB, each on the worst rank."""
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before = resident_mib("VmRSS")
    WORLD.Barrier()
    began = MPI.Wtime()
    call(*arguments)
    return mw.reduction(MPI.Wtime() - began, "max"), mw.reduction(resident_mib("VmHWM") - before, "max")


def plain(u, folder):
    with open(folder / str(WORLD.rank), "wb") as file:
        file.write(u.padded.ravel("K"))
        file.flush()
        os.fsync(file.fileno())


def append(u, path):
    with mw.Series(path, dims=DIMS) as series:
        series.append(0, u=u)


def in_background(u, folder):
    mw.save(folder / "state", {"u": u}, async_id=1)
    mw.wait_async(1)


WRITES = {
    "plain": plain,
    "u.save": lambda u, folder: u.save(folder / "u.npy"),
    "mw.save": lambda u, folder: mw.save(folder / "state", {"u": u, "step": 1}),
    ".zarr": lambda u, folder: append(u, folder / "run.zarr"),
    ".pvd": lambda u, folder: append(u, folder / "run.pvd"),
    "background": in_background,
}


def empty(folder):
    mw.barrier()
    if WORLD.rank == 0:
        shutil.rmtree(folder)
        folder.mkdir()
        os.sync()
    mw.barrier()


def one_layout(name, args, folder):
    (dist, order), shape = LAYOUTS[name], (args.mib, 256, 512)
    u = mw.zeros(mw.Template(shape, dist), order=order)
    i, j, k = u.indices()
    np.add((i * shape[1] + j) * shape[2], k, out=u.local)
    results = {call: [] for call in ("plain", *args.calls)}
    for _ in range(args.repeats):
        for call, figures in results.items():
            figures.append(measure(WRITES[call], u, folder))
            empty(folder)

    results["snapshot"] = [measure(lambda: mw.save(folder / "state", {"u": u}, async_id=1))]
    mw.wait_async(1)
    u.local = -1
    results["mw.load"] = [measure(mw.load, folder / "state", {"u": u})]
    u.local -= (i * shape[1] + j) * shape[2]
    u.local -= k
    if u.local.any():
        raise RuntimeError(f"{name}: wrong values")
    empty(folder)

    baseline = median(seconds for seconds, _ in results["plain"])
    for call, figures in results.items():
        seconds, extra = zip(*figures, strict=True)
        show(name, call, median(seconds), baseline / median(seconds), max(extra))


def long_series(path, steps):
    """The median of the 11 appends around step 10, and of the last 11."""
    u, seconds = mw.zeros((16, 16, 16)), []
    with mw.Series(path, dims=DIMS) as series:
        for step in range(steps + 5):
            began = MPI.Wtime()
            series.append(step, u=u)
            seconds.append(MPI.Wtime() - began)
    early, late = median(seconds[4:15]), median(seconds[-11:])
    show(path.suffix, 1e3 * early, 1e3 * late, early / late, 1e3 * max(seconds))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--mib", type=int, default=256, help="the array's size")
    parser.add_argument("--layouts", nargs="*", choices=LAYOUTS, default=list(LAYOUTS))
    parser.add_argument("--calls", nargs="*", choices=list(WRITES)[1:], default=list(WRITES)[1:])
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--steps", type=int, default=10_000, help="of the long series; 0 for none")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as made:
        folder = Path(mw.bcast(made))
        show("layout", "call", "seconds", "x plain", "extra MiB")
        for name in args.layouts:
            one_layout(name, args, folder)
        if args.steps:
            show("series", "step 10, ms", f"step {args.steps}", "speed-up", "slowest, ms")
            for suffix in ".zarr", ".pvd":
                long_series(folder / f"long{suffix}", args.steps)
        mw.barrier()


if __name__ == "__main__":
    main()

"""Time and extra memory of save and load. Gathering would take a rank at least the size of the array.

mpiexec -n 2 python benchmarks/checkpoint.py [MiB [LAYOUT ...]]
"""

import ctypes
import re
import sys
import tempfile
from pathlib import Path

import numpy as np
from mpi4py import MPI
from timing import WORLD, show

import middleware as mw

MIB = int(sys.argv[1]) if len(sys.argv) > 1 else 256
SHAPE = (MIB, 256, 512)
CASES = {
    "rows": (["balanced", "*", "*"], "C"),
    "columns": (["*", "*", "balanced"], "C"),
    "cyclic": (["*", "*", "cyclic"], "C"),
    "Fortran": (["*", "*", "balanced"], "F"),
}


def resident_mib(field):
    return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


def measure(call, path):
    """Seconds, and the growth of the peak resident memory in MiB, each on the worst rank."""
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before = resident_mib("VmRSS")
    WORLD.Barrier()
    began = MPI.Wtime()
    call(path)
    return mw.reduction(MPI.Wtime() - began, "max"), mw.reduction(resident_mib("VmHWM") - before, "max")


def run(name, path):
    dist, order = CASES[name]
    u = mw.zeros(mw.Template(SHAPE, dist), order=order)
    i, j, k = u.indices()
    np.add((i * SHAPE[1] + j) * SHAPE[2], k, out=u.local)
    saving = measure(u.save, path)
    last = np.load(path, mmap_mode="r")[-1].ravel().copy()
    u.local = -1
    loading = measure(u.load, path)
    u.local -= (i * SHAPE[1] + j) * SHAPE[2]
    u.local -= k
    if u.local.any() or not np.array_equal(last, np.arange(np.prod(SHAPE) - last.size, np.prod(SHAPE))):
        raise RuntimeError(f"{name}: wrong values")
    show(name, MIB, *saving, *loading)


def main():
    show("layout", "array MiB", "save s", "extra MiB", "load s", "extra MiB")
    with tempfile.TemporaryDirectory() as folder:
        path = Path(mw.bcast(folder)) / "u.npy"
        for name in sys.argv[2:] or CASES:
            run(name, path)
        mw.barrier()


if __name__ == "__main__":
    main()

"""A diffusion run that loses a rank, shrinks its communicator and goes on from its checkpoint.

    mpiexec --with-ft ulfm -n 4 python examples/recover.py

Needs Open MPI 5. The last rank kills itself on the way; the result is checked against a serial solution.
"""

import os
import signal
import sys
import tempfile
from contextlib import nullcontext, suppress
from pathlib import Path

import numpy as np
from mpi4py import MPI

import middleware as mw

SIZE, STEPS, STEPS_PER_CHECKPOINT, FATAL_STEP = 96, 100, 20, 50
FAILURES = MPI.ERR_PROC_FAILED, MPI.ERR_PROC_FAILED_PENDING, MPI.ERR_REVOKED


def initial(i, j):
    return np.sin(i / 3) * np.cos(j / 5)


def diffused(a):
    return 0.2 * (a[1:-1, 1:-1] + a[:-2, 1:-1] + a[2:, 1:-1] + a[1:-1, :-2] + a[1:-1, 2:])


def solve(comm, folder):
    """Go on from the newest checkpoint. A file has its name only once it is whole."""
    u = mw.zeros(mw.Template((SIZE, SIZE), onto=mw.Nodes((-1, -1), comm)), shadow=1)
    first = mw.bcast(max((int(path.stem) for path in folder.glob("[0-9]*.npy")), default=0), on=u.nodes)
    if first:
        u.load(folder / f"{first}.npy")
        if comm.rank == 0:
            print(f"{comm.size} ranks go on from step {first}.", flush=True)
    else:
        u.local = initial(*u.indices())
    for step in range(first + 1, STEPS + 1):
        if step == FATAL_STEP and 0 < comm.rank == MPI.COMM_WORLD.size - 1:
            os.kill(os.getpid(), signal.SIGKILL)
        u.reflect(periodic=True, orthogonal=True)
        u.local = diffused(u.padded)
        if step % STEPS_PER_CHECKPOINT == 0:
            u.save(folder / f"{step}.npy")
    return u.gather(root=0)


def solve_despite_failures(comm, folder):
    while True:
        try:
            result, finished = solve(comm, folder), True
        except MPI.Exception as error:
            if error.Get_error_class() not in FAILURES:
                raise
            comm.Revoke()  # frees the ranks that still wait for this one
            result, finished = None, False
        # All survivors agree, so that none leaves while the others start again.
        with suppress(MPI.Exception):
            if comm.Agree(finished):
                return result
        comm = comm.Shrink()


def main():
    world = mw.Comm(MPI.COMM_WORLD)
    with tempfile.TemporaryDirectory(dir=".") if world.rank == 0 else nullcontext() as name:
        result = solve_despite_failures(world, Path(world.bcast(name)))
    if result is None:
        return 0
    expected = initial(*np.indices(result.shape))
    for _ in range(STEPS):
        expected = diffused(np.pad(expected, 1, "wrap"))
    right = np.allclose(result, expected, rtol=0, atol=1e-14)
    print(f"The result {'matches' if right else 'DIFFERS from'} the serial solution.")
    return int(not right)


if __name__ == "__main__":
    sys.exit(main())

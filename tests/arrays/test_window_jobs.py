"""What only a whole job shows of windows: its output, its exit, and a target that is outside MPI."""

import pytest

FREES_NOTHING = """
import sys, time
import middleware as mw
from mpi4py import MPI

rank = MPI.COMM_WORLD.rank
a, u = mw.Coarray(4), mw.zeros(4)
u.expose()
a.local = rank
mw.Coarray(2, int)[0].lock(rank)
mw.post(1 - rank, 5)
mw.sync_all()
if rank == 0:
    time.sleep(0.2)
    print(a[1][:])
else:
    del a
if sys.argv[1] == "finalize":
    MPI.Finalize()
"""

AFTER_FINALIZE = """
import numpy as np, pytest
import middleware as mw
from mpi4py import MPI

cart = mw.Comm(MPI.COMM_WORLD).Create_cart([2], [True])
a, u, nodes = mw.Coarray(2, int), mw.zeros(2), mw.Nodes(comm=cart)
u.expose()
me, cells = nodes.rank, np.zeros(2)
image, move = a[1 - me], mw.gmove_init(u, u, mode="in")
image.lock(0)
calls = [
    *("mw.Coarray()", "mw.Coarray(nodes=nodes)", "a.free()", "u.expose()", "move.Start()"),
    *("image[0]", "image.__setitem__(1, 1)", "a[me][0]", "image.lock(1)", "image.unlock(0)"),
    *("image.atomic_add(1, 1)", "image.atomic_ref(1)", "image.atomic_define(1, 1)"),
    *("mw.gmove(u, u, mode='in')", "mw.gmove_init(u, 1, mode='out')", "nodes[me].comm"),
    *("cart.Neighbor_alltoall(cells, cells.copy())", "cart.Ineighbor_alltoallv(cells, cells.copy())"),
    "cart.neighbor_alltoall([0, 1])",
]
with mw.task(nodes):
    MPI.Finalize()
    for call in calls:
        with pytest.raises(MPI.Exception, match="after MPI.Finalize"):
            eval(call)
assert a.local.shape == (2,)
"""

VENDOR = "from mpi4py import MPI; print(MPI.get_vendor())"

ABSENT_TARGET = """
import os, signal, time
from pathlib import Path
import middleware as mw

a, u, done = mw.Coarray(2, int), mw.zeros(2), Path("done")
u.expose()
mw.sync_all()
if a.nodes.rank == 1:
    Path("away").touch()
    while not done.exists():
        time.sleep(0.01)
else:
    while not Path("away").exists():
        mw.sync_memory()
    signal.signal(signal.SIGALRM, signal.default_int_handler)
    with mw.task(a.nodes[0]):
        for access in (
            lambda: a[1][0],
            lambda: a[1].__setitem__(0, 1),
            lambda: a[1].atomic_add(1, 1),
            lambda: mw.gmove(u[0], u[1], mode="in"),
        ):
            signal.setitimer(signal.ITIMER_REAL, 0.1)
            try:
                access()
                signal.setitimer(signal.ITIMER_REAL, 0)
                print("done")
            except KeyboardInterrupt:
                print("interrupted")
    done.touch()
mw.sync_all()
"""


@pytest.mark.parametrize(("shared", "ending"), [("0", "exit"), ("1", "finalize")])
def test_a_program_that_frees_nothing_is_silent(mpiexec, monkeypatch, shared, ending):
    monkeypatch.delenv("OMPI_MCA_osc", raising=False)
    done = mpiexec(2, "-c", FREES_NOTHING, ending, env={"MIDDLEWARE_SHARED_MEMORY": shared})
    assert (done.returncode, done.stdout, done.stderr) == (0, "[1. 1. 1. 1.]\n", "")


@pytest.mark.parametrize("shared", ["0", "1"])
def test_access_to_a_rank_outside_mpi_ends_or_can_be_interrupted(mpiexec, tmp_path, shared):
    if shared == "0" and "('Open MPI', (4," in mpiexec(1, "-c", VENDOR).stdout:
        pytest.skip("Open MPI 4 blocks inside its atomics until the target calls MPI")
    done = mpiexec(2, "-c", ABSENT_TARGET, env={"MIDDLEWARE_SHARED_MEMORY": shared}, cwd=tmp_path, timeout=30)
    assert (done.returncode, len(done.stdout.split())) == (0, 4), done.stderr
    if shared == "1":
        assert done.stdout.split()[:3] == ["done"] * 3


def test_calls_after_finalize_raise(mpiexec):
    done = mpiexec(2, "-c", AFTER_FINALIZE, env={"MIDDLEWARE_SHARED_MEMORY": "0"})
    assert done.returncode == 0, done.stderr


def test_a_failing_exit_under_mpi4py_does_not_wait_for_windows(mpiexec):
    script = "import sys, middleware as mw; u = mw.zeros(4); u.expose(); u.nodes.rank and sys.exit(3)"
    assert mpiexec(2, "-m", "mpi4py", "-c", f"{script}; mw.barrier()", timeout=30).returncode == 3

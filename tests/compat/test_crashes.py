"""Calls that crash some MPI. Ours must work, and plain mpi4py shows that it takes the workaround."""

import pytest
from mpi4py import MPI

from support.requests import HAS_PERSISTENT_COLLECTIVES

VENDOR, VERSION = MPI.get_vendor()

PERSISTENT_COLLECTIVE = """
import numpy as np
from mpi4py import MPI

world, other = MPI.COMM_WORLD, 1 - MPI.COMM_WORLD.rank

def persistent_collective():
    mine, total = np.ones(1), np.ones(1)
    request = world.Allreduce_init(mine, total)
    request.Start()
    request.Wait()
    request.Free()
"""

OUR_ACCESSES = """
import middleware as mw

a, u = mw.Coarray(3, int), mw.zeros(2)
a.local, u.local = world.rank, 5 + world.rank
u.expose()
mw.sync_all()
for turn in range(10):
    persistent_collective()
    assert a[other][0] == other
    persistent_collective()
    a[other][1] = turn
    persistent_collective()
    assert a[other].atomic_add(1, 2) == other + turn
    persistent_collective()
    with mw.task(u.nodes[world.rank]):
        mw.gmove(theirs := np.zeros(1), u[other : other + 1], mode="in")
    assert theirs == 5 + other
mw.sync_all()
assert a.local[1] == 9
"""

AS_IF_INTEL = "from middleware.compat import windows; windows.IS_INTEL_MPI = True"

PLAIN_GET = """
win = MPI.Win.Create(bytearray(8), comm=world)
win.Lock_all()
persistent_collective()
for _ in range(20):
    win.Rget(bytearray(8), other).Wait()
win.Unlock_all()
win.Free()
"""

PLAIN_QUERY = "import ctypes; from mpi4py import MPI; ctypes.CDLL(MPI.__file__).MPIX_Query_cuda_support()"


@pytest.mark.skipif(not HAS_PERSISTENT_COLLECTIVES, reason="this MPI has no persistent collectives")
@pytest.mark.parametrize("pretence", ["", AS_IF_INTEL], ids=["as it is", "as if Intel MPI"])
def test_one_sided_access_after_a_persistent_collective(mpiexec, pretence):
    program = pretence + PERSISTENT_COLLECTIVE + OUR_ACCESSES
    job = mpiexec(2, "-c", program, env={"MIDDLEWARE_SHARED_MEMORY": "0"})
    assert job.returncode == 0, job.stdout + job.stderr


@pytest.mark.skipif(VENDOR != "Intel MPI", reason="a fault of Intel MPI")
def test_intel_mpi_still_crashes_on_one_sided_requests(mpiexec, tmp_path):
    job = mpiexec(2, "-X", "faulthandler", "-c", PERSISTENT_COLLECTIVE + PLAIN_GET, cwd=tmp_path)
    assert "Segmentation fault" in job.stderr


def test_the_report_says_whether_mpi_is_cuda_aware(mpiexec):
    job = mpiexec(2, "-m", "middleware")
    assert job.returncode == 0 and "CUDA-aware" in job.stdout, job.stdout + job.stderr


@pytest.mark.skipif((VENDOR, VERSION[0]) != ("MPICH", 3), reason="a fault of MPICH 3")
def test_mpich_3_still_aborts_in_the_usual_query_for_cuda(mpiexec, tmp_path):
    assert "Assertion" in mpiexec(1, "-c", PLAIN_QUERY, cwd=tmp_path).stderr

"""With local=True, the partitioned calls are MPI's own."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from mpi4py import MPI

import middleware as mw
from support.requests import raises_mpi

HERE = Path(__file__).parent
NAME, VERSION = MPI.get_vendor()
HAS_THEM = {"Open MPI": (5,), "MPICH": (4,)}.get(NAME, ()) <= VERSION

needs_them = pytest.mark.skipif(not HAS_THEM, reason="this MPI has no partitioned calls")


def assert_quiet_success(mpiexec, *arguments):
    job = mpiexec(2, "-m", "support.native_partitions", *arguments, timeout=180, cwd=HERE.parents[1])
    assert (job.returncode, job.stdout, job.stderr) == (0, "", "")


@needs_them
def test_a_c_program_receives_and_sends(mpiexec, tmp_path):
    compiler = shutil.which("mpicc", path=Path(sys.executable).parent) or shutil.which("mpicc")
    build = [compiler or "false", HERE / "peer.c", "-o", tmp_path / "peer"]
    if subprocess.run(
        build, capture_output=True, env={"MPICH_CC": "cc", "OMPI_CC": "cc", **os.environ}
    ).returncode:
        pytest.skip("no working mpicc")
    assert_quiet_success(mpiexec, "beside_c", ":", "-n", 1, tmp_path / "peer")


@needs_them
def test_what_the_libraries_get_wrong_is_right_or_refused(mpiexec):
    assert_quiet_success(mpiexec, "pitfalls")


@pytest.mark.skipif(HAS_THEM, reason="this MPI has partitioned calls")
@pytest.mark.mpi_ranks(2)
def test_an_mpi_without_them_refuses():
    comm = mw.Comm(MPI.COMM_WORLD, local=True)
    for init in comm.Psend_init, comm.Precv_init:
        with raises_mpi(MPI.ERR_UNSUPPORTED_OPERATION, f"{NAME} .* has none; .* without local=True"):
            init(bytearray(2), 2, 0, 0)

"""Nothing of ours outlives its communicator, and MPI's limit on communicators is an error to go on from."""

from pathlib import Path

import pytest
from mpi4py import MPI

TESTS = Path(__file__).parents[1]


@pytest.mark.parametrize("shared", ["0", "1"])
def test_rounds_of_dup_use_and_free_leave_nothing(mpiexec, shared):
    job = mpiexec(
        2, "-m", "support.scarcity", "rounds", 40, env={"MIDDLEWARE_SHARED_MEMORY": shared}, cwd=TESTS
    )
    assert (job.returncode, job.stderr) == (0, "")


def test_a_communicator_takes_one_private_one_and_arrays_a_second(mpiexec):
    job = mpiexec(2, "-m", "support.scarcity", "private_communicators", cwd=TESTS)
    assert (job.returncode, job.stderr) == (0, "")


@pytest.mark.skipif(MPI.get_vendor()[0] == "Open MPI", reason="Open MPI has too many to take them all")
def test_every_call_names_the_limit_and_works_once_there_is_room(mpiexec):
    job = mpiexec(2, "-m", "support.scarcity", "limit", env={"MIDDLEWARE_SHARED_MEMORY": "0"}, cwd=TESTS)
    assert job.returncode == 0, job.stderr

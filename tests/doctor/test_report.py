"""`python -m middleware`."""

import os
import subprocess
import sys

import pytest

from middleware.doctor.launchers import Origin


def alone(*arguments, **env):
    command = [sys.executable, *(arguments or ("-m", "middleware"))]
    return subprocess.run(command, env=os.environ | env, capture_output=True, text=True, timeout=60)


def test_report_of_a_job(mpiexec):
    done = mpiexec(3, "-m", "middleware", env={"MIDDLEWARE_SHARED_MEMORY": "1"})
    assert done.returncode == 0, done.stderr
    for fact in (
        "THREAD_MULTIPLE",
        "(3 ranks)",
        "3 by shared memory, 0 by MPI",
        "CUDA-aware",
        "partitioned: ok",
    ):
        assert done.stdout.count(fact) == 1, fact


def test_launcher_of_another_mpi_on_path(tmp_path):
    (tmp_path / "mpirun").write_text("#!/bin/sh\necho 'mpirun (Open MPI) 1.10.7'\n")
    (tmp_path / "mpirun").chmod(0o755)
    done = alone(PATH=f"{tmp_path}:{os.environ['PATH']}")
    assert done.returncode == 1
    assert f"{tmp_path}/mpirun belongs to a different MPI (Open MPI 1)" in done.stderr
    assert "reflect: ok" in done.stdout


def test_ranks_that_are_each_a_job_of_their_own():
    done = alone(SLURM_STEP_NUM_TASKS="4")
    assert done.returncode == 1
    assert "started 4 processes (SLURM_STEP_NUM_TASKS), but each is a job of one rank" in done.stderr


def test_a_malformed_setting_is_a_problem_and_no_crash():
    done = alone(MIDDLEWARE_TIMEOUT="soon")
    assert done.returncode == 1
    assert "PROBLEM: MIDDLEWARE_TIMEOUT='soon'" in done.stderr and "Traceback" not in done.stderr


def test_self_test_notices_a_halo_that_stays_empty():
    sabotage = """
import mpi4py, runpy
mpi4py.rc.initialize, mpi4py.rc.finalize = False, True
from middleware import Array
Array.reflect = lambda *args, **kwargs: None
runpy.run_module("middleware", run_name="__main__")
"""
    done = alone("-c", sabotage)
    assert done.returncode == 1
    assert "reflect: WRONG DATA on rank 0" in done.stdout


@pytest.mark.parametrize(
    ("text", "origin"),
    [
        ("HYDRA build details:\n    Version: 5.0.2", "MPICH"),
        ("MPICH Version:      5.0.2", "MPICH"),
        ("mpiexec (OpenRTE) 4.1.4", "Open MPI 4"),
        ("Open MPI v5.0.11, package: Open MPI user@localhost", "Open MPI 5"),
        ("slurm 23.02.1", "None"),
    ],
)
def test_origin(text, origin):
    assert str(Origin.of(text)) == origin

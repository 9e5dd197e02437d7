"""A rank is killed. With ULFM the others get an error and can go on; without it the job ends."""

import shlex
import subprocess
from pathlib import Path

import pytest

from middleware.testing.launcher import find_launcher

SURVIVE = Path(__file__).parents[1] / "support" / "survive.py"
RECOVER = Path(__file__).parents[2] / "examples" / "recover.py"

KILLED = """
import os, signal
import middleware as mw

u = mw.zeros((8, 8), shadow=1)
for step in range(10):
    if (u.nodes.rank, step) == (1, 5):
        os.kill(os.getpid(), signal.SIGKILL)
    u.reflect()
print("finished")
"""


@pytest.fixture
def ulfm(monkeypatch):
    launcher = [*find_launcher(), "--with-ft", "ulfm"]
    if subprocess.run([*launcher, "-n", "1", "true"], capture_output=True).returncode:
        pytest.skip("needs Open MPI 5 with ULFM")
    monkeypatch.setenv("MIDDLEWARE_MPIEXEC", shlex.join(launcher))


@pytest.mark.parametrize("shared", ["1", "0"])
@pytest.mark.parametrize("group", ["arrays", "messages"])
def test_survivors_get_an_error_and_go_on(ulfm, mpiexec, group, shared):
    job = mpiexec(7, SURVIVE, group, env={"MIDDLEWARE_SHARED_MEMORY": shared, "MIDDLEWARE_TIMEOUT": "30"})
    assert job.stdout.count("survived") == 3, job.stdout + job.stderr
    assert job.returncode == 0 and "Traceback" not in job.stderr, job.stderr


def test_the_example_recovers_from_its_checkpoint(ulfm, mpiexec, tmp_path):
    job = mpiexec(4, RECOVER, cwd=tmp_path)
    assert job.returncode == 0, job.stdout + job.stderr
    assert "3 ranks go on from step 40" in job.stdout
    assert "matches the serial solution" in job.stdout


def test_without_ulfm_the_job_ends_with_an_error(mpiexec):
    job = mpiexec(2, "-c", KILLED)
    assert job.returncode != 0
    assert "finished" not in job.stdout

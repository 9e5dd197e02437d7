"""Programs that have only `MPI.Session`."""

from pathlib import Path

import pytest
from mpi4py import MPI

FIRST_WITH_SESSIONS = {"Open MPI": (5,), "MPICH": (4, 1)}
NAME, VERSION = MPI.get_vendor()

pytestmark = pytest.mark.skipif(
    FIRST_WITH_SESSIONS.get(NAME, (10**6,)) > VERSION, reason="no usable sessions"
)


@pytest.fixture
def job(mpiexec, monkeypatch):
    monkeypatch.setenv("MPI4PY_RC_INITIALIZE", "0")
    return lambda name, **env: mpiexec(
        2, "-m", "support.sessions", name, env=env, timeout=180, cwd=Path(__file__).parents[1]
    )


@pytest.mark.parametrize(("name", "shared"), [("everything", "1"), ("world_later", "0")])
def test_it_works_and_ends_in_silence(job, name, shared):
    result = job(name, MIDDLEWARE_SHARED_MEMORY=shared, MIDDLEWARE_CHECK=shared, MALLOC_PERTURB_="165")
    assert (result.returncode, result.stdout, result.stderr) == (0, "", "")


def test_an_exception_on_one_rank_ends_the_job(job):
    result = job("exception")
    assert result.returncode != 0 and "KeyError: 'only on rank 1'" in result.stderr

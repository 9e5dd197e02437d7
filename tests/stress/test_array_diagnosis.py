"""What a job with arrays says when a rank stays away, with the settings given as a user gives them."""

import pytest

PROGRAM = """
import middleware as mw
from mpi4py import MPI

def first_line(call):
    try:
        call()
    except TimeoutError as error:
        first, *rest = str(error).splitlines()
        print(first, "|", *rest)

u, v, w = (mw.zeros((8, 4), shadow=1) for _ in range(3))
if u.nodes.rank == 0:
    v.reduce_shadow(async_id=3)
    first_line(u.reflect)
    first_line(lambda: mw.wait_async(3))
    first_line(lambda: mw.gmove(w, w[::-1]))
MPI.COMM_WORLD.Barrier()
"""


@pytest.mark.parametrize(("shared", "check"), [("1", "0"), ("0", "0"), ("1", "1")])
def test_a_timeout_names_the_operation_the_array_and_the_rank(mpiexec, shared, check):
    env = {"MIDDLEWARE_SHARED_MEMORY": shared, "MIDDLEWARE_CHECK": check}
    # Set-up may take longer than the timeout on a busy machine, so it is shortened only afterwards.
    shorten = 'vars(mw.requests.settings.settings())["timeout"] /= 200\nif u.nodes'
    job = mpiexec(2, "-c", PROGRAM.replace("if u.nodes", shorten), env={**env, "MIDDLEWARE_TIMEOUT": "20"})
    assert job.returncode == 0, job.stderr
    lines = [line.split("|") for line in job.stdout.splitlines()]
    for (first, _), start in zip(
        lines, ["reflect of", "wait_async(3): reduce_shadow of", "gmove of"], strict=True
    ):
        assert first.startswith(start) and "8 x 4 float64" in first and "waiting for rank 1" in first, first
    assert "reduce_shadow of" in lines[0][1]
    assert ("rank 0: requests left active at exit" in job.stderr) == (check == "1")
    assert check == "0" or "reduce_shadow of" in job.stderr

from pathlib import Path

import pytest


@pytest.mark.parametrize(
    ("ranks", "operations", "env"),
    [
        (2, 6000, {"MIDDLEWARE_SHARED_MEMORY": "1"}),
        (3, 1000, {"MIDDLEWARE_SHARED_MEMORY": "0", "MIDDLEWARE_CHECK": "1"}),
        (8, 1000, {"MIDDLEWARE_SHARED_MEMORY": "1"}),
    ],
    ids=["2 ranks", "3 ranks, checked, by message", "8 ranks"],
)
def test_a_short_soak(mpiexec, ranks, operations, env):
    arguments = "-m", "support.soak", f"--operations={operations}", f"--seed={ranks}"
    job = mpiexec(ranks, *arguments, env=env, cwd=Path(__file__).parents[1], timeout=120)
    assert job.returncode == 0, job.stderr
    assert "No wrong value" in job.stdout
    assert "Traceback" not in job.stderr

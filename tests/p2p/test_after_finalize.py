from pathlib import Path

import pytest


@pytest.mark.parametrize("engine", ["used", "unused"])
def test_every_call_raises_where_mpi_would_abort(mpiexec, engine):
    result = mpiexec(1, Path(__file__).with_name("after_finalize.py"), engine)
    assert result.returncode == 0, result.stdout[-200:] + result.stderr
    assert result.stdout.count("\n") > 200

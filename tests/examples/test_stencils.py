from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[2] / "examples"


def test_heat_matches_the_serial_solution_and_draws(mpiexec, tmp_path):
    pytest.importorskip("matplotlib")
    pytest.importorskip("tqdm")
    done = mpiexec(4, EXAMPLES / "heat.py", "--size=31", "--steps=40", cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    assert "matches the serial solution" in done.stdout
    assert (tmp_path / "heat.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize("ranks", [1, 2, 4])
def test_himeno_reproduces_the_published_figure(mpiexec, ranks):
    done = mpiexec(ranks, EXAMPLES / "himeno.py")
    assert done.returncode == 0, done.stdout + done.stderr
    assert "3.296793923e-03" in done.stdout
    assert "does: 3.288628e-03" in done.stdout

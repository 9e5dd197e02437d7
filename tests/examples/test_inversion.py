from pathlib import Path

import pytest


def test_inversion_passes_the_taylor_test_and_finds_the_anomaly(mpiexec, tmp_path):
    pytest.importorskip("matplotlib")
    pytest.importorskip("tqdm")
    script = Path(__file__).parents[2] / "examples" / "inversion.py"
    done = mpiexec(4, script, "--size=31", "--iterations=8", cwd=tmp_path)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "is second order" in done.stdout
    assert "is recovered" in done.stdout
    assert (tmp_path / "inversion.png").read_bytes().startswith(b"\x89PNG")

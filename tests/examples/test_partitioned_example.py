from pathlib import Path

import pytest


def test_the_bands_match_the_serial_image_and_the_timeline_is_drawn(mpiexec, tmp_path):
    pytest.importorskip("matplotlib")
    done = mpiexec(2, Path(__file__).parents[2] / "examples" / "partitioned.py", "--size=64", cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    assert "matches the serial one" in done.stdout
    assert (tmp_path / "partitioned.png").read_bytes().startswith(b"\x89PNG")

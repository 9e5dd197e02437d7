from pathlib import Path

import pytest

EXAMPLE = Path(__file__).parents[2] / "examples" / "cg.py"


@pytest.mark.job  # compiling takes too long for the quick selection
def test_any_rank_count_gives_the_same_bits(mpiexec, tmp_path):
    runs = [mpiexec(ranks, EXAMPLE, "--size=14", cwd=tmp_path, timeout=120) for ranks in (1, 3)]
    assert [run.returncode for run in runs] == [0, 0], runs[0].stderr + runs[1].stderr
    assert "checksum" in runs[0].stdout and runs[0].stdout == runs[1].stdout
    assert (tmp_path / "cg.png").stat().st_size

import re
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[2] / "examples"
pytestmark = pytest.mark.job  # too slow for the quick selection


def printed(mpiexec, ranks, name, folder, *options):
    done = mpiexec(ranks, EXAMPLES / f"{name}.py", *options, cwd=folder)
    assert done.returncode == 0, done.stdout + done.stderr
    assert (folder / f"{name}.png").stat().st_size
    return done.stdout


def test_finite_elements_converge_at_second_order_on_1_to_4_ranks(mpiexec, tmp_path):
    (line,) = {printed(mpiexec, ranks, "poisson", tmp_path, "--rings", 8, 16, 32) for ranks in (1, 2, 3, 4)}
    assert float(line.split()[-1]) == pytest.approx(2, abs=0.1)


def test_two_streams_keep_every_particle_and_grow_as_in_theory(mpiexec, tmp_path):
    line = printed(mpiexec, 3, "two_stream", tmp_path, "--cells=32", "--pairs=20")
    assert line.startswith("1280 of 1280 particles")
    assert float(re.search(r"growth rate ([\d.]+),", line)[1]) == pytest.approx(8**-0.5, rel=0.1)

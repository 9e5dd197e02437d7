import re
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.mark.job
def test_the_cavity_agrees_with_the_published_flow(mpiexec, tmp_path):
    job = mpiexec(1, EXAMPLES / "cavity.py", "--size=32", cwd=tmp_path, timeout=120)
    assert job.returncode == 0, job.stdout + job.stderr
    found = [float(each) for each in re.findall(r"u = (\S+) at", job.stdout)]
    assert found == pytest.approx([-0.2058, -0.2109], abs=0.005)
    assert (tmp_path / "cavity.png").stat().st_size


@pytest.mark.job
def test_the_cavity_has_the_same_bits_on_any_rank_count(mpiexec, tmp_path):
    arguments = EXAMPLES / "cavity.py", "--size=11", "--time=0.5"
    outputs = [mpiexec(ranks, *arguments, cwd=tmp_path, timeout=120).stdout for ranks in (1, 2, 4)]
    assert "Checksum" in outputs[0] and outputs[0] == outputs[1] == outputs[2]


@pytest.mark.job
def test_the_bell_comes_round_with_its_mass(mpiexec, tmp_path):
    job = mpiexec(4, EXAMPLES / "cubed_sphere.py", "--size=32", cwd=tmp_path, timeout=120)
    assert job.returncode == 0, job.stdout + job.stderr
    drift, error = map(
        float, re.search(r"by (\S+) of itself, and the shape by (\S+)\. ", job.stdout).groups()
    )
    assert abs(drift) < 1e-14 and error < 0.25
    assert (tmp_path / "cubed_sphere.png").stat().st_size

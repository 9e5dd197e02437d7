import re
from pathlib import Path

import numpy as np
import pytest

from support.files import read_pvd

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.mark.job
def test_the_cavity_agrees_with_the_published_flow(mpiexec, tmp_path):
    job = mpiexec(1, EXAMPLES / "cavity.py", "--size=32", cwd=tmp_path, timeout=120)
    assert job.returncode == 0, job.stdout + job.stderr
    found = [float(each) for each in re.findall(r"u = (\S+) at", job.stdout)]
    assert found == pytest.approx([-0.2058, -0.2109], abs=0.005)
    assert (tmp_path / "cavity.png").stat().st_size


@pytest.mark.job
def test_the_cavity_has_the_same_bits_on_any_rank_count_and_after_a_restart(mpiexec, tmp_path):
    def run(ranks, *arguments):
        return mpiexec(
            ranks, EXAMPLES / "cavity.py", "--size=11", *arguments, cwd=tmp_path, timeout=120
        ).stdout

    unbroken = run(1, "--time=0.6")
    run(4, "--time=0.3")
    assert "Checksum" in unbroken and run(2, "--time=0.6", "--restart") == unbroken
    images, u = read_pvd(tmp_path / "cavity.pvd"), np.load(tmp_path / "cavity.state" / "u.npy")
    assert [image.time for image in images] == pytest.approx([0, 0.3, 0.6]) and u.any()
    np.testing.assert_array_equal(images[-1].fields["u"][..., 0], (u[1:] + u[:-1]) / 2)


@pytest.mark.job
def test_the_bell_comes_round_with_its_mass(mpiexec, tmp_path):
    job = mpiexec(4, EXAMPLES / "cubed_sphere.py", "--size=32", cwd=tmp_path, timeout=120)
    assert job.returncode == 0, job.stdout + job.stderr
    drift, error = map(
        float, re.search(r"by (\S+) of itself, and the shape by (\S+)\. ", job.stdout).groups()
    )
    assert abs(drift) < 1e-14 and error < 0.25
    assert (tmp_path / "cubed_sphere.png").stat().st_size

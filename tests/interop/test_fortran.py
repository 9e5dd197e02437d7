"""A solver in Fortran that overlaps its halo exchange with its work."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import middleware as mw
from middleware.testing import assert_array_equal
from support.manual import blocks
from support.poisson import PAGE, SHAPES, run_sample, solved

pytestmark = [
    pytest.mark.mpi_ranks(1, 2, 3, 4),
    pytest.mark.skipif(not shutil.which("gfortran"), reason="needs gfortran"),
]


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    folder = None
    if mw.Nodes().rank == 0:
        folder = tmp_path_factory.mktemp("fortran")
        (folder / "relax.f90").write_text(*blocks(PAGE, "Fortran", "fortran"))
        env = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
        subprocess.run(
            ["sh", "-ec", *blocks(PAGE, "Fortran", "sh")], cwd=folder, env=env, check=True, timeout=60
        )
    return mw.bcast(folder)


def relaxed(f, sweeps):
    u, colours = np.pad(np.zeros_like(f), 1), np.indices(f.shape).sum(axis=0) % 2
    for half in range(2 * sweeps):
        mean = (f + (u[:-2, 1:-1] + u[2:, 1:-1]) + (u[1:-1, :-2] + u[1:-1, 2:])) / 4
        u[1:-1, 1:-1] += np.where(colours == half % 2, 1.75 * (mean - u[1:-1, 1:-1]), 0)
    return u[1:-1, 1:-1]


@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_it_converges_with_the_bits_of_a_serial_solver(shape, built, monkeypatch):
    monkeypatch.chdir(built)
    sample = run_sample("Fortran", shape)
    assert_array_equal(sample.solution, relaxed(sample.f.gather(None), sample.sweeps))
    assert_array_equal(sample.solution, solved(sample.f), atol=1e-9)

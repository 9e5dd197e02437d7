"""The benchmark's two exchanges are right. Nothing is timed here."""

import runpy
from pathlib import Path

import pytest

BENCHMARKS = Path(__file__).parents[2] / "benchmarks"


@pytest.mark.mpi_ranks(2)
@pytest.mark.parametrize("axis", [0, 2])
def test_both_exchanges_fill_the_shadows(cupy, monkeypatch, axis):
    monkeypatch.syspath_prepend(BENCHMARKS)
    measure = runpy.run_path(str(BENCHMARKS / "gpu.py"))["measure"]
    monkeypatch.setitem(measure.__globals__, "race", lambda runners, **_: list(runners))
    assert measure(cupy, 4, axis) == ["CuPy slices", "reflect"]  # it exits at a wrong value

"""States and series of arrays on a GPU."""

import numpy as np
import pytest

import middleware as mw
from middleware.testing import assert_array_equal
from support.assignments import numbered
from support.files import contents

pytestmark = [pytest.mark.mpi_ranks(1, 2), pytest.mark.usefixtures("cupy")]


def on_gpu(whole, **options):
    u = mw.zeros(whole.shape, shadow=1, **options)
    u.scatter(whole)
    return u


@pytest.mark.parametrize("async_id", [None, 1])
def test_a_state_and_sections(mpi_tmp_path, async_id):
    whole = numbered((7, 5))
    u, v = on_gpu(whole, device="cuda"), mw.zeros(whole.shape, order="F", device="cuda")
    np.testing.assert_array_equal(u[::-2, 1].gather(None), whole[::-2, 1])
    mw.save(mpi_tmp_path, {"u": u, "edge": u[:, -1]}, async_id=async_id)
    u.local = 0
    mw.wait_async(1)
    np.testing.assert_array_equal(np.load(mpi_tmp_path / "edge.npy"), whole[:, -1])
    mw.load(mpi_tmp_path, {"u": v})
    assert_array_equal(v, whole)


@pytest.mark.parametrize("name", ["run.zarr", "run.pvd"])
def test_a_series_is_as_from_the_host(mpi_tmp_path, name):
    found = []
    for device in "cpu", "cuda":
        with mw.Series(mpi_tmp_path / name, dims=["x", "y"], mode="w") as series:
            series.append(0, u=on_gpu(numbered((7, 5)), device=device))
        found.append(contents(mpi_tmp_path))
    assert found[0] == found[1]

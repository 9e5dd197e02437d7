import inspect
import re

import numpy as np
import pytest

import middleware as mw
from middleware.testing import assert_array_equal
from pytest_middleware.stacks import _COMPILED_CALLS

pytestmark = pytest.mark.mpi_ranks(1, 3, 4)


def spread(whole, dist="balanced", shadow=1):
    u = mw.zeros(mw.Template(whole.shape, (dist, "*")), whole.dtype, shadow=(shadow, 1))
    if shadow == "full":
        u.padded[:, 1:-1] = whole
    else:
        u.local = whole[u.indices()]
    return u


@pytest.mark.parametrize(("dist", "shadow"), [("block", 2), ("cyclic", 0), (mw.Cyclic(2), "full")], ids=str)
def test_every_rank_names_the_first_wrong_index(dist, shadow):
    whole = np.arange(15.0).reshape(5, 3)
    u = spread(whole, dist, shadow)
    assert_array_equal(u, whole)
    whole[4, 0] = whole[3, 2] = -1
    message = f"global index (3, 2), on rank {u.owner((3, 2))}: got 11.0, expected -1.0"
    with pytest.raises(AssertionError, match=re.escape(message)):
        assert_array_equal(u, whole)


def test_ghosts_are_ignored():
    rows, whole = mw.Template(8), np.arange(8.0)
    u = mw.zeros(rows, shadow=mw.Ghosts(rows, [0] * 9))
    u.padded, u.local = -1, whole[u.indices()]
    assert_array_equal(u, whole)
    with pytest.raises(AssertionError, match=r"\(7,\).*got 7.0, expected 0.0"):
        assert_array_equal(u, whole % 7)


def test_tolerances_and_nan():
    whole = np.array([[100.0, np.nan], [np.inf, 0.0]])
    u = spread(whole)
    assert_array_equal(u, whole)
    assert_array_equal(u, whole * 1.001, rtol=1e-2)
    assert_array_equal(u, whole + 0.5, atol=0.6)
    with pytest.raises(AssertionError, match=r"\(1, 1\).*rtol=0.01"):
        assert_array_equal(u, whole + 0.5, rtol=1e-2)


def test_large_integers_records_and_scalars():
    with pytest.raises(AssertionError, match=r"\(0, 0\)"):
        assert_array_equal(spread(np.full((2, 2), 2**62)), 2**62 + 1)
    records = np.zeros((3, 2), [("name", "S2"), ("speed", "f4", 2)])
    records["speed"][0] = np.nan
    u = spread(records)
    assert_array_equal(u, records)
    records["speed"][2, 1, 1] = 1
    with pytest.raises(AssertionError, match=r"\(2, 1\)"):
        assert_array_equal(u, records, atol=0.5)


def test_one_wrong_replica_is_found():
    nodes = mw.Nodes((1, -1))
    u = mw.zeros(mw.Template((4, nodes.size), onto=nodes).align((4,), axes=(0,)))
    u.local[2] = nodes.rank == nodes.size - 1
    with pytest.raises(AssertionError, match=rf"\(2,\), on rank {nodes.size - 1}"):
        assert_array_equal(u, 0)


def test_bad_argument_on_one_rank_raises_on_all():
    u = mw.zeros((4, 4))
    first = u.nodes.rank == 0
    with pytest.raises(ValueError, match=r"expected has shape \(4,\)"):
        assert_array_equal(u, np.zeros(4 if first else (4, 4)))
    with pytest.raises(TypeError, match="expected is None"):
        assert_array_equal(u, None if first else 0)
    with pytest.raises(ValueError, match="atol=-1"):
        assert_array_equal(u, 0, atol=-1)
    with pytest.raises(TypeError, match="actual is of type ndarray"):
        assert_array_equal(u.local, 0)


def test_the_plugin_knows_each_call_that_has_no_frame():
    compiled = {name for name, _ in inspect.getmembers(mw, inspect.isbuiltin) if name[0] != "_"}
    assert "gmove" in compiled and compiled <= _COMPILED_CALLS

import numpy as np
import pytest
from mpi4py import MPI

import middleware as mw
from support.assignments import numbered
from support.files import random_key
from support.layouts import random_case

pytestmark = pytest.mark.mpi_ranks(1, 2, 3, 4)
WORLD = MPI.COMM_WORLD


def test_scatter_and_gather_over_random_layouts():
    rng = np.random.default_rng(3)
    for _ in range(25):
        case, root = random_case(rng, WORLD.size), int(rng.integers(WORLD.size))
        u = mw.zeros(case.template(mw.Nodes()), shadow=case.shadow, order=rng.choice(["C", "F"]))
        whole = numbered(case.shape, 1)
        u.scatter(np.asfortranarray(whole) if WORLD.rank == root else None, root=root)
        mine = whole[np.ix_(*case.owned(WORLD.rank))]
        assert sorted(u.padded[u.padded != 0]) == sorted(mine.ravel())
        np.testing.assert_array_equal(u.gather(root=None), whole)
        np.testing.assert_array_equal(u.gather(root), whole if WORLD.rank == root else None)


def test_sections_over_random_layouts():
    rng = np.random.default_rng(4)
    for _ in range(15):
        case, root = random_case(rng, WORLD.size), int(rng.integers(WORLD.size))
        u = mw.zeros(case.template(mw.Nodes()), shadow=case.shadow, order=rng.choice(["C", "F"]))
        u.scatter(whole := numbered(case.shape))
        for key in random_key(rng, case.shape), random_key(rng, case.shape), (None, slice(0)):
            np.testing.assert_array_equal(u[key].T.gather(None), whole[key].T, strict=True)
            np.testing.assert_array_equal(u[key].gather(root), whole[key] if WORLD.rank == root else None)


@pytest.mark.mpi_ranks(2)
def test_ranks_that_gather_different_sections_raise():
    with pytest.raises(ValueError, match=r"another call|differ in section"):
        mw.zeros(8)[WORLD.rank :: 2].gather(None)


@pytest.mark.parametrize("dtype", [bool, np.int8, ">f4", complex, "U3", "M8[s]", [("a", "i2"), ("b", "f8")]])
def test_any_dtype_travels(dtype):
    whole = np.arange(7).astype(dtype)
    u = mw.zeros(mw.Template(7, ["cyclic"]), dtype)
    u.scatter(whole)
    np.testing.assert_array_equal(u.local, whole[WORLD.rank :: WORLD.size], strict=True)
    np.testing.assert_array_equal(u.gather(None), whole, strict=True)


def test_scatter_casts_and_takes_lists_and_a_whole_from_each_rank():
    u = mw.zeros(5)
    for whole, root in ((np.arange(5), 0), ([4, 3, 2, 1, 0], 0), (np.ones(5, "f4"), None)):
        u.scatter(whole, root)
        assert u.gather(None).tolist() == list(whole)


def test_roots_count_among_the_arrays_nodes():
    u = mw.zeros(mw.Template(6, onto=mw.Nodes()[WORLD.size // 2 :]))
    u.scatter(np.arange(6.0) * WORLD.rank)
    root = WORLD.size // 2
    np.testing.assert_array_equal(u.gather(), np.arange(6.0) * root if WORLD.rank == root else None)


@pytest.mark.parametrize(
    ("whole", "error"),
    [(np.ones(7), ValueError), (None, TypeError), (np.ones(8, complex), TypeError), ([[1], 2], ValueError)],
)
def test_a_bad_whole_on_the_root_raises_on_every_rank(whole, error):
    u = mw.zeros(8)
    with pytest.raises(error, match="whole"):
        u.scatter(whole if WORLD.rank == 0 else np.ones(8))
    assert not u.gather(None).any()


def test_a_bad_root_is_refused():
    u = mw.zeros(8)
    with pytest.raises(ValueError, match="root"):
        u.gather(WORLD.size)
    with pytest.raises(ValueError, match="root"):
        u.scatter(np.ones(8), -1)
    if WORLD.size > 1:
        with pytest.raises(ValueError, match="ranks differ in root"):
            u.scatter(np.ones(8), WORLD.rank)


def test_signed_integers_are_scattered_into_unsigned_cells():
    u = mw.zeros(5, np.uint8)
    u.scatter(np.arange(-1, 4))
    assert u.gather(root=None).tolist() == [255, 0, 1, 2, 3]

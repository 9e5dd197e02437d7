"""Small exchanges with their results written out. Shadows start as X."""

import numpy as np
import pytest
from mpi4py import MPI

import middleware as mw

RANK = MPI.COMM_WORLD.rank
X = -1


def holding(whole, template=None, shadow=1):
    whole = np.asarray(whole)
    u = mw.zeros(template or whole.shape, int, shadow)
    u.padded = X
    u.local = whole[u.indices()]
    return u


def square(row, template=None, rows=4):
    template = template or mw.Template((4, 4), onto=mw.Nodes((2, 2)))
    return holding(row * np.arange(rows)[:, None] + np.arange(4), template)


@pytest.mark.mpi_ranks(4)
def test_a_shadow_wider_than_a_block():
    u = holding(range(8), shadow=3)
    u.reflect(periodic=True)
    assert u.padded.tolist() == [(i + 2 * RANK) % 8 for i in (5, 6, 7, 0, 1, 2, 3, 4)]


@pytest.mark.mpi_ranks(4)
@pytest.mark.parametrize(
    ("whole", "dist", "padded"),
    [
        ([10, 11, 12], mw.GBlock((2, 0, 1, 0)), [[12, 10, 11, 12], [X, X], [11, 12, 10], [X, X]]),
        (range(5), "block", [[4, 0, 1, 2], [1, 2, 3, 4], [3, 4, 0], [X, X]]),
    ],
)
def test_ranks_that_own_nothing(whole, dist, padded):
    u = holding(whole, mw.Template(len(whole), dist))
    u.reflect(periodic=True)
    assert u.padded.tolist() == padded[RANK]


@pytest.mark.mpi_ranks(1, 2)
def test_both_neighbours_are_one_rank():
    u = holding(range(8))
    u.reflect(periodic=True)
    expected = [[7, *range(8), 0]] if u.nodes.size == 1 else [[7, 0, 1, 2, 3, 4], [3, 4, 5, 6, 7, 0]]
    assert u.padded.tolist() == expected[RANK]


@pytest.mark.mpi_ranks(4)
@pytest.mark.parametrize("async_id", [None, 7])
@pytest.mark.parametrize(
    ("row", "options", "first"),
    [
        (4, {"periodic": True}, [[15, 12, 13, 14], [3, 0, 1, 2], [7, 4, 5, 6], [11, 8, 9, 10]]),
        (10, {}, [[X, X, X, X], [X, 0, 1, 2], [X, 10, 11, 12], [X, 20, 21, 22]]),
        (10, {"periodic": (True, False)}, [[X, 30, 31, 32], [X, 0, 1, 2], [X, 10, 11, 12], [X, 20, 21, 22]]),
        (
            10,
            {"periodic": True, "orthogonal": True},
            [[X, 30, 31, X], [3, 0, 1, 2], [13, 10, 11, 12], [X, 20, 21, X]],
        ),
    ],
)
def test_corners(row, options, first, async_id):
    u = square(row)
    u.reflect(**options, async_id=async_id)
    mw.wait_async(7)
    assert MPI.COMM_WORLD.bcast(u.padded.tolist()) == first


@pytest.mark.mpi_ranks(1)
def test_a_width_below_the_shadow():
    u = mw.Array(4, shadow=2, data=np.arange(1, 9))
    u.reflect(1, True)
    assert u.padded.tolist() == [1, 6, 3, 4, 5, 6, 3, 8]
    u.reflect(2, True)
    assert u.padded.tolist() == [5, 6, 3, 4, 5, 6, 3, 4]


@pytest.mark.mpi_ranks(2)
def test_staggered_fields():
    faces = mw.Template((5, 4), onto=mw.Nodes((1, 2)))
    smaller, larger = square(4, faces.align((4, 4))), square(4, faces, rows=5)
    with mw.reflect_init(smaller, larger, periodic=(False, True)) as request:
        request.Start()
        request.Wait()
    assert larger.padded[-2].tolist() == [[19, 16, 17, 18], [17, 18, 19, 16]][RANK]
    assert smaller.padded[-2].tolist() == [[15, 12, 13, 14], [13, 14, 15, 12]][RANK]


@pytest.mark.mpi_ranks(2)
@pytest.mark.parametrize(
    ("periodic", "sums"), [(False, [[1, 2, 3, 8], [10, 6, 7, 8]]), (True, [[2, 2, 3, 8], [10, 6, 7, 16]])]
)
def test_reduce_shadow_after_reflect(periodic, sums):
    u = holding(range(1, 9))
    u.reflect(periodic=periodic)
    shadows = u.padded[[0, -1]].tolist()
    u.reduce_shadow(periodic=periodic)
    assert (u.local.tolist(), u.padded[[0, -1]].tolist()) == (sums[RANK], shadows)


@pytest.mark.mpi_ranks(4)
def test_reduce_shadow_keeps_the_corners():
    u = square(0)
    u.padded = 1
    u.reduce_shadow(periodic=True)
    assert (u.local == 4).all()


@pytest.mark.mpi_ranks(4)
@pytest.mark.parametrize("dist", ["block", "cyclic", mw.GBlock((0, 4, 1, 0))])
def test_a_full_shadow_is_an_allgather_even_where_nothing_is_owned(dist):
    u = holding(range(5), mw.Template(5, dist), "full")
    u.reflect()
    assert u.padded.tolist() == [0, 1, 2, 3, 4]
    u.reduce_shadow()
    assert np.array_equal(u.local, 4 * u.indices()[0])

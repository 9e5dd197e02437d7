"""Whole time loops inside `numba.njit`."""

import gc
import weakref

import numpy as np
import pytest
from mpi4py import MPI

import middleware as mw
from middleware.requests.settings import settings
from support.interrupts import interrupting

pytestmark = pytest.mark.mpi_ranks(2)
WORLD = MPI.COMM_WORLD
RANK, SIZE = WORLD.rank, WORLD.size


@pytest.fixture
def numba():
    return pytest.importorskip("numba")


def smooth(u, steps):
    cells, largest = u.padded, 0.0
    for _ in range(steps):
        u.reflect()
        means = (cells[:-2] + cells[2:]) / 2
        largest = mw.reduction(means[0], "max")
        u.local = means
        u.local += 1
        u.padded *= 0.5
    u.reduce_shadow()
    return largest, u.sum(), u.dot(u), u.min(), u.max()


def test_a_compiled_loop_gives_what_python_does(numba):
    results = []
    for run in smooth, numba.njit(nogil=True)(smooth):
        u = mw.zeros(12, shadow=1, periodic=True)
        u.local = u.indices()[0] ** 2
        results.append((run(u, 5), u.gather(None).tolist()))
    assert results[0] == results[1]
    memory = weakref.ref(u.padded)
    del u
    gc.collect()  # compiling leaves its arguments in cycles
    assert memory() is None


def test_fields_with_walls_and_seams(numba):
    @numba.njit
    def steps(u, v, fold, lid):
        for step in range(3):
            lid[0] = step
            mw.reflect(u, v)
        fold.Start()
        fold.Wait()

    lid, template = np.zeros(1), mw.Template((2, 2))
    u, v = (mw.zeros(template, shadow=(0, 1), wall=each) for each in (mw.Dirichlet(lid), mw.Neumann(3)))
    u.local = v.local = 1 + RANK
    steps(u, v, mw.reflect_init(v, seams=[mw.Seam(v.beyond(1, "hi"), u[::-1, :1], -1)]), lid)
    assert [u.padded[0, 0], v.padded[0, 0], v.padded[0, -1]] == [3 - RANK, 4 + RANK, RANK - 2]
    numba.njit(lambda u: mw.reduce_shadow(u))(u)
    assert u.local[0, 0] == 1 + RANK - (3 - RANK)


def test_requests_integers_and_tuples(numba):
    @numba.njit
    def step(halo, u, rank):
        halo.Start()
        halo.Wait()
        return (
            u,
            u.sum(),
            mw.reduction(rank),
            mw.reduction((rank, 0.5), op="min"),
            mw.reduction(rank > 0, "or"),
        )

    u = mw.zeros(6, np.int32, shadow=1)
    u.local = 2
    with mw.reflect_init(u, periodic=True) as halo:
        same, *numbers = step(halo, u, RANK)
    assert same is u and (u.padded == 2).all() and repr(numbers) == "[12, 1, (0, 0.5), True]"


def test_errors_timeouts_and_ctrl_c_reach_python(numba, comm, monkeypatch):
    total = numba.njit(nogil=True)(lambda u: u.sum())
    u = mw.zeros(mw.Template(4, onto=comm), np.int64)
    u.local = 2**62
    with pytest.raises(OverflowError):
        total(u)
    u.local = 1
    if RANK == 0:
        with pytest.raises(KeyboardInterrupt), interrupting(KeyboardInterrupt):
            total(u)
        with monkeypatch.context() as patch, pytest.raises(TimeoutError, match="sum waiting for"):
            patch.setitem(vars(settings()), "timeout", 0.01)
            total(u)
    WORLD.Barrier()
    assert total(u) == 4


def test_a_fraction_from_another_rank_is_not_cut_off(numba):
    if RANK == 0:
        with pytest.raises(TypeError, match="float"):
            numba.njit(lambda: mw.reduction(1))()
    else:
        assert mw.reduction(0.5) == 1.5


def test_a_rank_that_is_none_of_the_nodes_gets_no_number(numba):
    u, largest = mw.zeros(mw.Template(4, onto=mw.Nodes()[:1]), bool), numba.njit(lambda u: u.max())
    u.local = True
    if RANK == 0:
        assert largest(u) is True
    else:
        with pytest.raises(TypeError, match="none of the array's nodes"):
            largest(u)


@pytest.mark.mpi_ranks(1)
@pytest.mark.parametrize(
    ("call", "text"),
    [
        (lambda u: u.gather(), "'gather'"),
        (lambda u: mw.gmove(u, u), "'gmove'"),
        (lambda u: u.reflect(periodic=True), r"reflect\(periodic=\) cannot be compiled"),
        (lambda u: mw.reflect(u, periodic=True), "periodic"),
        (lambda u: u.reflect(seams=None), "seams"),
        (lambda u: u.dot(u.local), "other is of type array"),
        (lambda u: mw.reduction(u.local), "reduction of a array.* cannot be compiled"),
        (lambda u: mw.reduction(1.0, "&"), "does not take a value of dtype float64"),
        (lambda u: mw.reduction(1.0, "max" if u.sum() else "min"), "pass a literal"),
        (lambda u: mw.reduction(1.0, async_id=1), r"reduction\(async_id=\) cannot be compiled"),
    ],
)
def test_what_cannot_be_served_is_refused_by_name(call, text, numba):
    with pytest.raises(numba.TypingError, match=text):
        numba.njit(call)(mw.zeros(4, shadow=1))


def test_ghosts(numba):
    @numba.njit
    def double_the_ghosts(x):
        x.reflect()
        x.reduce_shadow()
        return x.sum()

    rows = mw.Template(10)
    x = mw.zeros(rows, shadow=mw.Ghosts(rows, [9, 0, 4, 9]))
    x.local = x.indices()[0]
    assert double_the_ghosts(x) == 45 + 22 * SIZE
    assert x.padded[len(x.local) :].tolist() == [9, 0, 4, 9]

"""What both frameworks bind, without either."""

import gc
import weakref
from functools import partial

import numpy as np
import pytest
from mpi4py import MPI

import middleware as mw
from middleware.adjoint.maps import REVERSE
from middleware.requests.settings import settings
from support.derivatives import LEFT, RANK, RIGHT, SIZE, WORLD
from support.interrupts import Alarm, interrupting
from support.ndarray_functions import ndarray_functions

pytestmark = pytest.mark.mpi_ranks(2)
equal = np.testing.assert_array_equal


def ring():
    return mw.zeros(2 * SIZE, shadow=1, periodic=True)


def test_a_call_keeps_its_number_when_it_is_resumed():
    maps, u = [], ring()
    functions, x = ndarray_functions(maps), np.full(4, RANK * 1.0)
    functions.reflect(x, u)
    if RANK == 0:
        with pytest.raises(Alarm), interrupting(Alarm):
            maps[0]([x])
    WORLD.Barrier()
    (result,), number = maps[0]([x])
    equal(result, [LEFT, RANK, RANK, RIGHT])
    assert number == 2
    equal(maps[0].then(REVERSE)([np.ones(4)], number)[0][0], [0, 2, 2, 0])


def test_numbers_that_are_equal_but_differ_get_their_own_maps():
    functions, u = ndarray_functions(), mw.zeros(mw.Template(1, "*"), shadow=1)
    signs = [np.signbit(functions.reflect(np.ones(3), u, wall=zero)[0]) for zero in (0.0, -0.0, 0)]
    assert signs == [False, True, False]


def test_a_map_goes_with_its_like():
    u = ring()
    ndarray_functions().reflect(np.ones(4), u, periodic=False, seams=[mw.Seam(u.beyond(0, "hi"), u[:1])])
    ndarray_functions().gmove(np.ones(4), np.ones(4), u, u[::-1])
    watched = weakref.ref(u.padded)
    del u
    gc.collect()
    assert watched() is None


def test_check_mode_names_the_option_that_differs(monkeypatch):
    u = ring()
    monkeypatch.setitem(vars(settings()), "check", True)
    equal(ndarray_functions().reflect(np.ones(4), u), 1)
    with pytest.raises(ValueError, match="batch axes"):
        ndarray_functions().reflect(np.ones((1 + RANK, 4)), u)


def test_an_ndarray_among_the_options_counts_by_its_values():
    functions, u, wall = ndarray_functions(), mw.zeros(mw.Template(1, "*"), shadow=1), np.zeros(())
    for wall[...] in 1, 2:
        equal(functions.reflect(np.zeros(3), u, wall=wall), [wall, 0, wall])


def test_the_maps_of_freed_communicators_go():
    maps = []
    for _ in range(2):
        comm = WORLD.Dup()
        ndarray_functions(maps).allreduce(np.ones(1), comm=comm)
        comm.Free()
    first = weakref.ref(maps.pop(0))
    assert first() is None


@pytest.mark.mpi_ranks(2, 4)
@pytest.mark.parametrize("dtype", ["?", "c8", "c16"])
@pytest.mark.parametrize("size", [3, 40_000])
def test_a_product_is_the_same_when_c_has_learnt_it(dtype, size):
    functions = ndarray_functions()
    for seed in range(3):
        parts = np.random.default_rng(seed).integers(-1, 3, (2, SIZE, size))
        table = (parts[0] + 1j * parts[1]).astype(dtype)
        equal(functions.allreduce(table[RANK], MPI.PROD), table.prod(0, dtype))


def test_an_intercommunicator_is_refused_and_its_merger_served(comm):
    half, functions, x = comm.Split(RANK), ndarray_functions(), np.full(2, RANK + 1.0)
    between = half.Create_intercomm(0, comm, 1 - RANK)
    for refused in between, MPI.Intercomm(between):
        for call in functions.allreduce, partial(functions.sendrecv, dest=0, source=0):
            with pytest.raises(TypeError, match=r"pass comm.Merge\(\)"):
                call(x, comm=refused)
    merged = between.Merge(high=RANK)
    equal(functions.allreduce(x, comm=merged), 3)
    equal(functions.sendrecv(x, RIGHT, LEFT, comm=merged), LEFT + 1)
    for each in half, between, merged:
        each.Free()

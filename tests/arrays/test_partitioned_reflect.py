from concurrent.futures import ThreadPoolExecutor
from math import prod

import numpy as np
import pytest
from mpi4py import MPI

import middleware as mw
from support.halos import owned_cells, padded_with, random_options, reflected
from support.layouts import random_case
from support.partitioned import poll_until

WORLD = MPI.COMM_WORLD
pytestmark = pytest.mark.mpi_ranks(1, 2, 4)


@pytest.mark.parametrize("seed", range(30))
def test_slabs_in_any_order_give_what_reflect_gives(seed):
    rng, own_rng = np.random.default_rng(seed), np.random.default_rng([seed, WORLD.rank])
    case = random_case(rng, WORLD.size, 1 + seed % 3)
    options = random_options(rng, case)
    slabs, axis = int(rng.integers(1, 6)), int(rng.integers(len(case.shape)))
    u = mw.zeros(case.template(mw.Nodes()), shadow=case.shadow)
    owned = owned_cells(case, WORLD.rank)
    with mw.partitioned_reflect_init(u, slabs, axis, **options) as request:
        for round_number in range(3):
            whole = np.arange(prod(case.shape)).reshape(case.shape) + 1000.0 * (round_number + 1)
            before = padded_with(case, WORLD.rank, whole, -5.0)
            u.padded[...] = before
            u.padded[owned] = np.nan  # a cell that leaves before its slab is ready shows
            request.Start()
            for slab in own_rng.permutation(slabs):
                cells = (*owned[:axis], owned[axis][request.slabs[slab]], *owned[axis + 1 :])
                u.padded[cells] = before[cells]
                request.Pready(slab)
            request.Wait()
            assert np.array_equal(u.padded, reflected(case, WORLD.rank, before, whole, **options))


def test_a_ready_slab_arrives_while_its_owner_is_in_a_barrier():
    u = mw.zeros(mw.Template((8, 4 * WORLD.size), ("*", "balanced")), shadow=(0, 1))
    with mw.partitioned_reflect_init(u, 4, periodic=True) as request:
        u.local[...] = 1
        request.Start()
        request.Pready(2)
        if WORLD.rank == 0:
            poll_until(lambda: not request.Test() and u.padded[4:6].all())
            assert u.padded[:, 0].tolist() == [0, 0, 0, 0, 1, 1, 0, 0]
            assert "waiting for Pready of 3" in str(request)
        WORLD.Barrier()
        request.Pready_list([3, 0, 1])
        request.Wait()
        assert u.padded.all()


@pytest.mark.parametrize("size", [16, 600])
def test_threads_fill_slabs_while_another_waits(size):
    def fill(slab):
        u.local[request.slabs[slab]] = round_number
        request.Pready(slab)

    u = mw.zeros((size, size, 8), shadow=2)
    with mw.partitioned_reflect_init(u, 7, 1, periodic=True) as request, ThreadPoolExecutor(4) as pool:
        for round_number in range(1, 5):
            request.Start()
            jobs = pool.map(fill, range(7))
            request.Wait()
            assert (u.padded == round_number).all()
            list(jobs)


@pytest.mark.mpi_ranks(2)
def test_ranks_that_cut_differently_all_raise():
    with pytest.raises(ValueError, match="differ in partitions"):
        mw.partitioned_reflect_init(mw.zeros((4, 4), shadow=1), 2 + WORLD.rank)


@pytest.mark.mpi_ranks(1)
def test_misuse():
    u = mw.zeros((4, 4), shadow=1)
    for arguments, error in [((u.local, 2), TypeError), ((u, 0), ValueError), ((u, 2, 2), ValueError)]:
        with pytest.raises(error):
            mw.partitioned_reflect_init(*arguments)
    with mw.partitioned_reflect_init(u, 2, axis=-1) as request:
        with pytest.raises(MPI.Exception, match="Start it first"):
            request.Pready(0)
        request.Start()
        request.Pready_range(0, 1)
        with pytest.raises(MPI.Exception, match="twice"):
            request.Pready(1)
        request.Wait()

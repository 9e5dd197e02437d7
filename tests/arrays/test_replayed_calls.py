"""Calls that repeat a binding with something new: a wall's value, an ndarray, a subscript; and defaults."""

import gc
import weakref
from contextlib import suppress

import numpy as np
import pytest
from mpi4py import MPI

import middleware as mw
from middleware.arrays import halo
from middleware.requests.settings import settings

pytestmark = pytest.mark.mpi_ranks(1, 2, 3)
RANK, SIZE = MPI.COMM_WORLD.rank, MPI.COMM_WORLD.size
WHOLE = np.arange(12.0 * SIZE).reshape(3 * SIZE, 4)
equal = np.testing.assert_array_equal


def holding(dtype=float, **options):
    u = mw.zeros(mw.Template(WHOLE.shape, ["block", "*"]), dtype, shadow=1, **options)
    u.local = WHOLE[u.indices()]
    return u


def assert_padded(u, *arguments, **options):
    equal(u.padded, np.pad(WHOLE.astype(u.dtype), 1, *arguments, **options)[3 * RANK :][:5])


@pytest.mark.parametrize("dtype", ["f8", "f4", "c16", "i8", "i4", "u1"])
def test_a_moving_wall_is_checked_once(dtype, monkeypatch):
    u, calls = holding(dtype), []
    monkeypatch.setattr(halo, "Work", lambda *a, make=halo.Work, **k: calls.append(1) or make(*a, **k))
    for step in range(20):
        lo = np.float64(step / 3) if dtype[0] in "fc" else np.int64(step)
        u.reflect(wall=[(lo, 7), step + 1])
        assert_padded(u, constant_values=[(lo, 7), (step + 1,) * 2])
    assert len(calls) == 1 or dtype == "u1"


def test_a_moving_wall_may_change_its_form_and_is_still_refused_if_bad():
    u, whole = holding("f4"), holding("i4")
    for step in range(6):
        u.reflect(wall=float(step))
        assert_padded(u, constant_values=step)
        u.reflect(wall="edge")
        assert_padded(u, "edge")
        whole.reflect(wall=step)
    u.reflect(wall=np.nan)
    assert_padded(u, constant_values=np.nan)
    for array, wall in (u, 1e300), (u, 1j), (u, [1.0]), (whole, 0.5), (whole, 2**40):
        with pytest.raises(ValueError, match="wall="):
            array.reflect(wall=wall)


def test_each_async_reflect_keeps_the_wall_of_its_start():
    u = holding()
    for step in range(8):
        u.reflect(async_id=1, wall=float(step))
        u.reflect(async_id=2, wall=step + 0.5)
        mw.wait_async(2, 1)
        assert_padded(u, constant_values=step)


@pytest.mark.mpi_ranks(2)
def test_ranks_must_agree_on_a_moving_wall_but_not_on_its_type():
    u = holding()
    for step in range(8):
        u.reflect(wall=np.float16(step) if RANK else float(step))
    with pytest.raises(ValueError, match="another call"):
        u.reflect(wall=100.0 + RANK)


def test_fresh_ndarrays_are_filled_and_not_kept():
    u = holding()
    for step in range(6):
        row, cell = np.zeros(8)[:: 2 if step % 2 else -2], np.zeros(())
        mw.gmove(row, u[-1], async_id=1 if step > 3 else None)
        mw.wait_async(1)
        mw.gmove(cell, u[-1, 0])
        equal([*row, cell], [*WHOLE[-1] + step, WHOLE[-1, 0] + step])
        mw.gmove(u, whole := WHOLE + step + 1)
        gathered = u.gather(None)
        equal(gathered, whole)
        watched = list(map(weakref.ref, [row, cell, whole, gathered]))
        gc.disable()
        del row, cell, whole, gathered
        gc.enable()
        assert not any(each() is not None for each in watched)


def test_a_like_ndarray_that_overlaps_or_is_read_only_is_noticed():
    u = mw.zeros(mw.Template(8, "*"))
    for source in np.arange(8.0), np.arange(8.0), u.local:
        mw.gmove(u[::-1], source)
    equal(u.local, np.arange(8.0))
    mw.gmove(target := np.zeros(8), u)
    target.flags.writeable = False
    with pytest.raises(ValueError, match="read-only"):
        mw.gmove(target, u)


@pytest.mark.mpi_ranks(1)
def test_remembered_subscripts_are_those_of_numpy():
    random, whole = np.random.default_rng(0), np.arange(30.0).reshape(5, 6)
    u = mw.Array(whole.shape, 0, whole)
    bounds = [None, -(2**70), -7, -2, -1, 0, 1, 4, 2**70]
    for _ in range(6000):
        cut = slice(
            *(bounds[k] for k in random.integers(9, size=2)), [None, -2, -1, 1, 3][random.integers(5)]
        )
        key = [cut, (1, cut), (cut, 1), (..., cut), (None, cut), (cut, None)][random.integers(6)]
        assert u[key].shape == whole[key].shape and u[1:][key].shape == whole[1:][key].shape
    for key in 1.0, True, (1, slice(0.5)):
        with pytest.raises(TypeError):
            u[key]


def test_an_array_lends_its_defaults_to_every_halo_call():
    wall = [None, (1, 2)]
    u = holding(periodic=(True, False), wall=wall)
    wall[1] = 5
    expected = np.pad(np.pad(WHOLE, [(1, 1), (0, 0)], "wrap"), [(0, 0), (1, 1)], constant_values=(1, 2))
    tape = mw.Tape()
    with mw.reflect_init(u) as halo, mw.partitioned_reflect_init(u, 1) as slabs:
        for call in [
            u.reflect,
            lambda: (halo.Start(), halo.Wait()),
            lambda: (slabs.Start(), slabs.Pready(0), slabs.Wait()),
            lambda: tape.reflect(tape.active(u)),
        ]:
            u.padded[[0, -1]] = u.padded[:, [0, -1]] = -1
            call()
            equal(u.padded, expected[3 * RANK :][:5])
    u.reflect(periodic=False, wall="edge")
    u.reflect(periodic=False, wall=None)
    assert_padded(u, "edge")
    v = mw.Array.from_local(np.ones(4), 1, periodic=True)
    v.reduce_shadow()
    equal(v.local, 2)
    assert v.neighbors(0) == ((RANK - 1) % SIZE, (RANK + 1) % SIZE)
    assert v.neighbors(0, False) == v.template.neighbors(0) != v.neighbors(0) or 0 < RANK < SIZE - 1


def test_bad_defaults_are_refused_when_the_array_is_made():
    with pytest.raises(ValueError, match="wall='mirror' is unknown"):
        holding(wall="mirror")
    if SIZE > 1:
        with pytest.raises(ValueError, match="differ in periodic"):
            holding(periodic=RANK == 0)


@pytest.mark.parametrize("fault", [{"device": "abacus"}, {"wall": "egde"}, {"periodic": 7.5}])
def test_a_refused_array_counts_on_ranks_that_are_none_of_its_nodes_too(fault, comm):
    nodes = mw.Nodes(comm=comm)
    template = mw.Template(8, onto=nodes[:1])
    with pytest.raises((TypeError, ValueError)) if RANK == 0 else suppress(TypeError, ValueError):
        mw.zeros(template, shadow=1, **fault)
    u, v = mw.zeros(template), mw.zeros(mw.Template(8, onto=nodes))
    u.local = 5
    mw.gmove(v, u)
    equal(v.gather(None), 5)


@pytest.mark.mpi_ranks(2)
def test_ranks_that_differ_on_a_borrowed_exchange_are_told_so(comm):
    template = mw.Template(8, onto=comm)
    for wall in 1.0, 2.0, 1.0, 2.0:
        mw.zeros(template, shadow=1).reflect(wall=wall)
    with pytest.raises(ValueError, match="made another call"):
        mw.zeros(template, shadow=1).reflect(wall=1.0 + RANK)


def test_arrays_that_are_made_alike_share_their_checks_but_not_their_messages(comm):
    template, arrays = mw.Template(WHOLE.shape, ["block", "*"], comm), []
    for step in range(12):
        data = np.zeros((5, 6), order="CF"[step % 2]) if step % 3 else None
        arrays.append(u := mw.Array(template, 1, data))
        u.local = WHOLE[u.indices()] + step
    for async_id in None, 1, 1:
        for u in arrays[:: -1 if async_id and RANK else 1]:
            u.padded[[0, -1]] = -1
            u.reflect(periodic=True, async_id=async_id)
        mw.wait_async(1)
        for step, u in enumerate(arrays):
            equal(u.padded, np.pad(WHOLE + step, 1, "wrap")[3 * RANK :][:5])
    watched = [weakref.ref(u.padded) for u in arrays]
    del arrays, u, data
    assert not any(each() is not None for each in watched)


@pytest.mark.mpi_ranks(2)
def test_a_timeout_names_the_array_that_borrows_an_exchange(comm, monkeypatch):
    template = mw.Template(8, onto=comm)
    for _ in range(3):
        mw.zeros(template, shadow=1).reflect()
    u = mw.zeros(template, shadow=1)
    u.local = 1
    if RANK == 0:
        with monkeypatch.context() as patch, pytest.raises(TimeoutError, match="reflect of array 3 "):
            patch.setitem(vars(settings()), "timeout", 0.01)
            u.reflect()
    MPI.COMM_WORLD.Barrier()
    u.reflect()
    assert u.padded.sum() == 5

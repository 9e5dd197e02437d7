"""One binding serves all memory of a layout, and the cache that keeps them is bounded."""

import gc
import weakref
from types import SimpleNamespace

import numpy as np
import pytest
from mpi4py import MPI

import middleware as mw
from middleware.transfer import work
from middleware.transfer.cache import BASE_BYTES, MOST_ENTRIES, Cache, cache

SIZE = MPI.COMM_WORLD.size


class Owner:
    pass


def sized(nbytes):
    return lambda: SimpleNamespace(nbytes=nbytes)


def test_the_least_recently_used_make_room():
    table = Cache()
    first = table.get("first", sized(BASE_BYTES // 4))
    for key in range(10):
        table.get(key, sized(BASE_BYTES // 4))
        assert table.get("first", None) is first and table.nbytes <= BASE_BYTES
    assert list(table.entries) == [8, 9, "first"]


def test_a_value_beyond_the_bound_displaces_nothing_until_there_is_room():
    table, owner = Cache(), Owner()
    table.get("small", sized(8))
    table.get("large", sized(BASE_BYTES))
    assert list(table.entries) == ["small"]
    table.most_bytes += BASE_BYTES
    table.get("large", sized(BASE_BYTES), [owner])
    assert list(table.entries) == ["small", "large"]
    del owner
    assert list(table.entries) == ["small"]


@pytest.mark.mpi_ranks(1)
def test_an_array_makes_room_for_as_long_as_it_lives():
    gc.collect()
    before, u = cache.most_bytes, mw.zeros(1000)
    assert cache.most_bytes == before + 2 * u.padded.nbytes
    del u
    assert cache.most_bytes == before


def test_the_number_of_entries_is_bounded():
    table = Cache()
    for key in range(3 * MOST_ENTRIES):
        table.get(key, object)
        assert len(table.entries) <= MOST_ENTRIES
    assert table.nbytes == sum(entry.nbytes for entry in table.entries.values())


@pytest.fixture
def made(monkeypatch):
    """How many bindings and exchanges the test has made."""
    counts = {"Binding": 0, "Exchange": 0}
    for name in counts:

        def counting(*arguments, name=name, make=getattr(work, name)):  # noqa: B008
            counts[name] += 1
            return make(*arguments)

        monkeypatch.setattr(work, name, counting)
    for key in list(cache.entries):
        cache.forget(key)
    return counts


@pytest.mark.mpi_ranks(1, 2, 3)
def test_a_wall_that_changes_keeps_its_binding_and_exchange(made):
    u = mw.zeros((3 * SIZE, 4), shadow=1)
    for step in range(30):
        u.local = step
        u.reflect(periodic=(True, False), wall=[None, (step + 0.5, -step)])
        assert (u.padded == [step + 0.5, *[step] * 4, -step]).all()
    assert made == {"Binding": 1, "Exchange": 1}


@pytest.mark.mpi_ranks(1, 2, 3)
def test_arrays_of_one_layout_share_a_binding(made):
    for step in range(5):
        u = mw.zeros((3 * SIZE, 4), shadow=1)
        u.local = step
        u.reflect(periodic=True)
        assert (u.padded == step).all()
    assert made["Binding"] == 1


@pytest.mark.mpi_ranks(1, 2, 3)
def test_fresh_ndarrays_share_an_exchange_which_keeps_none_of_them(made):
    u, results = mw.zeros((3 * SIZE, 4)), []
    for step in range(5):
        u.local = step
        results.append(u.gather(root=None))
    assert [(each == step).all() for step, each in enumerate(results)] == [True] * 5
    assert made == {"Binding": 1, "Exchange": 1}
    last = weakref.ref(results.pop())
    assert last() is None


@pytest.mark.mpi_ranks(1, 2, 3)
def test_ndarrays_of_other_strides_or_dtypes_get_their_own_binding():
    u, whole = mw.zeros((3 * SIZE, 4)), np.arange(12.0 * SIZE).reshape(-1, 4)
    u.scatter(whole)
    for _ in range(2):
        wide = np.zeros((3 * SIZE, 8))
        for target in wide[:, :4], wide[:, ::2], wide[::-1, :4], np.zeros_like(whole, "f4", "F"):
            mw.gmove(target, u)
            np.testing.assert_array_equal(target, whole)


@pytest.mark.mpi_ranks(1, 2, 3)
def test_rounds_in_flight_together_each_keep_their_own_memory():
    u, cells = mw.zeros(4 * SIZE), [np.zeros(()) for _ in range(5)]
    u.local = 7
    for cell in cells:
        mw.gmove(cell, u[-1], async_id=0)
    mw.wait_async(0)
    assert cells == [7] * 5

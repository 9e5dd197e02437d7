import numpy as np
import pytest
from mpi4py import MPI

import middleware as mw
from middleware.requests.settings import settings
from support.assignments import numbered, random_keys
from support.halos import padded_with
from support.layouts import random_case
from support.memory import live_blocks

pytestmark = pytest.mark.mpi_ranks(2, 3, 4)
WORLD = MPI.COMM_WORLD
RANK, SIZE = WORLD.rank, WORLD.size


def blocking(target, source, mode):
    mw.gmove(target, source, mode=mode)


def asynchronous(target, source, mode):
    mw.gmove(target, source, 5, mode=mode)
    mw.wait_async(5)


def persistent(target, source, mode):
    with mw.gmove_init(target, source, mode=mode) as request:
        for _ in range(2):
            request.Start()
            request.Wait()


def adopted(case, nodes, whole, turn):
    """In C order, Fortran order, or backwards and with gaps."""
    data = np.empty(0, whole.dtype)
    if nodes.is_member:
        padded = padded_with(case, nodes.rank, whole, -1).astype(whole.dtype)
        data = np.array(padded, order="CFC"[turn % 3])
        if turn % 3 == 2:
            data = np.empty((*padded.shape, 2), whole.dtype)[::-1, ..., 0]
            data[...] = padded
    return mw.Array(case.template(nodes), case.shadow, data)


@pytest.mark.parametrize("mode", ["in", "out"])
@pytest.mark.parametrize("move", [blocking, asynchronous, persistent])
def test_random_sections_while_the_others_wait_in_mpi(mode, move):
    rng, nodes = np.random.default_rng(len(mode + move.__name__)), mw.Nodes()
    for turn in range(8):
        inside, anywhere = nodes[: int(rng.integers(1, SIZE))], nodes[int(rng.integers(SIZE)) :]
        sets = (inside, anywhere) if mode == "in" else (anywhere, inside)
        cases = [random_case(rng, each.size) for each in sets]
        wholes = [numbered(cases[0].shape), numbered(cases[1].shape, 1000).astype("fd"[turn % 2])]
        u, v = (adopted(*each, turn + RANK) for each in zip(cases, sets, wholes, strict=True))
        target, source = random_keys(rng, u.shape, v.shape)
        (v if mode == "in" else u).expose()
        with mw.task(inside) as member:
            if member:
                move(u[target], v[source], mode)
        WORLD.Barrier()
        mw.sync_memory()
        wholes[0][target] = wholes[1][source]
        if u.nodes.is_member:
            np.testing.assert_array_equal(u.padded, padded_with(cases[0], u.nodes.rank, wholes[0], -1))


def test_overlap_scalars_and_local_arrays():
    u, whole, mine = mw.zeros(4 * SIZE), numbered(4 * SIZE), np.zeros(4 * SIZE)
    u.scatter(whole)
    u.expose()
    u.expose()
    with mw.task(mw.Nodes()[:-1]) as member:
        if member:
            mw.gmove(u[:-4], u[2:-2], mode="in")
            mw.gmove(u[3:-1], u[:-4], mode="out")
            mw.gmove(u[-1], 0.5, mode="out")
            mw.gmove(mine, u[::-1], mode="in")
    mw.sync_all()
    whole[:-4] = whole[2:-2].copy()
    whole[3:-1] = whole[:-4].copy()
    whole[-1] = 0.5
    np.testing.assert_array_equal(u.gather(None), whole)
    np.testing.assert_array_equal(mine, whole[::-1] * member)


def test_async_moves_may_start_in_any_order():
    arrays = [mw.zeros(SIZE), mw.zeros(SIZE)]
    results = np.zeros((2, SIZE))
    for k, u in enumerate(arrays):
        u.local = k + 1
        u.expose()
    with mw.task(mw.Nodes()[1:]) as member:
        for k in ([0, 1] if RANK % 2 else [1, 0]) * member:
            mw.gmove(results[k], arrays[k], k, mode="in")
        mw.wait_async(0, 1)
    mw.sync_all()
    assert results.tolist() == [[1 * member] * SIZE, [2 * member] * SIZE]


@pytest.mark.mpi_ranks(2, 3)
def test_moves_of_the_same_arrays_enter_their_barrier_in_order():
    u, v = mw.zeros(SIZE), mw.zeros(SIZE)
    first, second = (mw.gmove_init(u, v, mode="in") for _ in range(2))
    held = mw.Grequest.Start()
    first.Start()
    if RANK == 0:  # as if the owner of some cells were slow
        first._pending.append(held)
    second.Start()
    for _ in range(20):
        WORLD.Barrier()
        assert not first.Test() and not second.Test()
    WORLD.Barrier()
    held.Complete()
    mw.Request.Waitall([first, second])


@pytest.mark.mpi_ranks(2)
def test_moves_between_ever_new_arrays_leave_nothing():
    def blocks_after(turns):
        for _ in range(turns):
            mw.gmove(mw.zeros(template), mw.zeros(template), mode="in")
        return live_blocks()

    template = mw.Template((SIZE,))
    # A leak shows in every stretch, and Python's and MPI's pools grow only now and then.
    assert np.diff([blocks_after(turns) for turns in (20, 300, 300, 300)]).min() < 150


def test_refusals_write_nothing():
    u, v = mw.zeros(SIZE), mw.zeros(SIZE)
    v.local = 1
    with mw.task(mw.Nodes()[0]) as member:
        for call, text in [
            (lambda: mw.gmove(u[0], v[1], mode="in"), r"call its expose\(\)"),
            (lambda: mw.gmove(u[1], v[0], mode="in"), "owners of its target"),
            (lambda: mw.gmove(u[0], v[1], mode="out"), "owners of its source"),
            (lambda: mw.gmove(u[0], v[0], mode="get"), "mode='get'"),
        ]:
            with pytest.raises(ValueError, match=text if member else "outside the task|mode='get'"):
                call()
    assert not u.local.any()
    mw.gmove(u, v, mode="in")
    assert u.local.all()


def test_check_mode_names_what_differs(monkeypatch):
    monkeypatch.setitem(vars(settings()), "check", True)
    u = mw.zeros(SIZE)
    with pytest.raises(ValueError, match="differ in mode"):
        blocking(u, 1, "in" if RANK else "out")
    asynchronous(u, 2, "out")
    assert u.local == 2

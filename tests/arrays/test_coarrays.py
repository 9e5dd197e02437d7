import gc
import shutil
import weakref
from dataclasses import replace

import numpy as np
import pytest
from mpi4py import MPI

import middleware as mw
from middleware.context import footprints, segments, subsets, window_pool
from middleware.requests import diagnosis
from middleware.requests.engine import engine
from middleware.requests.settings import settings
from support.assignments import numbered, random_keys

pytestmark = pytest.mark.mpi_ranks(1, 2, 4)
WORLD = MPI.COMM_WORLD
RANK, SIZE = WORLD.rank, WORLD.size
LEFT, RIGHT = (RANK - 1) % SIZE, (RANK + 1) % SIZE


@pytest.fixture(params=["mapped", "window"])
def transport(request, monkeypatch):
    chosen = replace(settings(), shared_memory=request.param == "mapped")
    monkeypatch.setattr(segments, "settings", lambda: chosen)


@pytest.mark.parametrize("dtype", ["f8", "i1", "c16"])
def test_put_and_get_index_as_numpy_does(transport, dtype, monkeypatch):
    rng = np.random.default_rng(0)
    if dtype == "c16":
        monkeypatch.setattr(footprints, "MOST_PER_CALL", 40)
    for shape in [(11,), (4, 5, 3)]:
        a = mw.Coarray(shape, dtype)
        assert not a.local.any()
        model = numbered((SIZE, *shape)).astype(int).astype(dtype)
        a.local = model[RANK]
        for shift in rng.integers(SIZE, size=10).tolist():
            target, source = random_keys(rng, shape, shape)
            mw.sync_all()
            got = a[(RANK + shift) % SIZE][source]
            np.testing.assert_array_equal(got, np.roll(model, -shift, 0)[RANK][source], strict=True)
            mw.sync_all()
            a[RIGHT][target] = got
            before = model.copy()
            for rank in range(SIZE):
                model[(rank + 1) % SIZE][target] = before[(rank + shift) % SIZE][source]
            mw.sync_all()
            np.testing.assert_array_equal(a.local, model[RANK])


def test_scalars_records_empty_and_large_coarrays(transport):
    one, empty, large = mw.Coarray(), mw.Coarray((0, 3)), mw.Coarray((300, 400))
    records = mw.Coarray(2, [("id", "i2"), ("name", "U3")])
    one[RIGHT][...] = RANK
    empty[RIGHT][:] = 1
    records[RIGHT][-1] = (RANK, "abc")
    large[RIGHT][::-1, 1:] = numbered((300, 399))
    mw.sync_all()
    assert (one.local, one[RIGHT][()], empty[LEFT][...].shape) == (LEFT, RANK, (0, 3))
    assert records[RIGHT][1].item() == (RANK, "abc")
    np.testing.assert_array_equal(large[LEFT][:, 1:], numbered((300, 399))[::-1])
    assert not large.local[:, 0].any()


@pytest.mark.parametrize("dtype", ["i4", "u4", "i8", "u8"])
def test_atomics(transport, dtype):
    a, limits = mw.Coarray((2, 3), dtype), np.iinfo(dtype)
    tickets = [a[0].atomic_add(1, (1, 2)) for _ in range(15)]
    assert sorted(np.ravel(WORLD.allgather(tickets))) == list(range(15 * SIZE))
    extreme = limits.min or limits.max
    a[RIGHT].atomic_define(extreme, (0, 1))
    while a[RANK].atomic_ref((0, 1)) != extreme:
        pass
    mw.sync_all()
    assert a.local.tolist() == [[0, extreme, 0], [0, 0, 0 if RANK else 15 * SIZE]]
    with pytest.raises(ValueError, match="does not fit"):
        a[0].atomic_define(limits.max + 1, (0, 0))


def test_a_lock_guards_a_counter(transport):
    lock, counter = mw.Coarray(dtype=int), mw.Coarray(dtype=int)
    for _ in range(15):
        with lock[-1].locked():
            seen = counter[0][()]
            mw.sync_memory()
            counter[0][()] = seen + 1
    mw.sync_all()
    assert counter[0][()] == 15 * SIZE


def test_the_three_lock_errors(transport):
    locks = mw.Coarray(3, np.int32)[0]

    def refusal(call, text):
        with pytest.raises(MPI.Exception, match=text) as caught:
            call()
        return caught.value.Get_error_class()

    assert refusal(lambda: locks.unlock(1), "is not locked") == MPI.ERR_RMA_SYNC
    mw.sync_all()
    if RANK == 0:
        assert locks.lock(1, blocking=False)
        assert refusal(lambda: locks.lock(-2), "already held") == MPI.ERR_RMA_CONFLICT
    mw.sync_all()
    if RANK:
        assert not locks.lock(1, blocking=False)
        assert refusal(lambda: locks.unlock(1), "another image") == MPI.ERR_ACCESS


def test_sync_images_pairs_the_calls(transport):
    a = mw.Coarray(dtype=int)
    mw.sync_images([])
    mw.sync_images(RANK)
    for step in range(1, 6):
        a[RIGHT][()] = step
        mw.sync_images({LEFT, RIGHT})
        assert a.local == step
        mw.sync_images(mw.Nodes())


def test_posts_accumulate_and_unmatched_ones_are_kept(transport):
    a = mw.Coarray(dtype=int)
    a[RIGHT][()] = 5
    for tag in (1, 2**40, 1, 3):
        mw.post(RIGHT, tag)
    mw.sync_images({LEFT, RIGHT})
    assert mw.wait(LEFT, 3) == (LEFT, 3)
    assert a.local == 5
    assert [mw.wait(), mw.wait(LEFT), mw.wait(tag=1)] == [(LEFT, 1), (LEFT, 2**40), (LEFT, 1)]
    mw.post(RANK)
    assert mw.wait(RANK, 0) == (RANK, 0)
    mw.sync_all()


@pytest.mark.mpi_ranks(4)
def test_tasks_number_their_own_images(transport):
    nodes = mw.Nodes((2, 2))
    with mw.task(nodes[:, "*"]):
        a, other = mw.Coarray(dtype=int), 1 - RANK // 2
        a[other][()] = RANK
        mw.sync_images(other)
        assert a.local == RANK ^ 2
        mw.post(RANK ^ 1, 4, on=nodes)
        assert mw.wait() == (None, 4)
        with pytest.raises(ValueError, match="are executing"):
            mw.Coarray(nodes=nodes)
    mw.sync_all()


@pytest.mark.mpi_ranks(2)
def test_waits_time_out_and_say_why(monkeypatch):
    nodes, lock = mw.Nodes(comm=WORLD.Dup()), mw.Coarray(dtype=int)[0]
    if RANK == 1:
        lock.lock()
    mw.sync_all()
    if RANK == 0:
        with monkeypatch.context() as patch:
            patch.setattr(diagnosis, "settings", lambda: replace(settings(), timeout=0.01))
            for call, text in [
                (lock.lock, "lock on image 0 of coarray .* waiting for its holder"),
                (lambda: mw.wait(nodes[1], 9), "post with tag 9 waiting for rank 1"),
                (lambda: mw.sync_images(1, on=nodes), "sync_images waiting for rank 1"),
            ]:
                with pytest.raises(TimeoutError, match=text):
                    call()
    mw.sync_all()
    if RANK < 2:
        mw.sync_images(1 - RANK, on=nodes)


def test_dropped_coarrays_make_room_and_kept_ones_meet_a_limit(transport, monkeypatch):
    gc.collect()
    kept = [mw.Coarray(1)]
    most = WORLD.allreduce(len(engine.window_slots), MPI.MAX) + 2
    monkeypatch.setattr(window_pool, "MOST_WINDOWS", most)
    views = [mw.Coarray(3).local for _ in range(5)]
    with pytest.raises(MPI.Exception, match=f"has {most} coarrays"):
        for _ in range(3):
            kept.append(mw.Coarray(1))
    kept[0].free()
    kept.append(mw.Coarray(1))
    assert not np.any([*views, kept[0].local.repeat(3)])
    with pytest.raises(MPI.Exception, match="has been freed"):
        kept[0][0][0]


@pytest.mark.mpi_ranks(2, 4)
def test_a_window_goes_once_all_have_dropped_it_whichever_communicator_makes_the_next(transport):
    def exposed(comm):
        u = mw.zeros(mw.Template((comm.size,), onto=comm))
        u.local = 7
        u.expose()
        return u

    pair = WORLD.Split(RANK // 2)
    u = exposed(pair)
    memory = weakref.ref(u.padded)
    pair.Free()
    if RANK % 2:
        del u
    gc.collect()
    mw.Coarray()
    assert memory() is not None
    if not RANK % 2:
        with mw.task(u.nodes[0]):
            mw.gmove(cells := np.zeros(2), u, mode="in")
        assert (cells == 7).all()
        del u
    gc.collect()
    mw.Coarray()
    assert memory() is None


@pytest.mark.mpi_ranks(4)
def test_one_rank_in_too_many_subsets_makes_all_members_raise(comm, monkeypatch):
    monkeypatch.setattr(subsets, "MOST_SUBCOMMS", 1)
    nodes = mw.Nodes(comm=comm)
    if RANK < 2:
        mw.Coarray(nodes=nodes[:2])
    if RANK:
        with pytest.raises(MPI.Exception, match="rank 1 is in 1 different subsets"):
            mw.Coarray(nodes=nodes[1:])
    if RANK > 1:
        mw.Coarray(nodes=nodes[2:])


@pytest.mark.mpi_ranks(2)
def test_memory_dropped_on_one_image_stays_within_reach(transport):
    a = mw.Coarray(100_000)
    a.local = RANK
    if RANK:
        del a
    mw.Coarray(100_000).local = 7
    if not RANK:
        assert (a[1][:] == 1).all()
    mw.sync_all()


@pytest.mark.mpi_ranks(2)
def test_a_coarray_larger_than_shared_memory_uses_a_window(monkeypatch):
    monkeypatch.setattr(segments, "settings", lambda: replace(settings(), shared_memory=True))
    if WORLD.allgather(MPI.Get_processor_name()) != [MPI.Get_processor_name()] * SIZE:
        pytest.skip("the ranks are on different hosts")
    usage = shutil.disk_usage("/")._replace(free=1 << 16)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    with pytest.warns(RuntimeWarning, match="cannot hold a coarray"):
        a = mw.Coarray(1 << 16)
    a[RIGHT][-1] = 3
    mw.sync_all()
    assert a.local[-1] == 3


def test_bad_arguments(transport):
    a = mw.Coarray((2, 3))
    for call, error, text in [
        (lambda: a[SIZE], IndexError, "image"),
        (lambda: a[0, 1], TypeError, r"a\[image\]\[key\]"),
        (lambda: a.__setitem__(0, 1), TypeError, "name the image"),
        (lambda: a[RIGHT][2], IndexError, "out of bounds"),
        (lambda: a[RIGHT][[0, 1]], TypeError, "not supported"),
        (lambda: a[RIGHT].__setitem__(0, [1, 2]), ValueError, "broadcast"),
        (lambda: a[0].atomic_ref((0, 0)), TypeError, "64-bit integers"),
        (lambda: mw.Coarray(2, int)[0].lock(), IndexError, "not one cell"),
        (lambda: mw.Coarray(2, object if RANK == 0 else int), TypeError, "references"),
        (lambda: mw.sync_images([0, 0]), ValueError, "twice"),
        (lambda: mw.post(0, -1), ValueError, "tag"),
        (lambda: mw.wait(SIZE), IndexError, "node"),
    ]:
        with pytest.raises(error, match=text):
            call()
    assert not a.local.any()
    if SIZE > 1:
        with pytest.raises(ValueError, match="differ in shape"):
            mw.Coarray(RANK + 1)


def test_nodes_of_another_communicator_are_numbered_in_it():
    backwards = MPI.COMM_WORLD.Split(0, -RANK)
    nodes = mw.Nodes(comm=backwards)
    mw.post(nodes[nodes.rank - 1], 6)
    sender = (nodes.rank + 1) % nodes.size
    assert mw.wait(nodes[sender]) == (sender, 6)
    backwards.Free()


@pytest.mark.mpi_ranks(1, 2, 4)
def test_images_by_their_place_in_the_grid():
    nodes = mw.Nodes((-1, -1))[::-1, :]
    c = mw.Coarray(2, int, nodes)
    c.local = nodes.coords
    mw.sync_all()
    for i, j in np.ndindex(nodes.shape):
        for image in c[i, j], c[i - nodes.shape[0], j], c[nodes[i, j]], c[i * nodes.shape[1] + j]:
            assert image[...].tolist() == [i, j]
    with pytest.raises(IndexError, match="a coordinate of image 9 is out of range"):
        c[0, 9]
    with pytest.raises(TypeError, match="an integer for each axis"):
        c[0, 0, 0]
    with pytest.raises(ValueError, match="pass exactly one node"):
        c[nodes[:0]]
    mw.sync_all()

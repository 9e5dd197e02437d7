"""Shadows that are lists of rows, against a serial NumPy model."""

import gc
import pickle
import tracemalloc
import weakref

import numpy as np
import pytest
from mpi4py import MPI

import middleware as mw
from middleware.arrays.ghost_lists import SHORTEST_RUN, as_rows
from middleware.requests.settings import settings
from support.derivatives import check
from support.ghosts import Mesh

pytestmark = pytest.mark.mpi_ranks(1, 2, 3, 4)
WORLD = MPI.COMM_WORLD
RANK, SIZE = WORLD.rank, WORLD.size
LAST = SIZE - 1
equal = np.testing.assert_array_equal
NUMBERS = ["f8", "f4", "i1", "u2", "i4", "i8", "c16", "f2", "g", ">f8", "m8[s]"]


def array_on(mesh, rng, dtype=float):
    """In C order, in Fortran order, or with gaps and backwards; each rank has its own way."""
    way = rng.integers(3, size=SIZE)[RANK]
    if way < 2:
        return mw.zeros(mesh.template, dtype, mesh.ghosts, "CF"[way])
    room = np.zeros((2 * len(mesh.held()), *mesh.template.shape[1:]), dtype)
    return mw.Array(mesh.template, mesh.ghosts, room[::-2])


@pytest.mark.parametrize("seed", range(4))
def test_any_lists_are_reflected_and_reduced(seed):
    rng = np.random.default_rng(seed)
    for _ in range(12):
        mesh = Mesh.random(rng)
        for dtype in rng.choice(NUMBERS, 2):
            x = array_on(mesh, rng, dtype)
            equal(x.indices(padded=True)[0].ravel(), mesh.held())
            assert x.shadow is mesh.ghosts and x.local.shape == mesh.template.local_shape
            for _ in range(2):  # the second time is a replay
                for call, model in (x.reflect, mesh.reflected), (x.reduce_shadow, mesh.reduced):
                    x.padded = (blocks := mesh.blocks(rng, dtype))[RANK]
                    call()
                    equal(x.padded, model(blocks))


@pytest.mark.parametrize("dtype", ["?", "S3", "U5", "M8[ns]", "i2,f8", "S17", "S300"])
def test_cells_of_any_type_are_reflected(dtype):
    rng = np.random.default_rng(5)
    for _ in range(5):
        mesh = Mesh.random(rng)
        x = mw.zeros(mesh.template, dtype, mesh.ghosts)
        x.padded = (blocks := mesh.blocks(rng, dtype))[RANK]
        x.reflect()
        equal(x.padded, mesh.reflected(blocks))


@pytest.mark.parametrize("checks", [False, True])
@pytest.mark.parametrize("operation", ["reflect", "reduce_shadow"])
def test_several_arrays_go_together_in_every_form_of_call(operation, checks, monkeypatch):
    monkeypatch.setitem(vars(settings()), "check", checks)
    rng = np.random.default_rng(6)
    for _ in range(4):
        mesh, other = Mesh.random(rng, (3,)), Mesh.random(rng)
        flat = Mesh(mesh.template.align(mesh.template.shape[0]), mesh.owners, mesh.lists, mesh.ghosts)
        meshes = [mesh, flat, other]
        arrays = [array_on(each, rng, dtype) for each, dtype in zip(meshes, "dif", strict=True)]
        regular = mw.zeros(4 * SIZE, shadow=1, periodic=True)
        with getattr(mw, f"{operation}_init")(*arrays, regular) as request:
            for form in range(3):
                given = [each.blocks(rng, x.dtype) for each, x in zip(meshes, arrays, strict=True)]
                for x, blocks in zip(arrays, given, strict=True):
                    x.padded = blocks[RANK]
                regular.padded, regular.local = 1, 2
                if form == 2:
                    request.Start()
                    request.Wait()
                else:
                    getattr(mw, operation)(*arrays, regular, async_id=7 if form else None)
                    mw.wait_async(7)
                for each, x, blocks in zip(meshes, arrays, given, strict=True):
                    equal(x.padded, (each.reflected if operation == "reflect" else each.reduced)(blocks))
                equal(regular.padded[:2], [2, 2] if operation == "reflect" else [1, 3])


def test_sums_are_made_in_a_fixed_order():
    rng, rows = np.random.default_rng(7), mw.Template(3 * SIZE)
    lists = rng.integers(0, 3 * SIZE, (SIZE, 500))
    terms = np.ldexp(rng.standard_normal(lists.shape), rng.integers(-30, 30, lists.shape))
    x = mw.zeros(rows, shadow=mw.Ghosts(rows, lists[RANK]))
    expected = np.zeros(3 * SIZE)
    for rank in sorted(range(SIZE), key=lambda rank: rank == RANK):  # the others' first, each as listed
        np.add.at(expected, lists[rank], terms[rank])
    for _ in range(5):
        x.padded = np.r_[0, 0, 0, terms[RANK]]
        x.reduce_shadow()
        equal(x.local, expected[x.indices()])


def test_local_index_finds_owned_rows_and_first_ghosts():
    rng = np.random.default_rng(8)
    for _ in range(25):
        mesh = Mesh.random(rng)
        held = mesh.held()
        wanted = np.random.default_rng(0).permutation(np.r_[held, held]).reshape(2, -1)
        first = np.vectorize(held.tolist().index, otypes=[int])(wanted)
        equal(mesh.ghosts.local_index(wanted), first, strict=True)
        if len(held):
            assert type(place := mesh.ghosts.local_index(held[-1])) is int and held[place] == held[-1]
        for missing in np.setdiff1d(np.arange(len(mesh.owners)), held)[:2]:
            with pytest.raises(
                ValueError, match=rf"global_rows\[{len(held)}\] is {missing}, which this rank"
            ):
                mesh.ghosts.local_index(np.r_[held, missing])
    with pytest.raises(IndexError, match="global_rows is -1, out of range"):
        mesh.ghosts.local_index(-1)


@pytest.mark.parametrize("nothing", [[], (), np.array([]), np.empty((0, 3), "U1"), range(0)], ids=repr)
def test_a_rank_may_own_nothing_and_others_need_nothing(nothing):
    rows = mw.Template(5, [mw.GBlock([5] + [0] * LAST)])
    x = mw.zeros(rows, shadow=mw.Ghosts(rows, np.array([4, 0, 4], ">u8") if RANK == LAST else nothing))
    x.local = x.indices()[0] + 1
    x.reflect()
    equal(x.padded[len(x.local) :], [5, 1, 5] * (RANK == LAST))


def test_ghosts_serve_subsets_replicas_and_offsets():
    nodes = mw.Nodes()
    for template in [
        mw.Template(9, onto=nodes[SIZE // 2 :]),
        mw.Template(9, "*"),
        mw.Template((9, 4), onto=nodes.reshape(-1, -1)).align(9),
        mw.Template(14, [mw.Cyclic(2)]).align(9, offset=3),
        mw.Template(14).align(9, offset=4),
        mw.Template(8).stagger(0),
    ]:
        ghosts = mw.Ghosts(template, needed := [8, 0, 3, 4, RANK])
        x = mw.zeros(template, shadow=ghosts)
        x.local = x.indices()[0]
        x.reflect()
        equal(x.padded[len(x.local) :], needed * template.nodes.is_member)
        equal(x.padded, x.indices(padded=True)[0])


def test_other_calls_see_only_the_owned_rows(tmp_path):
    mesh, path = Mesh.random(rng := np.random.default_rng(3), (3,)), WORLD.bcast(tmp_path / "x.npy")
    x, y = array_on(mesh, rng), array_on(mesh, rng)
    x.padded = (blocks := mesh.blocks(rng))[RANK]
    whole = mesh.whole(blocks)
    equal(x.gather(None), whole)
    assert x.sum() == whole.sum()
    mw.gmove(y, x[::-1])
    y.save(path)
    x.load(path)
    equal(x.padded, np.r_[whole[::-1][mesh.owners == RANK], blocks[RANK][len(x.local) :]])
    WORLD.Barrier()


@pytest.mark.parametrize("async_id", [None, 3])
@pytest.mark.parametrize("operation", ["reflect", "reduce_shadow"])
def test_adjoints_and_tangents(operation, async_id):
    def program(calls, x):
        getattr(calls, operation)(x, async_id=async_id)
        mw.wait_async(3)

    rng = np.random.default_rng(9)
    for seed in range(8):
        check(program, [array_on(Mesh.random(rng), rng, rng.choice(["f8", "f4", "c16"]))], seed)


@pytest.mark.parametrize(
    ("needed", "kind", "message"),
    [
        ([1, 2, 12], IndexError, r"needed\[2\] is 12, out of range; pass 0 to 11"),
        ([3, -1], IndexError, r"needed\[1\] is -1"),
        (np.array([0, 2**64 - 1], np.uint64), IndexError, rf"needed\[1\] is {2**64 - 1}"),
        ([1, 2.5], TypeError, r"needed\[1\] is 2.5"),
        ([1, None], TypeError, r"needed\[1\] is None"),
        ([1, 2**70], TypeError, rf"needed\[1\] is {2**70}"),
        ([True, False], TypeError, "np.flatnonzero"),
        ([1, 2**63], TypeError, rf"needed\[1\] is {2**63}"),
        (np.array([1, 2.5]), TypeError, r"needed\[1\] is 2.5"),
        (np.array(["1"]), TypeError, r"needed\[0\] is '1'"),
        ({1, 2}, TypeError, r"needed is of type set; .* sorted\(needed\)"),
        ([[1, 2]], ValueError, r"needed has shape \(1, 2\)"),
        ([[1], [1, 2]], ValueError, "needed is no array of integers"),
        (3, ValueError, r"needed has shape \(\)"),
    ],
    ids=lambda value: "" if isinstance(value, type) else repr(value)[:20],
)
def test_a_bad_list_on_one_rank_raises_on_all(needed, kind, message):
    rows = mw.Template(12)
    with pytest.raises(kind, match=message):
        mw.Ghosts(rows, needed if RANK == LAST else [11, 0])
    x = mw.zeros(rows, shadow=mw.Ghosts(rows, [np.uint64(5), np.int64(5)]))
    x.local = x.indices()[0]
    x.reflect()
    assert x.padded[len(x.local) :].tolist() == [5, 5]


def test_what_ghosts_do_not_have_is_refused():
    rows = mw.Template((12, 2))
    x = mw.zeros(rows, shadow=(ghosts := mw.Ghosts(rows, [0])))
    for options in {"periodic": True}, {"wall": 0}, {"wall": [None, mw.Neumann()]}, {"width": 1}:
        with pytest.raises(ValueError, match="is a list of ghosts"):
            x.reflect(**options)
    with pytest.raises(ValueError, match="ghosts lie in no slabs"):
        mw.partitioned_reflect_init(x, 2)
    with pytest.raises(ValueError, match="only its mesh tells"):
        x.boundary()
    with pytest.raises(ValueError, match="has no ends"):
        mw.zeros(rows, shadow=ghosts, periodic=True)
    with pytest.raises(ValueError, match="was made for other rows"):
        mw.zeros((13, 2), shadow=ghosts)
    with pytest.raises(TypeError, match="has its template already"):
        mw.Array.from_local(x.padded, ghosts)
    with pytest.raises(TypeError, match="template is of type tuple"):
        mw.Ghosts((12, 2), [0])
    with pytest.raises(TypeError, match="cannot be copied"):
        pickle.dumps(ghosts)


@pytest.mark.mpi_ranks(2, 3)
def test_ranks_that_differ_all_raise():
    rows = mw.Template(12)
    with pytest.raises(ValueError, match="splits more than its first axis"):
        mw.Ghosts(mw.Template((12, 12), ["*", "block"]), [0])
    with pytest.raises(ValueError, match="ranks differ in template"):
        mw.Ghosts(mw.Template(13) if RANK else rows, [0, 11])
    both = mw.Ghosts(rows, [0]), mw.Ghosts(rows, [1])
    with pytest.raises(ValueError, match=r"ranks differ in shadow: 'Ghosts \d+' on rank 0"):
        mw.zeros(rows, shadow=both[RANK > 0])


@pytest.mark.mpi_ranks(2, 3)
def test_a_wait_that_stands_still_names_the_array_and_the_owner(monkeypatch):
    rows = mw.Template(4 * SIZE)
    x = mw.zeros(rows, shadow=mw.Ghosts(rows, [4 * SIZE - 1, 4 * SIZE - 3] if RANK == 0 else []))
    x.local = x.indices()[0]
    if RANK == 0:
        monkeypatch.setitem(vars(settings()), "timeout", 0.05)
        with pytest.raises(TimeoutError, match=rf"reflect of array \d+ .* waiting for rank {LAST}"):
            x.reflect()
        monkeypatch.undo()
    WORLD.Barrier()
    x.reflect()
    equal(x.padded, x.indices(padded=True)[0])


@pytest.mark.mpi_ranks(2)
def test_lists_take_at_most_16_bytes_an_index_and_go_with_their_arrays():
    rows, count = mw.Template(400_000), 100_000
    needed = np.random.default_rng(RANK).permutation(200_000)[:count] + 200_000 * (1 - RANK)
    mw.Ghosts(rows, needed[:9])
    tracemalloc.start()
    ghosts = mw.Ghosts(rows, needed)
    kept, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert 4 * count < kept <= 16 * count
    x = mw.zeros(rows, shadow=ghosts)
    x.reflect()
    lists = weakref.ref(ghosts._lists)
    del ghosts
    x.reduce_shadow()
    del x
    gc.collect()
    assert lists() is None


@pytest.mark.mpi_ranks(1)
def test_every_long_stretch_of_consecutive_rows_is_a_run():
    rng = np.random.default_rng(10)
    assert as_rows(np.arange(3, 9, dtype=np.int32)) == range(3, 9)
    for _ in range(50):
        lengths = rng.integers(1, 2 * SHORTEST_RUN, rng.integers(2, 8))
        rows = np.concatenate([100 * k + np.arange(length) for k, length in enumerate(lengths)])
        runs = [[stop - length, length] for stop, length in zip(lengths.cumsum(), lengths, strict=True)]
        assert as_rows(rows.astype(np.int32)).runs.tolist() == [run for run in runs if run[1] >= SHORTEST_RUN]


@pytest.mark.parametrize("length", [3, 2**62, 2**63 - 1])
def test_a_cyclic_run_may_be_far_longer_than_the_axis(length):
    rows, needed = mw.Template(5, [mw.Cyclic(length)]), np.array([4, 0, 3])
    x = mw.zeros(rows, int, shadow=mw.Ghosts(rows, needed))
    x.local = x.indices()[0]
    x.reflect()
    equal(x.padded[-3:], needed)
    equal(x.take((needed,)), needed)
    equal(x.owner((needed,)), needed // length % SIZE)

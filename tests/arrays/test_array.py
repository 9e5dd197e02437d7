import copy
import gc
import weakref

import numpy as np
import pytest
from mpi4py import MPI

import middleware as mw
from middleware.arrays import mistaken_attributes
from support.layouts import random_case

WORLD = MPI.COMM_WORLD
LAST = WORLD.size - 1
pytestmark = pytest.mark.mpi_ranks(1, 2, 4)


def test_a_shape_is_split_as_by_array_split():
    u = mw.zeros((7, 3), "f4", shadow=[(1, 2), 0], order="F")
    rows = np.array_split(np.arange(7), WORLD.size)[WORLD.rank]
    assert [index.tolist() for index in u.indices()] == [rows[:, None].tolist(), [[0, 1, 2]]]
    assert (u.shape, u.dtype, u.shadow, u.dist) == ((7, 3), "f4", ((1, 2), (0, 0)), ("balanced", "*"))
    assert type(u.padded) is np.ndarray and u.padded.flags.f_contiguous
    assert (u.padded.shape, u.local.shape) == ((len(rows) + 3, 3), (len(rows), 3))
    assert u.template == mw.Template((7, 3))


def test_local_and_padded_write_into_the_adopted_array():
    data = np.zeros(4)
    u = mw.Array(2 * WORLD.size, 1, data)
    u.local = [1, 2]
    u.local += 1
    u.padded *= 2
    assert u.padded is data and data.tolist() == [0, 4, 6, 0]


def test_an_array_that_is_not_split_is_whole_on_every_rank():
    u = mw.zeros(mw.Template(3, "*"), shadow=1)
    u.local = [1, 2, 3]
    u.reflect(periodic=True)
    assert (u.padded.tolist(), u.owner(0)) == ([3, 1, 2, 3, 1], WORLD.rank)


def test_an_array_with_no_cells():
    u = mw.zeros((0, 3), shadow=1)
    u.reflect(periodic=True, wall=1)
    assert (u.local.size, u.padded.any(), u.boundary()) == (0, False, [])


def test_queries_agree_with_each_other():
    rng = np.random.default_rng(4)
    for _ in range(15):
        case = random_case(rng, WORLD.size)
        u = mw.zeros(case.template(mw.Nodes()), shadow=case.shadow)
        owned = case.owned(WORLD.rank)
        assert [index.ravel().tolist() for index in u.indices()] == [index.tolist() for index in owned]
        for local in np.ndindex(u.local_shape):
            index = u.global_index(local)
            assert index == tuple(along[i] for along, i in zip(owned, local, strict=True))
            assert (u.owner(index), u.local_index(index)) == (WORLD.rank, local)
    with pytest.raises(IndexError, match="out of range"):
        u.owner(u.shape)


@pytest.mark.mpi_ranks(4)
def test_neighbours_pass_over_empty_ranks():
    template, none = mw.Template(3, mw.GBlock((2, 0, 1, 0))), MPI.PROC_NULL
    assert template.neighbors(0) == [(none, 2), (none, none), (0, none), (none, none)][WORLD.rank]
    assert template.neighbors(0, True) == [(2, 2), (none, none), (0, 0), (none, none)][WORLD.rank]
    assert [template.owner(i) for i in (0, 1, -1)] == [0, 0, 2]


@pytest.mark.mpi_ranks(4)
def test_repr_shows_the_layout():
    template = mw.Template((8, 6), ("block", mw.Cyclic(2)))
    assert repr(template) == "Template((8, 6), dist=(Block(4), Cyclic(2)), onto=Nodes((2, 2)))"
    assert repr(mw.zeros(template.align(5, axes=0, offset=3), "i4", 1)) == (
        "Array((5,), dtype=int32, shadow=((1, 1),), dist=(Block(4),), onto=Nodes((2, 2)), "
        "node_axes=(0,), offset=(3,), within=(8,))"
    )


def test_runs_within_a_full_shadow_have_no_local_view():
    u = mw.zeros(mw.Template(20, mw.Cyclic(2)), shadow="full")
    with pytest.raises(ValueError, match="indices"):
        u.local = 1


def read_only(shape):
    data = np.zeros(shape)
    data.flags.writeable = False
    return data


@pytest.mark.parametrize(
    ("error", "words", "make"),
    [
        (ValueError, "shape", lambda shape: np.zeros(shape + 1)),
        (ValueError, "read-only", read_only),
        (
            ValueError,
            "share memory",
            lambda shape: np.lib.stride_tricks.as_strided(np.zeros(1), (shape,), (0,)),
        ),
        (ValueError, "overwrite .'f1'. too", lambda shape: np.zeros(shape, "f8,f8,f8")[["f0", "f2"]]),
        (TypeError, "references", lambda shape: np.zeros(shape, object)),
        (TypeError, "references", lambda shape: np.zeros(shape, "f8,O")),
        (TypeError, "references", lambda shape: np.zeros(shape, "T")),
        (TypeError, "list", lambda shape: [0.0] * shape),
    ],
)
def test_bad_data_on_one_rank_raises_on_all(error, words, make):
    data = make(4) if WORLD.rank == LAST else np.zeros(4)
    with pytest.raises(error, match=words):
        mw.Array(2 * WORLD.size, 1, data)
    u = mw.Array(2 * WORLD.size, 1, np.full(4, WORLD.rank))
    u.reflect(periodic=True)
    assert u.padded[0] == (WORLD.rank - 1) % WORLD.size


@pytest.mark.mpi_ranks(2, 4)
@pytest.mark.parametrize("odd", [{"shape": 9}, {"dtype": "i8"}, {"dist": "cyclic"}, {"shadow": "full"}])
def test_ranks_that_differ_all_raise(odd):
    mine = {"shape": 8, "dtype": "f8", "dist": "block", "shadow": 0} | (odd if WORLD.rank == LAST else {})
    with pytest.raises(ValueError, match=f"differ in .*{next(iter(odd))}.*rank {LAST}"):
        mw.zeros(mw.Template(mine["shape"], mine["dist"]), mine["dtype"], mine["shadow"])


@pytest.mark.parametrize("bad", [{"dtype": object}, {"dtype": "3f8"}, {"order": "K"}, {"shadow": -1}])
def test_bad_arguments_raise_without_the_other_ranks(bad):
    if WORLD.rank == 0:
        with pytest.raises((TypeError, ValueError), match=next(iter(bad))):
            mw.Array(8, **bad)


def test_an_array_is_not_mistaken_for_an_ndarray():
    u = mw.zeros(4)
    for misuse in np.asarray, copy.deepcopy:
        with pytest.raises(TypeError, match="Array"):
            misuse(u)


def test_dropping_an_array_frees_its_memory_at_once():
    gc.disable()
    try:
        u = mw.zeros((8, 8), shadow=1)
        u.reflect(periodic=True)
        u.reduce_shadow(async_id=0)
        mw.wait_async(0)
        memory = weakref.ref(u.padded)
        del u
        assert memory() is None
    finally:
        gc.enable()


def test_from_local_works_out_uneven_blocks():
    padded = np.full((WORLD.rank + 2, 5), WORLD.rank)
    u = mw.Array.from_local(padded, 1)
    assert (u.shape, u.dist) == ((sum(range(WORLD.size)), 3), (mw.GBlock(range(WORLD.size)), "*"))
    u.reflect()
    assert u.padded is padded
    assert (padded[-1, 1:-1] == WORLD.rank + (0 < WORLD.rank < LAST)).all()


def test_from_local_on_a_cartcomm():
    cart = WORLD.Create_cart(MPI.Compute_dims(WORLD.size, 2), periods=(True, True), reorder=True)
    u = mw.Array.from_local(np.full((cart.coords[0] + 3, 4), cart.rank), 1, cart)
    u.reflect(periodic=True)
    assert (u.nodes.comm, u.nodes.coords) == (cart, tuple(cart.coords))
    assert (u.padded[0, 1], u.padded[-1, 1]) == cart.Shift(0, 1) == u.neighbors(0, periodic=True)
    assert (u.padded[1, 0], u.padded[1, -1]) == cart.Shift(1, 1)
    cart.Free()


@pytest.mark.mpi_ranks(2, 4)
@pytest.mark.parametrize(
    ("odd", "words"), [((4, 5), "no grid"), ((1, 4), "too small"), ((4,), "number of axes")]
)
def test_from_local_refuses_blocks_that_do_not_fit_together(odd, words):
    with pytest.raises(ValueError, match=words):
        mw.Array.from_local(np.zeros(odd if WORLD.rank == LAST else (4, 4)), 1)


def test_a_newcomers_mistakes_name_their_fix():
    u = mw.zeros((8, 6), shadow=1)
    for error, fix, mistake in [
        (TypeError, r"has sum\(\), min\(\) and max\(\)", lambda: mw.reduction(u, "max")),
        (TypeError, "periodic=", lambda: u.reflect((True, False))),
        (TypeError, "onto=", lambda: mw.Template((8, 6), u.nodes)),
        (TypeError, "a tuple with an array per axis", lambda: u.owner(np.zeros((2, 5), int))),
        (ValueError, "scatter", lambda: setattr(u, "local", np.ones((9, 6)))),
        (FileNotFoundError, "there is no folder 'no/such'", lambda: u.save("no/such/u.npy")),
    ]:
        with pytest.raises(error, match=fix):
            mistake()


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("option", ["periodic", "wall"])
def test_an_option_set_as_an_attribute_is_kept_and_warned_of(option, caplog):
    mistaken_attributes._warn_once.cache_clear()
    u, other = mw.zeros(8, shadow=1), mw.zeros(8)
    u.local = 1
    for value in False, True:
        setattr(u, option, value)
        assert getattr(u, option) is value
    assert caplog.text.count(f"does not change its halos; pass {option}= to mw.zeros") == 1
    u.reflect()
    assert u.padded[0] == (WORLD.rank > 0)
    u.reflect(**{option: getattr(u, option)})
    assert u.padded.all()
    delattr(u, option)
    for array in u, other:
        for use in getattr, delattr:
            with pytest.raises(AttributeError, match=f"pass {option}="):
                use(array, option)

from math import prod

import numpy as np
import pytest
from mpi4py import MPI

import middleware as mw
from support.halos import padded_shape, padded_with, random_options, reduced, reflected
from support.layouts import Case, random_case

WORLD = MPI.COMM_WORLD
pytestmark = pytest.mark.mpi_ranks(1, 2, 3, 4)

MEMORIES = {
    "C": lambda shape, dtype: np.zeros(shape, dtype),
    "F": lambda shape, dtype: np.zeros(shape, dtype, order="F"),
    "strided": lambda shape, dtype: np.zeros((*shape, 3), dtype)[..., 1],
    "reversed": lambda shape, dtype: np.flip(np.zeros(shape, dtype)),
    "unaligned": lambda shape, dtype: np.zeros(shape, [("gap", "u1"), ("cell", dtype)])["cell"],
}


def adopted(case, memory="C", dtype=float):
    data = MEMORIES[memory](padded_shape(case, WORLD.rank), dtype)
    return mw.Array(case.template(mw.Nodes()), case.shadow, data)


def plain_case(shape, shadow):
    grid = mw.Nodes((-1,) * len(shape)).shape
    axes = tuple(range(len(shape)))
    return Case(
        grid, shape, ("balanced",) * len(shape), shape, axes, (0,) * len(shape), (shadow,) * len(shape)
    )


def wrapped(case):
    ndim = len(case.shape)
    return {
        "width": case.shadow,
        "periodic": (True,) * ndim,
        "orthogonal": False,
        "wall": ((None, None),) * ndim,
    }


def call(method, options, async_id):
    method(**options, async_id=async_id)
    if async_id is not None:
        mw.wait_async(async_id)


def check_reflect(u, case, options, rounds=(None, 4, None)):
    for k, async_id in enumerate(rounds):
        whole = (np.arange(prod(case.shape)).reshape(case.shape) + 10 + k).astype(u.dtype)
        u.padded = before = padded_with(case, WORLD.rank, whole, np.array(9).astype(u.dtype))
        call(u.reflect, options, async_id)
        assert np.array_equal(u.padded, reflected(case, WORLD.rank, before, whole, **options)), (
            case,
            options,
        )


def check_reduce_shadow(u, case, options, rng, async_id=None):
    before = [rng.integers(4, size=padded_shape(case, rank)).astype(u.dtype) for rank in range(WORLD.size)]
    u.padded = before[WORLD.rank]
    call(u.reduce_shadow, options, async_id)
    assert np.array_equal(u.padded, reduced(case, WORLD.rank, before, **options)), (case, options)


@pytest.mark.parametrize(("ndim", "rounds"), [(1, 12), (2, 12), (3, 6), (4, 2), (5, 1), (6, 1), (7, 1)])
def test_random_layouts_in_mixed_memory(ndim, rounds):
    rng = np.random.default_rng([ndim, WORLD.size])
    for _ in range(rounds):
        case = random_case(rng, WORLD.size, ndim)
        u = adopted(case, rng.choice(list(MEMORIES), WORLD.size)[WORLD.rank])
        options = random_options(rng, case)
        check_reflect(u, case, options)
        check_reduce_shadow(u, case, options, rng, async_id=[None, 1][rng.integers(2)])


@pytest.mark.mpi_ranks(8)
@pytest.mark.parametrize("memory", ["C", "F"])
def test_a_cube_of_ranks(memory):
    rng = np.random.default_rng(8)
    case = plain_case((6, 5, 4), (2, 1))
    assert case.grid == (2, 2, 2)
    u = adopted(case, memory)
    for options in wrapped(case), random_options(rng, case), random_options(rng, case):
        check_reflect(u, case, options)
        check_reduce_shadow(u, case, options, rng)


@pytest.mark.parametrize("memory", MEMORIES)
def test_every_memory_layout(memory):
    case = plain_case((7, 6), (2, 1))
    check_reflect(adopted(case, memory), case, wrapped(case))


@pytest.mark.mpi_ranks(2)
@pytest.mark.parametrize("dtype", ["?", "S3", "U5", "M8[s]", "i2,f8,S2", "V8"])
def test_cells_that_are_no_numbers_travel_but_are_not_added(dtype):
    case = plain_case((5, 4), (1, 1))
    u = adopted(case, dtype=dtype)
    check_reflect(u, case, wrapped(case))
    with pytest.raises(TypeError, match="dtype"):
        u.reduce_shadow()


@pytest.mark.mpi_ranks(2)
@pytest.mark.parametrize("dtype", ["i1", "u2", ">i4", "i8", "f2", "f4", ">f8", "g", "c8", ">c16", "m8[s]"])
def test_numbers_of_every_kind(dtype):
    case = plain_case((5, 4), (1, 2))
    u = adopted(case, dtype=dtype)
    options = wrapped(case) | {"periodic": (True, False), "wall": ((None, None), (7, "reflect"))}
    check_reflect(u, case, options)
    check_reduce_shadow(u, case, options, np.random.default_rng(0))


@pytest.mark.mpi_ranks(2)
@pytest.mark.parametrize("dist", [("block", "*"), ("*", "block")])
def test_large_faces(dist):
    shape = [2 if entry == "block" else 600_000 for entry in dist]
    u = mw.zeros(mw.Template(shape, dist), "f4", shadow=[int(entry == "block") for entry in dist])
    rows, along = u.padded if dist[0] == "block" else u.padded.T, np.arange(600_000)
    for k in range(3):
        rows[...] = -1
        rows[1] = along + WORLD.rank + 2 * k
        u.reflect(periodic=True)
        assert (rows[::2] == along + 1 - WORLD.rank + 2 * k).all()


def test_a_rank_may_overwrite_its_array_as_soon_as_it_returns():
    u = mw.zeros((WORLD.size, 50), int, shadow=(1, 0))
    for step in range(200):
        u.local = step * 10 + WORLD.rank
        u.reflect(periodic=True)
        u.local = -1
        assert (step * 10 + np.array(u.neighbors(0, periodic=True)) == u.padded[[0, 2]].T).all()


def test_a_changed_list_is_not_taken_for_the_remembered_one():
    u = mw.zeros((4, 4), shadow=1)
    u.local, periodic = 1, [False, False]
    u.reflect(periodic=periodic)
    assert not u.padded[:, 0].any()
    periodic[1] = True
    u.reflect(periodic=periodic)
    assert u.padded[1:-1, 0].all()


def test_a_wall_that_changes_every_step():
    u = mw.zeros((4, 4), shadow=1)
    for step in [*range(12), 0]:
        u.reflect(wall=[None, step])
        assert (u.padded[1:-1, [0, -1]] == step).all()


def test_a_refused_call_writes_nothing_and_leaves_the_array_working():
    case = plain_case((5, 4), (1, 1))
    u = adopted(case)
    u.local = 1
    before = u.padded.copy()
    for bad in {"width": 2}, {"periodic": (True,)}, {"wall": "mirror"}, {"async_id": "a"}, {"wide": 1}:
        for method in u.reflect, u.reduce_shadow:
            with pytest.raises((TypeError, ValueError), match=next(iter(bad))):
                method(**{"periodic": True} | bad)
    assert np.array_equal(u.padded, before)
    check_reflect(u, case, wrapped(case))


def filled(shape, first, **arguments):
    """An array of consecutive numbers, and its padded array after a periodic reflect."""
    u = mw.zeros(shape, shadow=1, **arguments)
    whole = np.arange(first, first + prod(shape)).reshape(shape)
    u.local = whole[u.indices()]
    rows = u.indices()[0].ravel()
    return u, np.pad(whole, 1, "wrap")[rows[0] : rows[-1] + 3]


def test_async_exchanges_of_different_arrays_start_in_any_order():
    pairs = [filled((8, 3), 100 * k) for k in range(4)]
    for k in np.random.default_rng(WORLD.rank).permutation(4).tolist():
        pairs[k][0].reflect(periodic=True, async_id=k % 2)
    mw.wait_async(1, 99)
    while not mw.test_async(0):
        pass
    assert all(np.array_equal(u.padded, expected) for u, expected in pairs)


def test_one_id_finishes_every_sum_and_an_array_may_be_dropped_meanwhile():
    u = mw.zeros(2 * WORLD.size, shadow=1)
    padded = u.padded
    padded[...] = 1
    for _ in range(4):
        u.reduce_shadow(periodic=True, async_id=3)
    del u
    assert padded.tolist() == [1, 1, 1, 1]
    mw.wait_async(3)
    assert padded.tolist() == [1, 5, 5, 1]


def test_one_persistent_request_for_unlike_arrays():
    pairs = [filled((8, 3), 0), filled((5, 2, 2), 50, dtype="i1", order="F"), filled((9,), 7, dtype="c8")]
    with mw.reflect_init(*(u for u, _ in pairs), periodic=True) as request:
        for k in 1, 2, 3:
            for u, _ in pairs:
                u.local += 1
            request.Start()
            request.Wait()
            assert all(np.array_equal(u.padded, expected + k) for u, expected in pairs)
    with pytest.raises(TypeError, match="one or more"):
        mw.reflect_init(pairs[0][0].padded)


def test_inner_cells_can_be_computed_while_halos_travel():
    u, expected = filled((12, 5), 0)
    a, result = u.padded, np.zeros(u.local_shape)
    u.reflect(periodic=True, async_id=0)
    result[u.inner()] += a[:-2, :-2][u.inner()] + a[2:, 2:][u.inner()]
    mw.wait_async(0)
    for box in u.boundary():
        result[box] += a[:-2, :-2][box] + a[2:, 2:][box]
    assert np.array_equal(result, expected[:-2, :-2] + expected[2:, 2:])
    assert u.inner((1, 0)) == (slice(1, len(result) - 1), slice(0, 5))

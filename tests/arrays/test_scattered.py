"""`owner`, `local_index`, `take` and `put` with arrays of indices, against NumPy's own indexing."""

from collections import deque
from fractions import Fraction

import numpy as np
import pytest
from mpi4py import MPI

import middleware as mw
from support.layouts import random_case

pytestmark = pytest.mark.mpi_ranks(1, 2, 3, 4)
WORLD = MPI.COMM_WORLD
RANK, SIZE = WORLD.rank, WORLD.size
LAST = SIZE - 1
equal = np.testing.assert_array_equal


def random_index(rng, shape):
    """Arrays that broadcast, perhaps to nothing, and plain integers; with repeats and negative entries."""
    rows, columns = rng.integers(0, 7, 2)
    forms = [(rows, columns), *([(rows, 1), (columns,), ()][k] for k in rng.integers(3, size=len(shape) - 1))]
    return tuple(rng.integers(-size, size, form) for size, form in zip(shape, forms, strict=True))


def random_array(rng, dtype):
    case = random_case(rng, SIZE)
    u = mw.zeros(case.template(mw.Nodes()), dtype, case.shadow, "CF"[rng.integers(2)])
    u.padded = np.array(99).astype(dtype)
    mw.gmove(u, whole := rng.integers(0, 50, u.shape).astype(dtype))
    return u, whole


@pytest.mark.mpi_ranks(1, 3, 4)
def test_arrays_of_indices_have_the_owners_of_their_cells():
    rng = np.random.default_rng(0)
    templates = [random_case(rng, SIZE).template(mw.Nodes()) for _ in range(60)]
    templates += [
        mw.Template((n, 3), [dist, "*"]).stagger(0, 1) for n in (1, 6) for dist in ("block", "balanced")
    ]
    templates += [mw.Template(9).align(5, offset=3).stagger(0), mw.Template(7, onto=mw.Nodes()[SIZE // 2 :])]
    for template in templates:
        index = tuple(np.indices(template.shape, sparse=True))
        owners, local = template.owner(index), template.local_index(index)
        assert owners.shape == template.shape
        for cell in np.ndindex(template.shape):
            assert owners[cell] == template.owner(cell)
            assert tuple(each[cell] for each in local) == template.local_index(cell)


def test_one_cell_still_gives_plain_integers():
    template = mw.Template((8, 6))
    for index in (7, 5), [7, 5], np.array([7, 5]), (np.array(7), np.int8(-1)):
        assert type(template.owner(index)) is int and template.local_index(index)[1] == 5
    equal(template.owner(([7, 0], -1)), [LAST, 0], strict=True)


@pytest.mark.parametrize("seed", range(3))
def test_take_gives_what_numpy_would(seed):
    rng = np.random.default_rng(seed)
    for dtype in ["f8", "i2", "c8", "S3", "i1,>f4", "M8[s]"] * 3:
        u, whole = random_array(rng, dtype)
        index = [random_index(rng, u.shape) for _ in range(SIZE)][RANK]
        equal(u.take(index), whole[index], strict=True)


@pytest.mark.parametrize("op", ["set", "sum"])
@pytest.mark.parametrize("seed", range(2))
def test_put_takes_effect_in_the_order_of_the_ranks_on_every_replica(seed, op):
    rng = np.random.default_rng(seed)
    for dtype in ["f8", "f4", "i8", "c16"] * 5:
        u, whole = random_array(rng, dtype)
        for rank in range(SIZE):
            index = random_index(rng, u.shape)
            values = (1e3 * rng.standard_normal(index[0].shape[rng.integers(3) :])).astype(dtype)
            if rank == RANK:
                mine = index, values
            for *cell, value in np.broadcast(*index, values):
                whole[tuple(cell)] = value + whole[tuple(cell)] * (op == "sum")
        u.put(*mine, op=op)
        expected = mw.zeros(u.template, dtype, u.shadow)
        expected.padded = 99
        mw.gmove(expected, whole)
        equal(u.padded, expected.padded)


def test_many_cells_subsets_ghosts_and_missing_outer_shadows():
    rng, rows = np.random.default_rng(RANK), mw.Template(100_000)
    block = np.zeros(100_000 // SIZE + 2 * (RANK > 0) + 2 * (RANK < LAST))
    for u in [
        mw.zeros(mw.Template(100_000, onto=mw.Nodes()[SIZE // 2 :])),
        mw.zeros(rows, shadow=mw.Ghosts(rows, [5, 99_999])),
        mw.Array.from_local(block, 2, outer_shadow=False),
    ]:
        u.put(index := rng.integers(0, u.shape[0], 50_000), 1 + index)
        found = u.take(index)
        equal(found, 1 + index if u.nodes.is_member else None)
        assert ((u.local == 0) | (u.local == 1 + u.indices()[0])).all()
        u.put(([],), np.array([], complex))
        equal(u.take(([],)), [] if u.nodes.is_member else None)


@pytest.mark.parametrize(
    ("index", "values", "op", "kind", "message"),
    [
        (([0, 8], [0, 0]), 1, "set", IndexError, r"index\[0\]\[1\] is 8, out of range; pass -8 to 7"),
        (([0], [[0, -4]]), 1, "set", IndexError, r"index\[1\]\[0, 1\] is -4"),
        (([0, 1.5], 0), 1, "set", TypeError, r"index\[0\]\[1\] is 1.5"),
        (([0], slice(None)), 1, "set", TypeError, r"index\[1\] is slice"),
        (([0, 1], [0, 1, 2]), 1, "set", ValueError, r"shapes \(2,\), \(3,\)"),
        (([0],), 1, "set", IndexError, "index has 1 entries"),
        (np.array([0, 1]), 1, "set", TypeError, "pass a tuple"),
        (([0, 1], 0), [1, 2, 3], "set", ValueError, r"values has shape \(3,\)"),
        (([0], 0), np.array([1j]), "set", TypeError, "values has dtype complex128"),
        (([0], 0), 1, "max", ValueError, "op='max'"),
    ],
    ids=[str(k) for k in range(10)],
)
def test_bad_input_on_one_rank_raises_on_all_and_writes_nothing(index, values, op, kind, message):
    u, good = mw.zeros((8, 3)), (np.arange(8), 1)
    with pytest.raises(kind, match=message):
        u.put(index, values, op) if RANK == LAST else u.put(good, 5)
    if message.startswith(("index", "shapes", "pass")):
        with pytest.raises(kind, match=message):
            u.take(index if RANK == LAST else good)
    u.put(good, 0, "sum")
    assert not u.padded.any() and not u.take(good).any()


@pytest.mark.mpi_ranks(2, 3)
def test_ranks_that_make_different_calls_all_raise():
    u, v, index = mw.zeros(8), mw.zeros(8), (np.arange(8),)
    with pytest.raises(ValueError, match="ranks differ in op"):
        u.put(index, 1, "sum" if RANK else "set")
    with pytest.raises(ValueError, match="ranks differ in array"):
        (u if RANK else v).take(index)
    with pytest.raises(ValueError, match="ranks differ in operation"):
        u.put(index, 1) if RANK else mw.barrier()
    assert not u.take(index).any()


def test_any_other_error_of_one_rank_is_raised_on_all():
    u, index = mw.zeros(8, "f4"), (np.arange(8),)
    with np.errstate(all="raise"), pytest.raises(FloatingPointError):
        u.put(index, [1e300 if RANK == LAST else 1.0])
    u.padded.flags.writeable = RANK < LAST
    with pytest.raises(ValueError, match="read-only"):
        u.put(index, 1)
    assert not u.take(index).any()


def test_a_sum_into_integers_loses_no_fraction():
    u = mw.zeros(4, int)
    for fractions in 0.9, np.float32(0.9), [1, 0.9], Fraction(1, 2), deque([0.5]):
        with pytest.raises(TypeError, match="values has"):
            u.put(([0, 0],), fractions if RANK == LAST else 1, op="sum")
    u.put(([0, 0],), [1, 2.0], op="sum")
    u.put(([],), [], op="sum")
    assert u.gather(None).tolist() == [3 * (LAST + 1), 0, 0, 0]

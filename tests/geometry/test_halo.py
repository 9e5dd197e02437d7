from math import prod

import numpy as np
import pytest

from middleware.geometry.grid import Grid
from middleware.geometry.halo import reflect_plan
from middleware.geometry.halo_options import halo_options
from middleware.geometry.layout import Layout
from middleware.geometry.overlap import boundary_boxes, inner_box
from support.halos import padded_shape, padded_with, random_options, reduced, reflected
from support.layouts import random_case
from support.simulation import simulate, simulate_adding

FLOAT = np.dtype(float)


def plans_of(layout, order="C", **options):
    checked = halo_options(layout, FLOAT, **options)
    return [reflect_plan(layout, rank, checked, order) for rank in range(layout.grid.size)]


def operands_of(layout, **options):
    return halo_options(layout, FLOAT, **options).operands


@pytest.mark.parametrize(("ndim", "rounds"), [(1, 250), (2, 120), (3, 30), (4, 8), (7, 3)])
def test_random_layouts_equal_the_model(ndim, rounds):
    rng = np.random.default_rng(ndim)
    for _ in range(rounds):
        ranks = range(rng.choice([1, 2, 3, 4, 6, 8]))
        case = random_case(rng, len(ranks), ndim)
        options = random_options(rng, case)
        plans = plans_of(case.layout(), rng.choice(["C", "F"]), **options)

        whole = np.arange(100.0, 100 + prod(case.shape)).reshape(case.shape)
        before = [padded_with(case, rank, whole, -9) for rank in ranks]
        for rank, after in enumerate(simulate(plans, before, operands_of(case.layout(), **options))):
            assert np.array_equal(after, reflected(case, rank, before[rank], whole, **options)), (
                case,
                options,
            )

        before = [rng.integers(100, size=padded_shape(case, rank)) for rank in ranks]
        for rank, after in enumerate(simulate_adding([plan.transposed() for plan in plans], before)):
            assert np.array_equal(after, reduced(case, rank, before, **options)), (case, options)


@pytest.mark.parametrize("wall", ["edge", "symmetric", "reflect", ((1, 2), (3, 4))])
@pytest.mark.parametrize("shape", [(1, 2), (3, 5)])
def test_walls_equal_one_call_of_np_pad_at_any_width(wall, shape):
    shadow = ((11, 2), (1, 13))
    layout = Layout.distribute(shape, None, Grid.of(1)).with_shadow(shadow)
    whole = np.arange(10.0, 10 + prod(shape)).reshape(shape)
    (after,) = simulate(
        plans_of(layout, wall=wall),
        [np.pad(whole, shadow, constant_values=-1)],
        operands_of(layout, wall=wall),
    )
    how = {"mode": wall} if isinstance(wall, str) else {"constant_values": wall}
    assert np.array_equal(after, np.pad(whole, shadow, **how))


def test_a_shadow_of_many_laps_takes_few_moves():
    layout = Layout.distribute((3, 3), None, Grid.of(1)).with_shadow(300)
    assert len(plans_of(layout, periodic=True)[0].copies) <= 8


def test_one_rank_of_a_million_has_its_26_neighbours():
    layout = Layout.distribute((10**4,) * 3, None, Grid.of(100, 100, 100)).with_shadow(2)
    plan = reflect_plan(layout, 0, halo_options(layout, FLOAT, periodic=True))
    near = np.ravel_multi_index(np.ix_(*[(-1, 0, 1)] * 3), (100,) * 3, mode="wrap").ravel()
    assert sorted(move.peer for move in plan.sends) == sorted(set(near) - {0})
    assert sum(move.target.size for move in plan.receives) == 104**3 - 100**3


def test_the_fastest_loop_follows_the_order():
    layout = Layout.distribute((8, 8, 8), None, Grid.of(2)).with_shadow(2)
    for order, axes in ("C", [0, 1, 2]), ("F", [2, 1, 0]):
        (move,) = plans_of(layout, order)[0].sends
        assert [loop.axis for loop in move.source.loops] == axes


def test_spellings_of_the_same_options_are_equal():
    layout = Layout.distribute((8, 8), None, Grid.of(2)).with_shadow(1)
    spelled = halo_options(layout, FLOAT, [(1, 1), np.int8(1)], np.array([True, False]), 0, ["edge", np.nan])
    assert spelled == halo_options(layout, FLOAT, periodic=(1, 0), wall=float("nan"))
    assert halo_options(layout, FLOAT, wall=0.0) != halo_options(layout, FLOAT, wall=-0.0)
    with np.printoptions(legacy="1.25"):
        assert halo_options(layout, FLOAT, wall=0.1) != halo_options(layout, np.dtype("f4"), wall=0.1)


@pytest.mark.parametrize(
    ("dtype", "wall", "stored"),
    [
        ("i1", -3.0, -3),
        ("u8", 2**64 - 1, 2**64 - 1),
        ("f4", 0.1, np.float32(0.1)),
        (">f8", 2 + 0j, 2),
        ("f8", 10**30, 1e30),
        ("?", 1, True),
        ("U3", "ab", "ab"),
        ("M8[s]", np.datetime64("2020-01-01"), np.datetime64("2020-01-01T00:00:00")),
        ("i4,f8", 3, np.array((3, 3.0), "i4,f8")[()]),
    ],
)
def test_constants_take_the_dtype(dtype, wall, stored):
    layout = Layout.distribute(4, None, Grid.of(1)).with_shadow(1)
    options = halo_options(layout, np.dtype(dtype), wall=wall)
    operands = options.operands
    assert [operands[fill.operand] for fill in reflect_plan(layout, 0, options).fills] == [stored, stored]


@pytest.mark.parametrize(
    ("error", "dtype", "options"),
    [
        (ValueError, "f8", {"width": 2}),
        (ValueError, "f8", {"width": -1}),
        (ValueError, "f8", {"width": "full"}),
        (ValueError, "f8", {"width": (1, 1, 1)}),
        (ValueError, "f8", {"width": [(1, 1, 1), 1]}),
        (TypeError, "f8", {"width": 1.0}),
        (TypeError, "f8", {"width": True}),
        (TypeError, "f8", {"periodic": "yes"}),
        (ValueError, "f8", {"periodic": (True,)}),
        (TypeError, "f8", {"orthogonal": (True, False)}),
        (ValueError, "f8", {"wall": "mirror"}),
        (ValueError, "f8", {"wall": 1j}),
        (TypeError, "f8", {"wall": len}),
        (TypeError, "f8", {"wall": [([1, 2], 0), 0]}),
        (ValueError, "f2", {"wall": 1e9}),
        (ValueError, "i4", {"wall": 1.5}),
        (ValueError, "i4", {"wall": np.nan}),
        (ValueError, "u1", {"wall": 300}),
        (ValueError, "u1", {"wall": -1}),
        (ValueError, "i8", {"wall": 10**30}),
        (ValueError, "U2", {"wall": "long"}),
    ],
)
def test_bad_options_are_named(error, dtype, options):
    layout = Layout.distribute((8, 8), None, Grid.of(2)).with_shadow(1)
    with pytest.raises(error, match=next(iter(options))):
        halo_options(layout, np.dtype(dtype), **options)


def test_inner_and_boundary_boxes_cover_a_block_once():
    rng = np.random.default_rng(3)
    for _ in range(200):
        shape = rng.integers(6, size=rng.integers(1, 4)).tolist()
        reach = rng.integers(4, size=(len(shape), 2)).tolist()
        inner = inner_box(shape, reach)
        marks = np.zeros(shape)
        marks[inner] += 10
        for box in boundary_boxes(shape, inner):
            assert marks[box].size > 0
            marks[box] += 1
        safe = [
            (lo <= i) & (i + hi < n) for i, n, (lo, hi) in zip(np.indices(shape), shape, reach, strict=True)
        ]
        assert np.array_equal(marks, np.where(np.all(safe, axis=0), 10, 1))

import numpy as np
import pytest

from middleware.geometry.distributions import Block, Cyclic, GBlock
from middleware.geometry.grid import Grid
from middleware.geometry.layout import Layout
from middleware.geometry.selection import subscripts
from support.layouts import random_case


@pytest.mark.parametrize(
    ("size", "dist", "aligned", "owned"),
    [
        (10, "balanced", (10, 0), [[0, 1, 2], [3, 4, 5], [6, 7], [8, 9]]),
        (10, "block", (10, 0), [[0, 1, 2], [3, 4, 5], [6, 7, 8], [9]]),
        (9, "block", (9, 0), [[0, 1, 2], [3, 4, 5], [6, 7, 8], []]),
        (10, Block(4), (10, 0), [[0, 1, 2, 3], [4, 5, 6, 7], [8, 9], []]),
        (10, Cyclic(2), (10, 0), [[0, 1, 8, 9], [2, 3], [4, 5], [6, 7]]),
        (10, GBlock((3, 0, 5, 2)), (10, 0), [[0, 1, 2], [], [3, 4, 5, 6, 7], [8, 9]]),
        (10, "block", (6, 3), [[], [0, 1, 2], [3, 4, 5], []]),
        (10, "cyclic", (6, 3), [[1, 5], [2], [3], [0, 4]]),
        (2, "cyclic", (2, 0), [[0], [1], [], []]),
        (0, "block", (0, 0), [[], [], [], []]),
    ],
)
def test_known_ownership(size, dist, aligned, owned):
    (axis,) = Layout.distribute(size, dist, Grid.of(4)).aligned(aligned[0], offset=aligned[1]).axes
    assert [axis.indices(coord).tolist() for coord in range(4)] == owned


def test_queries_agree_with_the_ownership_table():
    rng = np.random.default_rng(1)
    for _ in range(300):
        ranks = int(rng.integers(1, 9))
        case = random_case(rng, ranks)
        layout = case.layout()
        assert (layout, hash(layout), repr(layout)) == (
            case.layout(),
            hash(case.layout()),
            repr(case.layout()),
        )
        for rank in range(ranks):
            coords = layout.grid.coords_of(rank)
            for axis, owned in zip(layout.axes, case.owned(rank), strict=True):
                check_axis(axis, axis.coord(coords), owned.tolist())


def check_axis(axis, coord, owned):
    positions = owned if axis.full else [axis.lo + k for k in range(len(owned))]
    assert axis.indices(coord).tolist() == owned
    assert [axis.global_index(coord, k) for k in range(axis.count(coord))] == owned
    assert [(axis.owner(i), axis.position(i)) for i in owned] == [(coord, at) for at in positions]
    cells = [
        (runs, r, k) for runs in axis.runs(coord) for r in range(runs.repeats) for k in range(runs.length)
    ]
    assert [runs.position + r * runs.stride + k for runs, r, k in cells] == positions
    if (cut := axis.owned_slice(coord)) is not None:
        assert list(range(axis.extent(coord))[cut]) == positions
    if axis.contiguous:
        assert list(axis.block(coord)) == owned


def test_owners_of_a_section_are_exactly_those_with_a_cell_in_it():
    rng = np.random.default_rng(2)
    for _ in range(500):
        ranks = int(rng.integers(1, 9))
        case = random_case(rng, ranks, int(rng.integers(1, 3)))
        key = tuple(slice(*rng.integers(-9, 9, 2), rng.choice([-3, -1, 1, 2, 5])) for _ in case.shape)
        section = subscripts(key, case.shape)
        expected = [
            rank
            for rank in range(ranks)
            if all(set(mine) & set(picked) for mine, picked in zip(case.owned(rank), section, strict=True))
        ]
        assert list(case.layout().owners(section).ranks) == expected


def test_subsets_and_reshapes_keep_rank_order():
    grid = Grid.of(3, 4)
    assert grid.subset((1, range(4))) == Grid((4,), range(4, 8))
    assert grid.subset((range(2, -1, -1), 1)) == Grid((3,), range(1, 12, 4))
    assert grid.subset((2, 3)) == Grid((1,), range(11, 12))
    corner = grid.subset((range(1, 3), range(3))).reshaped((3, -1))
    assert corner == Grid((3, 2), (4, 5, 6, 8, 9, 10))
    assert (corner.coords_of(8), corner.coords_of(7), corner.rank_at((2, 0))) == ((1, 1), None, 9)
    assert grid.covers(corner)
    assert not corner.covers(grid)
    assert not grid.subset((range(3), 0)).covers(Grid((3,), range(0, 5, 2)))


def test_free_extents_are_as_equal_as_can_be():
    assert Grid.of(12).reshaped((-1, -1)).shape == (4, 3)
    assert Grid.of(72).reshaped((-1, 1, -1)).shape == (9, 1, 8)
    assert Grid.of(10**6).reshaped((-1, -1, -1)).shape == (100, 100, 100)


def test_the_default_grid_leaves_the_first_axis_only_when_that_is_too_short():
    assert Grid.of(4).fitted((4, 100)).shape == (4,)
    assert Grid.of(4).fitted((2, 100)).shape == (2, 2)
    assert Grid.of(4096).fitted((512, 512)).shape == (512, 8)


@pytest.mark.parametrize(
    ("error", "words", "make"),
    [
        (ValueError, "multiply to 4", lambda: Grid.of(4).reshaped((3, -1))),
        (ValueError, "multiply to 4", lambda: Grid.of(4).reshaped((2, 1))),
        (ValueError, "at least 0", lambda: Layout.distribute(-1, None, Grid.of(4))),
        (TypeError, "integer", lambda: Layout.distribute(2.5, None, Grid.of(4))),
        (ValueError, "1 to 7", lambda: Layout.distribute((1,) * 8, None, Grid.of(4))),
        (ValueError, r"Block\(3\)", lambda: Layout.distribute(10, Block(2), Grid.of(4))),
        (ValueError, "sum to 10", lambda: Layout.distribute(10, GBlock((3, 3, 3, 3)), Grid.of(4))),
        (ValueError, "no distribution", lambda: Layout.distribute(10, "blok", Grid.of(4))),
        (ValueError, "one node axis", lambda: Layout.distribute((4, 4), "block", Grid.of(4))),
        (ValueError, "one node axis", lambda: Layout.distribute(4, None, Grid.of(2, 2))),
        (ValueError, "at least 1", lambda: Cyclic(0)),
        (ValueError, "cyclic", lambda: Layout.distribute(8, "cyclic", Grid.of(4)).with_shadow(1)),
        (ValueError, "one per axis", lambda: Layout.distribute(8, None, Grid.of(4)).with_shadow((1, 2))),
        (ValueError, "does not fit", lambda: Layout.distribute(8, None, Grid.of(4)).aligned(6, offset=3)),
        (ValueError, "twice", lambda: Layout.distribute(8, None, Grid.of(4)).aligned((2, 2), (0, 0))),
        (IndexError, "out of bounds", lambda: subscripts((0, 4), (2, 4))),
        (IndexError, "too many", lambda: subscripts((0, 0, 0), (2, 4))),
    ],
)
def test_bad_arguments_are_named(error, words, make):
    with pytest.raises(error, match=words):
        make()

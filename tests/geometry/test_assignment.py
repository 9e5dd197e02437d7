import tracemalloc
from math import prod

import numpy as np
import pytest

from middleware.geometry.assignment import Side, plan_assignment
from middleware.geometry.distributions import Cyclic
from middleware.geometry.grid import Grid, as_ranks
from middleware.geometry.layout import Layout
from middleware.geometry.selection import Selection
from support.assignments import numbered, random_keys
from support.layouts import random_case
from support.simulation import cells, check_pairing

UNTOUCHED = -1.0


def side(layout, key=...):
    return Side(layout, Selection.whole(layout.shape).narrowed(key))


def deal(case, layout, whole):
    """Each rank's padded array, with only its owned cells set."""
    pieces = {}
    for node, rank in enumerate(layout.grid.ranks):
        owned = case.owned(node) if case else [np.arange(size) for size in whole.shape]
        places = [
            indices if width == "full" else width[0] + np.arange(len(indices))
            for indices, width in zip(owned, layout.shadow, strict=True)
        ]
        pieces[rank] = np.full(layout.padded_shape(layout.grid.coords_of(rank)), UNTOUCHED)
        pieces[rank][np.ix_(*places)] = whole[np.ix_(*owned)]
    return pieces


def random_layout(rng, world):
    count = world if rng.random() < 0.6 else int(rng.integers(1, world + 1))
    ranks = as_ranks(sorted(rng.permutation(world)[:count].tolist()))
    case = random_case(rng, count)
    if rng.random() < 0.15:
        return None, Layout.whole(case.shape, Grid((count,), ranks))
    return case, case.layout(Grid(case.grid, ranks))


def test_random_assignments_equal_numpy():
    rng = np.random.default_rng(5)
    for _ in range(400):
        world = int(rng.choice([1, 2, 3, 4, 6, 8]))
        target_case, target = random_layout(rng, world)
        source_case, source = (target_case, target) if rng.random() < 0.2 else random_layout(rng, world)
        to, of = random_keys(rng, target.shape, source.shape)
        expected, values = numbered(target.shape, 1000), numbered(source.shape)
        targets, sources = deal(target_case, target, expected), deal(source_case, source, values)
        expected[to] = values[of]

        order = rng.choice(["C", "F"])
        plans = [plan_assignment(side(target, to), side(source, of), rank, order) for rank in range(world)]
        check_pairing(plans)
        for rank, plan in enumerate(plans):
            written = np.zeros(targets[rank].shape if rank in targets else ())
            for move in (*plan.receives, *plan.copies):
                assert move.source.shape == move.target.shape and move.source.size > 0
                targets[rank][cells(move.target)] = sources[move.peer][cells(move.source)]
                np.add.at(written, cells(move.target), 1)
            assert written.max(initial=0) <= 1
        for rank, piece in deal(target_case, target, expected).items():
            np.testing.assert_array_equal(targets[rank], piece)


def test_a_replica_on_the_same_rank_is_read_without_a_message():
    template = Layout.distribute((8, 8), ("block", "block"), Grid.of(2, 4))
    row = template.aligned(8, axes=[1])
    for rank in range(8):
        plan = plan_assignment(side(template), side(row), rank)
        assert (len(plan.sends), len(plan.receives), len(plan.copies)) == (0, 0, 1)


@pytest.mark.parametrize(
    ("shape", "ranks", "to", "of"),
    [
        ((10**12,), 64, ["cyclic"], ["block"]),
        ((10**12,), 64, [Cyclic(1000)], ["balanced"]),
        ((10**12,), 4, [Cyclic(1000)], [Cyclic(10**9)]),
        ((10**12,), 4, [Cyclic(64)], [Cyclic(63)]),
        ((10**4,) * 3, 64, ["block", "*", "*"], ["*", "block", "*"]),
        ((10**6,) * 2, 16, [Cyclic(32), "*"], ["*", Cyclic(48)]),
    ],
)
def test_a_plan_for_a_trillion_cells_takes_under_a_megabyte(shape, ranks, to, of):
    target, source = (Layout.distribute(shape, dist, Grid.of(ranks)) for dist in (to, of))
    tracemalloc.start()
    plan = plan_assignment(side(target), side(source, np.s_[::-1]), 1)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 10**6
    assert sum(move.target.size for move in (*plan.receives, *plan.copies)) == prod(target.local_shape((1,)))


@pytest.mark.parametrize("dist", ["block", "cyclic", Cyclic(5)])
def test_a_shift_among_a_billion_ranks_finds_its_neighbours(dist):
    layout = Layout.distribute(10**12, [dist], Grid.of(10**9))
    plan = plan_assignment(side(layout, np.s_[1:]), side(layout, np.s_[:-1]), 500)
    assert {move.peer for move in plan.sends} == {501}
    assert {move.peer for move in plan.receives} == {499}


def test_a_local_source_among_a_billion_ranks_is_one_copy():
    layout = Layout.distribute(10**12, ["cyclic"], Grid.of(10**9))
    plan = plan_assignment(side(layout), side(Layout.whole((1,), layout.grid)), 500)
    assert (plan.sends, plan.receives, [move.target.size for move in plan.copies]) == ((), (), [1000])


def test_a_plan_in_too_many_pieces_is_refused():
    to, of = (Layout.distribute((10**6,) * 3, [Cyclic(n)] * 3, Grid.of(2, 2, 2)) for n in (100, 99))
    with pytest.raises(ValueError, match="over 50000 pieces; choose Cyclic sizes"):
        plan_assignment(side(to), side(of), 0)

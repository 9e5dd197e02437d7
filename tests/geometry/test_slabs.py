import numpy as np
import pytest

from middleware.geometry.grid import Grid
from middleware.geometry.layout import Layout
from middleware.geometry.slabs import plan_slabs, slab_rounds


@pytest.mark.parametrize("order", "CF")
def test_slabs_are_bounded_stretches_that_tile_the_file(order):
    rng = np.random.default_rng(0)
    for _ in range(100):
        shape = tuple(rng.integers(1, 7, rng.integers(1, 5)).tolist())
        nodes, most = int(rng.integers(1, 6)), int(rng.integers(1, 40))
        places, seen = np.arange(np.prod(shape)).reshape(shape, order=order), []
        for slabs in slab_rounds(shape, order, Grid.of(nodes), most):
            assert len({slab.rank for slab in slabs}) == len(slabs)
            for slab in slabs:
                cells = places[np.ix_(*slab.box)].ravel(order).tolist()
                assert cells == list(range(slab.first, slab.first + len(cells)))
                assert 0 < len(cells) <= min(most, -(-places.size // nodes))
                seen += cells
        assert sorted(seen) == list(range(places.size))


def test_even_blocks_of_rows_stay_on_their_nodes():
    layout = Layout.distribute((64, 10), None, Grid.of(4))
    for slabs in slab_rounds(layout.shape, "C", layout.grid, 40):
        plan = plan_slabs(layout, slabs, 2, "C", outward=True)
        assert (plan.sends, plan.receives, len(plan.copies)) == ((), (), 1)

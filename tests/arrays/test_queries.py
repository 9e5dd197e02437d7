"""What a rank can ask about other nodes, about an alignment and about a subset."""

import numpy as np
import pytest
from mpi4py import MPI

import middleware as mw
from support.layouts import random_case

pytestmark = pytest.mark.mpi_ranks(1, 3, 4)
WORLD = MPI.COMM_WORLD
SIZE = WORLD.size
equal = np.testing.assert_array_equal


def test_any_rank_knows_the_indices_of_any_node():
    rng = np.random.default_rng(0)
    for _ in range(25):
        first = int(rng.integers(SIZE))
        case = random_case(rng, SIZE - first)
        u = mw.zeros(case.template(mw.Nodes()[first:]), shadow=case.shadow)
        padded = WORLD.allgather(u.indices(padded=True))[first:]
        for rank in range(-1, u.nodes.size):
            for found, owned in zip(u.indices(rank=rank), case.owned(rank % u.nodes.size), strict=True):
                equal(found.ravel(), owned)
            for found, told in zip(u.indices(padded=True, rank=rank), padded[rank], strict=True):
                equal(found, told, strict=True)
    with pytest.raises(IndexError, match=f"rank {SIZE} is out of range"):
        u.indices(rank=SIZE)


@pytest.mark.mpi_ranks(2)
def test_the_ghosts_of_another_rank_are_unknown():
    x = mw.zeros(rows := mw.Template(4), shadow=mw.Ghosts(rows, [0]))
    assert x.indices(rank=1)[0].tolist() == [2, 3] and x.indices(padded=True, rank=WORLD.rank)[0][-1] == 0
    with pytest.raises(ValueError, match="only that rank knows its ghosts"):
        x.indices(padded=True, rank=1 - WORLD.rank)


def test_an_alignment_makes_the_template_again():
    grid = mw.Template((9, 8, 7), ["*", "block", "cyclic"], mw.Nodes((-1, -1)))
    u = mw.zeros(grid.align((5, 3, 6), [-1, "*", 0], offset=2))
    assert u.alignment == (grid, (2, None, 0), (2, 0, 2)) and u.alignment.template is grid
    assert (u.alignment.replicated, u.node_axes, grid.node_axes) == ((1,), (1, None, None), (None, 0, 1))
    for template in u.template, grid, mw.Template(5).stagger(0), u.template.align(2, offset=1):
        parent, axes, offset = template.alignment
        assert parent.align(template.shape, axes, offset) == template


def test_a_subset_knows_its_ranks_in_other_nodes():
    nodes = mw.Nodes((-1, -1))
    numbers = np.arange(SIZE).reshape(nodes.shape)
    column = nodes[:, -1:]
    assert nodes.parent is None and column.parent is nodes
    equal(nodes.ranks_in(), numbers)
    equal(column.ranks_in(), numbers[:, -1:])
    equal(column[-1].ranks_in(), [column.size - 1])
    equal(column[-1].ranks_in(nodes), [SIZE - 1])
    equal(nodes.ranks_in(column[-1]).ravel(), [MPI.UNDEFINED] * (SIZE - 1) + [0])
    with mw.task(column):
        assert mw.Nodes().parent is column
    backwards = WORLD.Split(0, -WORLD.rank)
    equal(column.ranks_in(mw.Nodes(comm=backwards)), SIZE - 1 - numbers[:, -1:])
    backwards.Free()
    with pytest.raises(TypeError, match="others="):
        column.ranks_in(WORLD)

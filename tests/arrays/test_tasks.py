import signal
import threading

import numpy as np
import pytest
from mpi4py import MPI

import middleware as mw

WORLD = MPI.COMM_WORLD
RANK = WORLD.rank
pytestmark = pytest.mark.mpi_ranks(4)


def members(nodes):
    return np.flatnonzero(WORLD.allgather(nodes.is_member)).tolist()


def left_neighbour(template):
    """The world rank from which a periodic reflect brings the cell before this rank's."""
    u = mw.zeros(template, int, shadow=1)
    u.local = RANK
    u.reflect(periodic=True)
    return u.padded[0]


def test_nodes_are_in_c_order():
    nodes = mw.Nodes((-1, 2))
    assert (nodes.shape, nodes.size, nodes.rank, nodes.coords) == ((2, 2), 4, RANK, divmod(RANK, 2))
    assert nodes.comm == WORLD and nodes == mw.Nodes().reshape(2, 2) != mw.Nodes()
    with pytest.raises(ValueError, match="multiply to 4"):
        mw.Nodes((3, -1))
    with pytest.raises(IndexError):
        nodes[2]


def test_subsets_keep_rank_order():
    nodes = mw.Nodes((2, 2))
    assert [members(each) for each in (nodes[0, :], nodes[::-1, 1], nodes[1, 0], nodes[:0])] == [
        [0, 1],
        [1, 3],
        [2],
        [],
    ]
    column = nodes[::-1, 1]
    if column.is_member:
        assert (column.rank, column.comm.allgather(RANK)) == (RANK // 2, [1, 3])
        assert column.comm is nodes[:, 1].comm
    else:
        assert (column.rank, column.coords, column.comm) == (None, None, MPI.COMM_NULL)


def test_a_star_names_each_ranks_own_group():
    nodes = mw.Nodes((2, 2))
    assert nodes["*", :] == nodes[RANK // 2]
    assert nodes[..., "*"] == nodes[:, RANK % 2]
    assert mw.Template((4, 4), onto=nodes)[:, "*"].nodes.comm.allgather(RANK) == [RANK % 2, RANK % 2 + 2]


def test_a_template_section_stands_for_exactly_its_owners():
    blocks, cycles = mw.Template(10, "block"), mw.Template(10, "cyclic")
    sections = blocks[2:7], blocks[9], blocks[::9], cycles[3:6], blocks[5:5]
    assert [members(section.nodes) for section in sections] == [[0, 1, 2], [3], [0, 3], [0, 1, 3], []]
    with mw.task(cycles[3:6]) as member:
        if member:
            assert left_neighbour(3) == {0: 3, 1: 0, 3: 1}[RANK]


def test_ranks_outside_an_arrays_nodes_hold_nothing():
    u = mw.zeros(mw.Template(4, onto=mw.Nodes()[1::2]), "i2", shadow=1)
    u.padded = RANK
    u.reflect(periodic=True)
    assert u.padded.tolist() == [[0, 0], [3, 1, 1, 3], [2, 2], [1, 3, 3, 1]][RANK]
    assert (u.local.size, u.indices()[0].size, u.dtype) == (2 * (RANK % 2), 2 * (RANK % 2), "i2")
    assert u.owner(3) == 1


def test_disjoint_tasks_run_at_their_own_pace():
    with mw.task(mw.Nodes((2, 2))["*", :]) as member:
        assert member and mw.Nodes().size == 2
        for _ in range(1 + RANK // 2 * 3):
            assert left_neighbour(6) == RANK ^ 1
    assert left_neighbour(6) == (RANK - 1) % 4


def test_tasks_nest_and_end_on_errors():
    nodes = mw.Nodes()
    with mw.task(nodes[1:]) as outer:
        with mw.task(mw.Nodes()[1:]) as inner:
            assert (outer, inner) == (RANK > 0, RANK > 1)
            if inner:
                assert left_neighbour(2) == 5 - RANK
        with pytest.raises(KeyError), mw.task(nodes[1]):
            raise KeyError
        assert mw.Nodes() == nodes[1:]
        with pytest.raises(ValueError, match="are executing"), mw.task(nodes[:2]):
            pass
    assert mw.Nodes() == nodes


def test_collectives_that_a_task_would_leave_hanging_raise():
    u = mw.zeros(8, shadow=1)
    u.reflect()
    with mw.task(u.nodes[:2]) as member:
        for collective in (
            u.reflect,
            u.reduce_shadow,
            lambda: mw.reflect_init(u),
            lambda: mw.zeros(u.template),
        ):
            with pytest.raises(ValueError, match="are executing" if member else "if member"):
                collective()
        if not member:
            with pytest.raises(ValueError, match="if member"):
                mw.zeros(8)
    u.reflect()
    assert left_neighbour(u.template) == (RANK - 1) % 4


def test_tasks_hold_across_communicators():
    half, backwards = WORLD.Split(RANK // 2), WORLD.Split(0, -RANK)
    pair, everyone = mw.Nodes(comm=half), mw.Nodes(comm=backwards)
    with mw.task(mw.Nodes((2, 2))["*", :]):
        assert left_neighbour(mw.Template(4, onto=pair)) == RANK ^ 1
        with pytest.raises(ValueError, match="are executing"):
            mw.zeros(mw.Template(4, onto=everyone))
    assert left_neighbour(mw.Template(4, onto=everyone)) == (RANK + 1) % 4
    half.Free()
    backwards.Free()


def test_the_first_use_of_a_subset_can_be_interrupted_and_tried_again():
    comm = WORLD.Dup()
    three = mw.Nodes(comm=comm)[1:]
    if RANK == 1:
        threading.Timer(0.1, signal.raise_signal, [signal.SIGINT]).start()
        with pytest.raises(KeyboardInterrupt):
            mw.barrier(on=three)
    WORLD.Barrier()
    assert mw.reduction(RANK, on=three) == [0, 6, 6, 6][RANK]
    comm.Free()


@pytest.mark.mpi_ranks(2, 3, 4)
@pytest.mark.parametrize("meet", [mw.barrier, mw.sync_all])
def test_sibling_tasks_meet_in_a_barrier(meet):
    nodes, flags = mw.Nodes(), mw.Coarray(dtype=int)
    for step, together in enumerate([nodes, nodes[:2], nodes[:2]], 1):
        with mw.task(nodes[0]) as member:
            if member:
                flags[0].atomic_define(step)
                meet(together)
                assert mw.reduction(1) == 1
        with mw.task(nodes[1:]) as member:
            if member:
                meet(together)
                assert not together.is_member or flags[0].atomic_ref() >= step
                assert mw.reduction(1) == nodes.size - 1
    mw.sync_all()


@pytest.mark.mpi_ranks(2, 3)
def test_a_barrier_that_the_sibling_task_skips_raises():
    nodes = mw.Nodes()
    with pytest.raises(ValueError, match="ranks differ in operation"):
        with mw.task(nodes[0]) as member:
            if member:
                mw.barrier(nodes)
        mw.reduction(1)

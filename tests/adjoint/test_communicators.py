"""One record across several communicators and sets of nodes."""

import gc
import weakref
from functools import reduce

import numpy as np
import pytest
from mpi4py import MPI

import middleware as mw
from middleware.context.context import context_of
from support.derivatives import LEFT, RANK, RIGHT, SIZE, SKEW, WORLD, check, check_smooth, mix

pytestmark = pytest.mark.mpi_ranks(2, 4)
IN_PLACE = MPI.IN_PLACE


@pytest.fixture
def row_and_column():
    comms = WORLD.Split(RANK // 2, -RANK), WORLD.Split(RANK % 2)
    yield comms
    for comm in comms:
        comm.Free()


def test_calls_on_rows_and_columns_share_one_record(row_and_column):
    def program(calls, x, y, u):
        row = calls.on(row_and_column[0])
        column = row.on(row_and_column[1])
        row.Allreduce(x, y)
        mix(calls, x, y)
        pending = [column.Isend(x, (column.comm.rank + 1) % column.comm.size), column.Iscan(IN_PLACE, y[1:])]
        pending += [calls.Isend(x, RIGHT), calls.Irecv(u.local[:3], LEFT), column.Irecv(u.local[3:])]
        row.Sendrecv_replace(y[:1], 1 - row.comm.rank)
        mw.Request.Waitall(pending)
        row.reflect(u, periodic=True)
        column.Barrier()
        calls.on(calls.comm).Bcast(y, 1)

    check(program, [np.zeros(3), np.zeros(3), mw.zeros(6 * SIZE, shadow=1)])


def test_a_rank_outside_a_communicator_takes_no_part():
    others = WORLD.Split(0 if RANK else MPI.UNDEFINED, -RANK)

    def program(calls, x, y):
        if others:
            some = calls.on(others)
            some.Scan(x, y)
            some.Sendrecv_replace(x, (others.rank + 1) % others.size)
        calls.Allreduce(IN_PLACE, y)

    check(program, [np.zeros(3), np.zeros(3)])
    others.free()


def test_any_of_them_activates_records_reverses_and_clears(row_and_column):
    tape = mw.Tape(row_and_column[0])
    column = tape.on(row_and_column[1])
    x = column.active(np.ones(1))
    for calls in tape, column:
        calls.Allreduce(IN_PLACE, x)
    column.record(lambda: None)
    x.adjoint = RANK == 0
    column.reverse()
    assert (x.value, x.adjoint) == (SIZE, 1)
    column.zero_adjoints()
    column.clear()
    assert not (x.adjoint or tape._steps)


@pytest.mark.parametrize("first", [WORLD, MPI.COMM_SELF], ids=["world", "self"])
def test_a_mistake_among_some_ranks_raises_on_all(row_and_column, first):
    row = mw.Tape(first).on(row_and_column[0])
    tape, x, y = row.on(WORLD), row.active(np.ones(1)), row.active(np.zeros(1))
    tape.on(row_and_column[1])
    row.Recv(y, paired_with="Ssend" if RANK == 0 else None) if row.comm.rank else row.Send(x, 1)
    tape.Sendrecv(x, RIGHT, 0, y, LEFT)
    y.adjoint = 1
    with pytest.raises(ValueError, match="paired_with='Ssend'"):
        tape.reverse()
    assert (x.adjoint, y.adjoint) == (0, 1)
    tape.clear()
    tape.reverse()
    for error, text, comm in [
        (TypeError, "their .comm", mw.Nodes()),
        (TypeError, "comm=None", None),
        (ValueError, "COMM_NULL", MPI.COMM_NULL),
    ]:
        with pytest.raises(error, match=text):
            tape.on(comm)


def test_a_freed_communicator_is_reversed_and_then_let_go():
    tape, comm = mw.Tape(), WORLD.Dup()
    x, context = tape.active(np.ones(1)), weakref.ref(context_of(comm))
    tape.on(comm).Allreduce(IN_PLACE, x)
    comm.Free()
    for _ in range(2):
        x.adjoint = 1
        tape.reverse()
        assert x.adjoint == SIZE
        mw.Tape(other := WORLD.Dup())  # the first use of a communicator frees those that are unused
        other.Free()
    tape.clear()
    gc.collect(1)
    assert context() is None


@pytest.mark.parametrize("async_id", [None, 3])
def test_sums_and_broadcasts_over_rows_and_columns(async_id):
    nodes = mw.Nodes((-1, 2))

    def program(calls, x, y, large):
        assert calls.reduction(x, "+", nodes["*", :], async_id) is x
        assert calls.bcast(y, nodes[-1, "*"], nodes[:, "*"], async_id) is y
        calls.reduction(large, MPI.SUM, async_id=async_id)
        mw.wait_async(3)
        mix(calls, x, y)
        with mw.task(nodes[:, 1]) as member:
            if member:
                calls.reduction(x, async_id=async_id)
        calls.bcast(large[::2], 1, nodes[0, :], async_id)
        mw.wait_async(3)

    check(program, [np.zeros((2, 3)), np.zeros((2, 3), order="F"), np.zeros(9000)])


@pytest.mark.parametrize("async_id", [None, 3])
def test_products_and_operators_over_some_nodes(async_id):
    def program(calls, x, y):
        calls.reduction(x, SKEW, mw.Nodes()[1:], async_id)
        calls.reduction(y, "prod", async_id=async_id)
        mw.wait_async(3)

    def model(xs, ys):
        xs[1:], ys[:] = reduce(SKEW.function, xs[1:]), ys.prod(axis=0)
        return xs, ys

    check_smooth(program, model, 5)


def test_extremes_share_among_ties_unless_a_location_breaks_them():
    for op, descending, share in [
        ("max", False, 1 / SIZE),
        ("firstmin", False, RANK == 0),
        ("firstmax", True, RANK == SIZE - 1),
    ]:
        tape, location = mw.Tape(), None if op == "max" else np.array([RANK])
        x = tape.active(np.ones(1))
        tape.reduction(x, op, location=location, descending=descending)
        assert location is None or location == descending * (SIZE - 1)
        x.adjoint = RANK == 1
        tape.reverse()
        assert x.adjoint == share


def test_passive_values_pass_through_or_are_constants(row_and_column):
    tape = mw.Tape()
    assert tape.reduction((1, 2)) == (SIZE, 2 * SIZE) and tape.bcast({"dt": RANK}, 1) == {"dt": 1}
    assert tape.on(row_and_column[0]).reduction(1) == 2
    assert not tape._steps
    counts = tape.reduction(np.ones(1, int), async_id=0)
    x = tape.active(np.ones(1))
    for async_id in 0, None:
        mw.wait_async(0)
        tape.reduction(x if RANK else x.value, async_id=async_id)
    x.adjoint = 1
    tape.reverse()
    assert (counts, x.value, x.adjoint) == (SIZE, SIZE**2, (SIZE - 1) ** 2 if RANK else 1)


@pytest.mark.parametrize("async_id", [None, 3])
def test_a_mistake_on_one_node_raises_on_all(async_id):
    tangent, odd = mw.Tangent(), RANK == 1
    x, foreign = (calls.active(np.full((2, 3), 7.0)) for calls in (tangent, mw.Tape()))
    for error, text, name, arguments in [
        (ValueError, "differ in shape", "reduction", (x.T if odd else x,)),
        (ValueError, "differ in op", "reduction", (x, "max" if odd else "min")),
        (ValueError, "has no derivative", "reduction", (x, "and")),
        (TypeError, "needs location", "reduction", (x, "firstmax" if odd else "sum")),
        (TypeError, "pass one NumPy array", "reduction", (1.0 if odd else x,)),
        (TypeError, "pass one NumPy array", "reduction", ((1.0, x),)),
        (TypeError, "pass one NumPy array", "bcast", (None if odd else x,)),
        (ValueError, "value was made active by another", "reduction", (foreign if odd else x,)),
        (IndexError, "root 99", "bcast", (x, 99 * odd)),
    ]:
        with pytest.raises(error, match=text):
            getattr(tangent, name)(*arguments, async_id=async_id)
            mw.wait_async(3)
    assert (x.value == 7).all()

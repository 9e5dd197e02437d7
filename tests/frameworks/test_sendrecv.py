"""The messages of a framework's sendrecv, without a framework."""

from functools import partial

import numpy as np
import pytest
from mpi4py import MPI

import middleware as mw
from middleware.adjoint import sendrecv_maps
from middleware.adjoint.maps import REVERSE, TANGENT
from middleware.binding._core import COUNTS
from support.derivatives import LEFT, RANK, RIGHT
from support.interrupts import Alarm, interrupting
from support.ndarray_functions import ndarray_functions

pytestmark = pytest.mark.mpi_ranks(2)
equal = np.testing.assert_array_equal
RUNS = 5  # the last of them in C alone


@pytest.fixture
def comm():
    """With no private duplicate, until it is wrapped."""
    yield (made := MPI.COMM_WORLD.Dup())
    made.free()


def ring(comm, size=3):
    """The map, after one run."""
    ndarray_functions(maps := []).sendrecv(np.zeros(size), RIGHT, LEFT, 0, comm)
    return maps[0]


@pytest.mark.parametrize("is_wrapped", [False, True])
@pytest.mark.parametrize("size", [0, 3, 100_000])
def test_the_other_end_may_be_plain_mpi(comm, is_wrapped, size, caplog):
    if is_wrapped:
        mw.Comm(comm)
    x = np.arange(1.0 * size)
    if RANK == 0:
        map = ring(comm, size)
        sendrecv_maps._say_unchecked.cache_clear()
        for run in range(RUNS):
            (result,), number = map([x + run])
            equal(result, -x - run)
            for step in TANGENT, REVERSE:
                equal(map.then(step)([x], number)[0][0], -x)
        assert caplog.text.count("first wrap the communicator") == (not is_wrapped)
    else:
        for _ in range(1 + 3 * RUNS):
            comm.Recv(x, 0, status=(status := MPI.Status()))
            assert status.count == x.nbytes
            comm.Send(-x, 0)


def test_adjoints_may_come_in_any_order_but_the_same_on_both_ends(comm):
    mw.Comm(comm)
    map, x = ring(comm), np.arange(3.0)
    for _ in range(RUNS):
        numbers = [map([x])[1] for _ in range(2)]
        for number in numbers:
            equal(map.then(REVERSE)([x + RANK], number)[0][0], x + RIGHT)
    with pytest.raises(ValueError, match="the message of another call"):
        map.then(REVERSE)([x], numbers[RANK])
    with pytest.raises(ValueError, match=r"use join\(loss, result\)"):
        (map.then(REVERSE) if RANK else map)([x], numbers[0])
    equal(map([x + RANK])[0][0], x + LEFT)


@pytest.mark.parametrize("sizes", [(0, 3), (3, 100_000)])
def test_a_message_of_another_size_is_refused_and_taken_away(comm, sizes):
    sendrecv = partial(ndarray_functions().sendrecv, dest=RIGHT, source=LEFT, comm=comm)
    sendrecv(np.ones(sizes[RANK]), shape=sizes[LEFT])
    with pytest.raises(ValueError, match=f"rank {LEFT} sent {8 * sizes[LEFT]} bytes"):
        sendrecv(np.ones(sizes[RANK]))
    equal(sendrecv(np.full(sizes[RANK], 2.0), shape=sizes[LEFT]), np.full(sizes[LEFT], 2))


def test_an_interrupted_call_bars_others_until_it_is_repeated(comm):
    other, map, x = ring(comm, 1), ring(comm), np.arange(3.0)
    if RANK == 0:
        with pytest.raises(Alarm), interrupting(Alarm):
            map([x])
        for call in partial(other, [x[:1]]), partial(map, [2 * x]):
            with pytest.raises(MPI.Exception, match="Repeat that call first"):
                call()
    comm.Barrier()
    for count in 3, 4:
        (result,), number = map([x + RANK])
        assert (result.tolist(), divmod(number, COUNTS)) == ((x + LEFT).tolist(), (count, count))


def test_a_freed_communicator_is_refused(comm):
    map = ring(comm)
    comm.Free()
    with pytest.raises(TypeError, match="pass a live intracommunicator"):
        map([np.ones(3)])

"""What is particular to nonblocking collectives. `test_collectives.py` checks the derivative of each."""

import numpy as np
import pytest
from mpi4py import MPI

import middleware as mw
from support.derivatives import LEFT, RANK, RIGHT, SIZE, WORLD, check, mix

pytestmark = pytest.mark.mpi_ranks(2, 3)
IN_PLACE = MPI.IN_PLACE


@pytest.mark.parametrize("size", [2, 30_000])
def test_waits_in_another_order_on_each_rank_around_other_calls(size):
    def program(calls, a, b, c, d, e):
        requests = [calls.Iallreduce(a, b), calls.Ibcast(c, 1), calls.Iscan(IN_PLACE, d), calls.Ibarrier()]
        requests = [requests[k] for k in np.random.default_rng(RANK).permutation(4)]
        mix(calls, e, a)
        mw.Request.Waitall(requests[:RANK])
        calls.Allreduce(IN_PLACE, e)
        for request in requests[RANK:]:
            while not request.Test():
                pass
        mix(calls, a, b)

    check(program, [np.zeros(size) for _ in range(5)])


@pytest.mark.parametrize("size", [2, 30_000])
def test_neither_the_start_nor_its_reverse_waits_and_a_plain_call_holds_nobody_up(size):
    def program(calls, a, b, c):
        if RANK == 1:
            calls.Recv(c, 0)
        request = calls.Iallreduce(a, b)
        if RANK == 0:
            calls.Ssend(c, 1)
            WORLD.Recv(bytearray(), 1, 9)
        request.Wait()
        if RANK == 1:
            WORLD.Send(b"", 0, 9)

    check(program, [np.zeros(size) for _ in range(3)])


def test_passive_data_on_all_ranks_or_some():
    tape, bits, text = mw.Tape(), np.array([1 << RANK]), bytearray(b"no" if RANK else b"ok")
    largest, x, y = np.array([float(RANK)]), tape.active(np.ones(1)), tape.active(np.zeros(SIZE))
    requests = [tape.Iscan(IN_PLACE, bits, MPI.BOR), tape.Ibcast(text)]
    requests += [tape.Iallreduce(IN_PLACE, largest, MPI.MAX)]
    requests += [tape.Igather(x if RANK % 2 else np.ones(1), y if RANK == 0 else None)]
    mw.Request.Waitall(requests)
    assert (bits, text, largest) == (2 ** (RANK + 1) - 1, b"ok", SIZE - 1)
    y.adjoint = 5
    tape.reverse()
    assert x.adjoint == 5 * (RANK % 2)


def test_passive_buffers_are_read_as_by_mpi4py():
    found, expected = [], []
    for calls, results in (mw.Tape(), found), (WORLD, expected):
        table, text = np.arange(6.0).reshape(2, 3).T + RANK, np.full(2, RANK, "u1")
        results += np.zeros((SIZE, 6)), np.zeros((6, SIZE), order="F"), text, np.zeros(SIZE, "l")
        calls.Iallgather(table, results[0]).Wait()
        calls.Ialltoall([results[0], MPI.BYTE], [results[1], MPI.BYTE]).Wait()
        calls.Ibcast(text if RANK else bytearray(b"ok")).Wait()
        calls.Igather(np.array([RANK], "q"), [results[3], MPI.LONG_LONG]).Wait()
    np.testing.assert_equal(found, expected)


@pytest.mark.parametrize("kind", [mw.Tape, mw.Tangent])
def test_a_mistake_on_one_rank_raises_on_all_and_leaves_them_in_step(kind):
    calls, odd = kind(), RANK == 1
    x, y = calls.active(np.ones(2)), calls.active(np.zeros(2 * SIZE))
    large = calls.active(np.zeros(50_000))
    for error, text, start in [
        (ValueError, "differ in count", lambda: calls.Ibcast([large, 50_000 - 49_000 * odd])),
        (ValueError, "differ in root", lambda: calls.Ibcast(y, int(odd))),
        (ValueError, "differ in dtype", lambda: calls.Ibcast(np.ones(2 * SIZE, int) if odd else y)),
        (ValueError, "differ in dtype", lambda: calls.Ibcast(bytearray(16 * SIZE) if odd else y)),
        (TypeError, "call .comm.Ibcast", lambda: calls.Ibcast(np.zeros(2 * SIZE, "f2") if odd else y)),
        (ValueError, "Fortran order", lambda: calls.Ibcast(np.zeros((2, SIZE), order="F") if odd else y)),
        (ValueError, "differ in operation", lambda: (calls.Iscan if odd else calls.Iallreduce)(x, y[:2])),
        (ValueError, "make the counts agree", lambda: calls.Igatherv([x, 1 + odd], [y, 1])),
        (ValueError, "2 cells where the other has 1", lambda: calls.Igather(x, y[:SIZE])),
        (ValueError, "no derivative", lambda: calls.Iallreduce(x, y[:2], MPI.LOR if odd else MPI.SUM)),
        (TypeError, "pass a NumPy array", lambda: calls.Iallreduce(1.0 if odd else x, y[:2])),
        (ValueError, "another call", lambda: (calls.Allreduce if odd else calls.Iallreduce)(x, y[:2])),
    ]:
        with pytest.raises(error, match=text):
            start().Wait()
    assert not y.value.any() and calls.comm.bcast(RANK + 5) == 5
    calls.Iallreduce(x, y[:2]).Wait()
    assert y.value[0] == SIZE
    if kind is mw.Tape:
        y.adjoint = 1
        calls.reverse()
        assert x.adjoint[0] == SIZE


def test_reverse_refuses_one_in_flight_and_a_failed_reverse_leaves_nothing():
    tape, faults = mw.Tape(), [0]
    x = tape.active(np.ones(1))
    request = tape.Iallreduce(IN_PLACE, x)
    with pytest.raises(MPI.Exception, match=r"outstanding, such as Iallreduce"):
        tape.reverse()
    tape.record(lambda: faults and 1 / faults.pop())
    request.Wait()
    x.adjoint = 100
    with pytest.raises(ZeroDivisionError):
        tape.reverse()
    x.adjoint = 1
    tape.reverse()
    assert x.adjoint == SIZE


def test_one_in_flight_outlasts_an_idup_and_the_first_array():
    plain = WORLD.Dup()
    tape = mw.Tape(plain)
    x, y = tape.active(np.ones(1)), tape.active(np.ones(1))
    copy, duplication = tape.comm.Idup()
    request = tape.Iallreduce(IN_PLACE, x)
    tape.Barrier()
    if RANK == 0:
        request.Wait()
    mw.Nodes(comm=plain)
    mw.Request.Waitall([request, duplication])
    tape.Sendrecv(x, RIGHT, 0, y, LEFT)
    y.adjoint = 1
    tape.reverse()
    assert (y.value, x.adjoint) == (SIZE, SIZE)
    copy.Free()
    plain.Free()

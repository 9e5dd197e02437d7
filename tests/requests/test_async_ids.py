import numpy as np
import pytest
from mpi4py import MPI

import middleware as mw
from support.requests import completed, raises_mpi, ring

pytestmark = pytest.mark.mpi_ranks(1, 2)


def test_any_number_of_ids_and_operations(comm):
    left, right = ring(comm)
    received = np.zeros(1200)
    for _ in range(2):
        received[:] = -1
        for k in range(len(received)):
            requests = comm.Irecv(received[k : k + 1], left, k), comm.Isend(np.array([k + 0.0]), right, k)
            mw.join_async(min(k, 600) * 511 - 2**70, *requests)
        mw.wait_async(*(np.arange(601, dtype=object) * 511 - 2**70))
        assert received.tolist() == list(range(len(received)))


def test_ids_are_independent_and_unknown_ones_are_over():
    slow, quick = mw.Grequest.Start(), completed()
    mw.join_async(1, quick, slow)
    mw.join_async(np.int64(2), other := completed())
    assert mw.test_async(2) and not other
    assert not mw.test_async(1) and quick
    assert mw.test_async(3) and mw.wait_async(3) is None
    slow.Complete()
    assert mw.test_async(1) and not (slow or quick)


def test_an_id_stands_for_one_round_of_a_persistent_request(comm):
    with comm.Recv_init(bytearray(1)) as request:
        with raises_mpi(MPI.ERR_REQUEST, "Start it first"):
            mw.join_async(1, request)
        request.Start()
        mw.join_async(1, request)
        comm.Send(b"a", comm.rank)
        request.Wait()
        request.Start()
        mw.join_async(2, request)
        mw.wait_async(1)
        assert not mw.test_async(2)
        comm.Send(b"b", comm.rank)
        mw.wait_async(2)
        request.Start()
        request.Cancel()


@pytest.mark.parametrize("wait", [mw.wait_async, mw.test_async])
def test_an_error_is_raised_once_and_pending_operations_stay(wait):
    pending, good = mw.Grequest.Start(), completed()
    mw.join_async(4, pending, mw.Grequest.Start(poll_fn=lambda _: 1 / 0), good)
    with raises_mpi(MPI.ERR_OTHER, "ZeroDivisionError"):
        wait(4)
    assert not good and not mw.test_async(4)
    pending.Complete()
    assert mw.test_async(4) and not pending


def test_bad_arguments_leave_the_ids_as_they_were():
    mw.join_async(1, request := completed())
    for call in lambda: mw.wait_async(1, "a"), lambda: mw.test_async(1.5), lambda: mw.join_async(None):
        with pytest.raises(TypeError, match="async_id="):
            call()
    with pytest.raises(TypeError, match="pass a request"):
        mw.join_async(1, [request])
    assert request and mw.test_async(1) and not request

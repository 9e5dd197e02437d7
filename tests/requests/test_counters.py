"""Parents, completion callbacks and asyncio."""

import asyncio
import sys

import numpy as np
import pytest
from mpi4py import MPI

import middleware as mw
from support.requests import completed, raises_mpi, ring

pytestmark = pytest.mark.mpi_ranks(1, 2)


def test_a_parent_completes_with_its_last_child(comm):
    late, statuses = mw.Grequest.Start(), []
    inner = mw.when_all([comm.irecv(tag=5), late], statuses)
    parent = mw.when_all([inner, completed("first"), MPI.REQUEST_NULL, mw.when_all([])])
    comm.ssend("message", comm.rank, 5)
    assert not parent.Test()
    late.complete("last")
    assert parent.wait() == [["message", "last"], "first", None, []]
    assert statuses[0].tag == 5 and not (parent or inner or late)


def test_a_parent_ignores_a_later_round_of_its_child(comm):
    with comm.Recv_init(bytearray(1)) as child:
        child.Start()
        parent = mw.when_all([child])
        comm.Send(b"a", comm.rank)
        child.Wait()
        child.Start()
        assert parent.Test() and not child.Test()
        parent = mw.when_all([child], statuses := [])
        parent.Cancel()
        assert parent.Wait() and statuses[0].cancelled


def test_the_error_of_a_child_reaches_the_parent():
    child = mw.Grequest.Start(poll_fn=lambda _: 1 / 0)
    with raises_mpi(MPI.ERR_IN_STATUS, "ZeroDivisionError"):
        mw.when_all([completed(), child]).Wait()


def test_a_pending_child_does_not_hide_the_error_of_a_later_one():
    pending, statuses = mw.Grequest.Start(), []
    with raises_mpi(MPI.ERR_IN_STATUS, "ZeroDivisionError"):
        mw.when_all([pending, mw.Grequest.Start(poll_fn=lambda _: 1 / 0)], statuses).Wait()
    assert [status.error for status in statuses] == [MPI.ERR_PENDING, MPI.ERR_OTHER]
    pending.complete(3)
    assert pending.wait() == 3


def test_a_callback_runs_once_in_any_wait_and_sees_the_data(comm):
    left, right = ring(comm)
    received, seen = np.zeros(1), []
    with comm.Recv_init(received, left) as receive:
        receive.add_done_callback(lambda request: seen.append((request, received[0])))
        for value in 4.0, 5.0:
            receive.Start()
            comm.Send(np.array([value]), right)
            mw.Grequest.Start(poll_fn=lambda request: seen and request.Complete()).Wait()
            receive.Wait()
    assert seen == [(receive, 4.0)]
    for request in completed(), mw.Request():
        request.Get_status()
        request.add_done_callback(seen.append)
        assert seen[-1] is request


def test_callbacks_can_chain_rounds(comm):
    received, seen = np.zeros(1), []

    def again(request):
        request.Wait()
        seen.append(received[0])
        if len(seen) < 3:
            request.Start()
            request.add_done_callback(again)

    with comm.Recv_init(received, comm.rank) as receive:
        receive.Start()
        receive.add_done_callback(again)
        mw.Request.Waitall([comm.Issend(np.array([k + 1.0]), comm.rank) for k in range(3)])
        receive.Wait()
    assert seen == [1, 2, 3]


def test_the_exception_of_a_callback_reaches_the_waiter_or_is_reported(monkeypatch):
    request = mw.Grequest.Start()
    request.add_done_callback(lambda _: 1 / 0)
    request.Complete()
    assert mw.Request().Test()
    with raises_mpi(MPI.ERR_OTHER, "callback raised ZeroDivisionError"):
        request.Wait()

    monkeypatch.setattr(sys, "unraisablehook", (reported := []).append)
    mw.when_all([]).add_done_callback(lambda _: 1 / 0)
    assert mw.Request().Test() and isinstance(reported[0].exc_value.__cause__, ZeroDivisionError)


def test_requests_can_be_awaited_side_by_side(comm):
    left, right = ring(comm)

    async def send_later():
        await asyncio.sleep(0.01)
        await comm.isend(comm.rank, right)
        with comm.Send_init(b"ab", right, 1) as send:
            send.Start()
            await send

    async def main():
        native = mw.when_all([MPI.Intracomm(comm).Irecv(text, left, 1)])
        slept = mw.Grequest.Start(wait_fn=lambda batch, timeout: batch[0].complete("woke"))
        return await asyncio.gather(comm.irecv(source=left, tag=0), native, slept, send_later())

    text = bytearray(2)
    assert asyncio.run(main()) == [left, [None], "woke", None] and text == b"ab"


def test_a_cancelled_task_leaves_its_request_active():
    request = mw.Grequest.Start()

    async def main():
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(request, 0.01)
        request.complete(1)
        return await request

    assert asyncio.run(main()) == 1

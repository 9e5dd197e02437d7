"""Under ULFM: each trial kills the last rank, and the next runs on the shrunken communicator."""

import os
import signal
import sys
from contextlib import contextmanager, suppress

import numpy as np
import pytest
from mpi4py import MPI

import middleware as mw


def meet(comm):
    """Unlike a barrier, it ends on no rank before all have come, even if one then dies or revokes."""
    with suppress(MPI.Exception):
        comm.Agree(0)


def die_if_last(comm):
    meet(comm)
    if comm.rank == comm.size - 1:
        os.kill(os.getpid(), signal.SIGKILL)


@contextmanager
def fails_with(*classes):
    with pytest.raises(MPI.Exception) as caught:
        yield
    assert caught.value.Get_error_class() in classes, repr(caught.value)


def line(comm, columns=4):
    """Only one rank is a neighbour of the last."""
    u = mw.zeros(mw.Template((4 * comm.size, columns), onto=comm), shadow=(1, 0))
    u.reflect()
    return u


def blocking(comm):
    u = line(comm)
    die_if_last(comm)
    for _ in range(2):  # nobody revokes, and trying again fails too
        with fails_with(MPI.ERR_PROC_FAILED):
            for _ in range(100):
                u.reflect()


def asynchronous(comm):
    u, v = line(comm, 20_000), line(comm)
    die_if_last(comm)
    with fails_with(MPI.ERR_PROC_FAILED):
        for _ in range(100):
            u.reduce_shadow(async_id=0)
            v.reflect(async_id=0)
            mw.wait_async(0)


def polled(comm):
    request = mw.reflect_init(line(comm))
    die_if_last(comm)
    with fails_with(MPI.ERR_PROC_FAILED):
        for _ in range(100):
            request.Start()
            while not request.Test():
                pass


def revoked_by_a_live_rank(comm):
    """Each rank waits for rank 0 in another kind of call."""
    u, v, data = line(comm), line(comm), np.zeros(8)  # two, as different calls on one array are an error
    if comm.rank == 0:
        meet(comm)
        comm.Revoke()
        return
    receive = comm.Precv_init(data, 2, 0, 0)
    meet(comm)
    for call in (
        v.reflect if comm.rank == 1 else lambda: u.gather(None),
        lambda: mw.reduction(1.0, on=u.nodes),
    ):
        with fails_with(MPI.ERR_REVOKED):
            for _ in range(100):
                call()
    with fails_with(MPI.ERR_REVOKED):
        receive.Start()
        receive.Wait()


def in_a_reduction(comm):
    nodes = mw.Nodes(comm=comm)
    die_if_last(comm)
    with fails_with(MPI.ERR_PROC_FAILED):
        mw.reduction(1.0, on=nodes)


def partitioned(comm, size=64):
    """The last rank sends to rank 0 and receives from rank 1."""
    last, data = comm.size - 1, np.zeros(size)
    pairs = [(last, 0), (1, last)]
    sends = [comm.Psend_init(data.copy(), 4, to, 0) for by, to in pairs if by == comm.rank]
    receives = [comm.Precv_init(data, 4, by, 0) for by, to in pairs if to == comm.rank]

    def rounds(count):
        for _ in range(count):
            mw.Prequest.Startall(sends + receives)
            for send in sends:
                send.Pready_range(0, 3)
            for request in sends + receives:
                request.Wait()

    rounds(4)
    die_if_last(comm)
    if comm.rank < 2:
        with fails_with(MPI.ERR_PROC_FAILED):
            rounds(100_000)


def large_partitioned(comm):
    partitioned(comm, 400_000)


def wildcard(comm, start=None):
    data = np.zeros(1)
    request = comm.Recv_init(data) if start is None else start(data)
    if start is None:
        request.Start()
    die_if_last(comm)
    with fails_with(MPI.ERR_PROC_FAILED_PENDING):
        request.Wait()
    with fails_with(MPI.ERR_IN_STATUS):
        mw.Request.Waitall([request], statuses := [])
    assert statuses[0].error == MPI.ERR_PROC_FAILED_PENDING
    comm.Ack_failed()
    assert not request.Test()
    meet(comm)
    comm.Send(np.full(1, 7.0), (comm.rank + 1) % (comm.size - 1))
    request.Wait(status := MPI.Status())
    assert (data[0], status.source) == (7, (comm.rank - 1) % (comm.size - 1))


def nonblocking_wildcard(comm):
    wildcard(comm, comm.Irecv)


TRIALS = {
    "arrays": [revoked_by_a_live_rank, blocking, asynchronous, polled, in_a_reduction],
    "messages": [partitioned, large_partitioned, wildcard, nonblocking_wildcard],
}

if __name__ == "__main__":
    comm = mw.Comm(MPI.COMM_WORLD)
    for trial in TRIALS[sys.argv[1]]:
        trial(comm)
        comm = comm.Shrink()
        assert isinstance(comm, mw.Comm)
        u = line(comm)
        u.local = comm.rank
        u.reflect(periodic=True)
        assert (u.padded[0] == (comm.rank - 1) % comm.size).all()
        meet(comm)
    sys.stdout.write("survived\n")

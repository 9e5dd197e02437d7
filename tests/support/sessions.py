"""Programs with no world: `MPI4PY_RC_INITIALIZE=0 mpiexec -n 2 python -m support.sessions NAME`."""

import os
import shutil
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from mpi4py import MPI

import middleware as mw
from middleware.p2p import parting

from .coupled import exchange_in_every_mode, exchange_partitions
from .ndarray_functions import ndarray_functions
from .partitioned import Transfer
from .requests import raises_mpi, ring


def open_session(level="MULTIPLE"):
    info = MPI.Info.Create({"thread_level": f"MPI_THREAD_{level}"})
    session = MPI.Session.Init(info)
    group = session.Create_group("mpi://WORLD")
    plain = MPI.Intracomm.Create_from_group(group, "test")
    group.Free()
    info.Free()
    return session, plain


def everything():
    with raises_mpi(MPI.ERR_OTHER, "before MPI has started"):
        mw.Grequest.Start()
    session, plain = open_session()
    assert mw.Grequest.Start(poll_fn=lambda request: request.complete(3)).wait() == 3
    comm = mw.Comm(plain)
    for needs_world in (
        *(mw.Nodes, mw.barrier, mw.Tape, mw.Tangent),
        lambda: mw.zeros(4),
        lambda: mw.Comm(MPI.COMM_SELF),
        lambda: mw.Template(4, onto=MPI.COMM_WORLD),
        lambda: ndarray_functions([]).sendrecv(np.ones(1), 0, 0),
    ):
        with raises_mpi(MPI.ERR_COMM, "With a session alone"):
            needs_world()
    _messages(comm)
    _threads(comm)
    _buffers(session, comm)
    _arrays(comm)
    _derivatives(comm)
    _derivatives_across_communicators(comm)
    _handles_return(session)
    _frameworks(comm)
    if not (child := os.fork()):
        with raises_mpi(MPI.ERR_OTHER, "after a fork"):
            comm.Send_init(b"a", 0)
        os._exit(0)
    assert os.waitpid(child, 0)[1] == 0
    comm.Free()
    session.Finalize()

    session, plain = open_session()
    _leave_data_behind(mw.Comm(plain))
    session.Finalize()
    assert not MPI.Is_initialized()


def _messages(comm):
    half, (copy, request) = comm.Split(comm.rank), comm.Idup()
    request.Wait()
    between, cart = mw.Comm(half.Create_intercomm(0, comm, 1 - comm.rank)), comm.Create_cart([2], [True])
    exchange_in_every_mode(copy)
    exchange_partitions(comm)
    exchange_partitions(between, comm.rank)
    received = np.zeros(2)
    cart.Ineighbor_alltoall(np.array([1.0, 2.0]), received).Wait()
    assert received.tolist() == [2, 1]
    comm.Iallreduce(np.ones(2), received).Wait()
    assert received.tolist() == [2, 2]

    odd, data = MPI.DOUBLE.Create_resized(0, 16).Commit(), np.arange(4.0)
    with (
        comm.Psend_init([data, odd], 2, comm.rank) as send,
        comm.Precv_init(received, 1, comm.rank, 0) as receive,
    ):
        mw.Prequest.Startall([receive, send])
        send.Pready_range(0, 1)
        mw.Request.Waitall([receive, send])
    assert received.tolist() == [0, 2]
    odd.Free()
    if MPI.get_vendor()[0] == "Open MPI":
        with raises_mpi(MPI.ERR_UNSUPPORTED_OPERATION, "need MPI.COMM_WORLD"):
            mw.Comm(comm, local=True).Psend_init(data, 1, 0)
    for each in half, copy, between, cart:
        each.Free()


def _threads(comm):
    """Only at `THREAD_MULTIPLE` does a partition leave while the main thread is in a plain call."""
    with Transfer(8, 2, comm=comm) as t, ThreadPoolExecutor(1) as pool:
        t.start()
        pool.submit(t.ready).result()
        if t.receive:
            t.finish()
        comm.Barrier()
        t.finish()


def _buffers(session, comm):
    left, right = ring(comm)
    sent, room = np.arange(50_000.0), bytearray(500_000)

    def sends():
        with comm.Bsend_init(sent, right) as send:
            send.Start()
            send.Wait()
        comm.Recv(received := np.zeros_like(sent), left)
        assert np.array_equal(received, sent)

    for small in sent, sent[:1]:
        with raises_mpi(MPI.ERR_BUFFER):
            comm.Bsend(small, right)
    for owner in comm, mw, MPI, *[session] * (MPI.Get_version() >= (4, 1)):
        owner.Attach_buffer(room)
        if owner in (comm, session):  # they come before the process
            mw.Attach_buffer(bytearray(1))
        sends()
        comm.bsend(comm.rank, right)
        assert comm.recv(source=left) == left
        assert owner.Detach_buffer() is room
        mw.Detach_buffer()


def _arrays(comm):
    nodes, whole = mw.Nodes(comm=comm), np.arange(24.0).reshape(4, 6)
    u = mw.zeros(mw.Template(whole.shape, ["block", "*"], onto=nodes), shadow=(1, 0))
    v = mw.zeros(mw.Template(whole.shape, ["*", "cyclic"], onto=nodes))
    u.scatter(whole)
    u.reflect(periodic=(True, False))
    assert np.array_equal(u.padded, whole[u.indices(padded=True)[0].ravel() % 4])
    mw.gmove(v, u)
    assert np.array_equal(v.local, whole[:, comm.rank :: 2]) and v.sum() == whole.sum()

    with mw.task(nodes):
        folder = mw.bcast(tempfile.mkdtemp() if comm.rank == 0 else None)
        mw.save(f"{folder}/state", {"u": u}, async_id=1)
        mw.wait_async(1)
        u.save(path := f"{folder}/u.npy")
        assert np.array_equal(np.load(path), whole)
        coarray = mw.Coarray(1)
        coarray[1 - comm.rank][0] = mw.reduction(comm.rank + 1)
        mw.sync_all()
        assert coarray.local[0] == 3
        coarray.free()
    if comm.rank == 0:
        shutil.rmtree(folder)
    try:
        mw.zeros(mw.Template(4 + comm.rank, onto=nodes))
    except ValueError as error:
        assert "on rank 1" in str(error)
    else:
        raise AssertionError("the ranks differed unnoticed")


def _derivatives(comm):
    tape, other = mw.Tape(comm), 1 - comm.rank
    x, y = tape.active(np.arange(4.0)), tape.active(np.zeros(2))
    second_half = MPI.DOUBLE.Create_darray(
        2, 1, [4], [MPI.DISTRIBUTE_BLOCK], [MPI.DISTRIBUTE_DFLT_DARG], [2]
    ).Commit()
    tape.Sendrecv([x, 1, second_half], other, 0, y, other)
    y.adjoint = 1
    tape.reverse()
    second_half.Free()
    assert y.value.tolist() == [2, 3] and x.adjoint.tolist() == [0, 0, 1, 1]


def _handles_return(session):
    """MPI hands a freed handle out again, so a cycle that leaked would always get new ones."""
    group = session.Create_group("mpi://SELF")
    alone, seen = MPI.Intracomm.Create_from_group(group, "alone"), []
    for _ in range(30):
        comm = mw.Comm(alone.Dup())
        with comm.Send_init(b"a", 0) as send:
            seen.append((comm._context.channel.comm.py2f(), send.handle))
        comm.Free()
    assert all(len(set(handles)) < 20 for handles in zip(*seen, strict=True)), seen
    alone.Free()
    group.Free()


def _derivatives_across_communicators(comm):
    alone, ends = comm.Split(comm.rank), MPI.DOUBLE.Create_vector(2, 1, 2).Commit()
    tape, tangent = mw.Tape(alone), mw.Tangent(alone, "shadow")
    x, y = (calls.active(np.ones(3), np.ones(3)) for calls in (tape, tangent))
    for calls, data in (tape.on(comm), x), (tangent.on(comm), y):
        calls.reduction(data)
        calls.Iallreduce(MPI.IN_PLACE, [data, 1, ends]).Wait()
        calls.Sendrecv_replace(data, 1 - comm.rank)
    tape.reverse()
    assert x.adjoint.tolist() == y.tangent.tolist() == [4, 2, 4]
    ends.Free()
    alone.Free()


def _frameworks(comm):
    functions, x, other = ndarray_functions(), np.full(3, comm.rank + 1.0), 1 - comm.rank
    u = mw.zeros(mw.Template(2, onto=mw.Nodes(comm=comm)), shadow=1, periodic=True)
    for _ in range(2):  # the second run takes another way
        assert functions.reflect(x, u).tolist() == [other + 1, comm.rank + 1, other + 1]
        assert (functions.allreduce(x, comm=comm) == 3).all()
        assert (functions.sendrecv(x, other, other, comm=comm) == other + 1).all()
    for needs_world in lambda: functions.allreduce(x), lambda: functions.sendrecv(x, other, other):
        with raises_mpi(MPI.ERR_COMM, "With a session alone"):
            needs_world()


def _leave_data_behind(comm):
    """Rank 0 ends its session, and exits, long before rank 1 asks for the data."""
    data = np.full(100_000, 1.0 - comm.rank)
    if comm.rank == 0:
        comm.Attach_buffer(bytearray(10**6))
        comm.Bsend(data, 1)
    else:
        time.sleep(0.2)
        comm.Recv(received := np.zeros_like(data), 0)
        assert received.all()
    with comm.Precv_init(data, 2, 0, 1) if comm.rank else comm.Psend_init(data, 1, 1, 1) as request:
        request.Start()
        time.sleep(0.1) if comm.rank else request.Pready(0)
        request.Wait()
    assert data.all()


def exception():
    _, plain = open_session()
    comm = mw.Comm(plain)
    if comm.rank == 1:
        raise KeyError("only on rank 1")
    comm.Barrier()


def world_later():
    session, plain = open_session("SINGLE")
    exchange_partitions(mw.Comm(plain))
    MPI.Init_thread(MPI.THREAD_SINGLE)
    assert mw.reduction(1) == 2
    MPI.Finalize()
    session.Finalize()


if __name__ == "__main__":
    parting.SECONDS_FOR_OTHER_JOB = 60  # however busy the machine
    globals()[sys.argv[1]]()

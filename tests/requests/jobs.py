"""The scenarios of test_jobs.py: `mpiexec -n 2 python jobs.py NAME`."""

import asyncio
import dataclasses
import os
import signal
import sys
import threading
import time
from unittest import mock

import numpy as np
from mpi4py import MPI

import middleware as mw
from middleware.binding import _core
from middleware.requests import diagnosis


def raised_by(kind, call):
    try:
        call()
    except kind as error:
        return str(error)
    raise AssertionError(f"{call} did not raise {kind}")


def started(request):
    request.Start()
    return request


def timeouts():
    comm = mw.Comm(MPI.COMM_WORLD)
    comm.Attach_buffer(MPI.BUFFER_AUTOMATIC)
    reversed_comm = comm.Split(key=-comm.rank)
    if comm.rank == 1:
        comm.Barrier()
        comm.Send(b"a", 0, 7)
        comm.send("b", 0, 8)
        reversed_comm.send("c", 1)
        comm.Recv(bytearray(1 << 20), 0)
        return
    receive, other = started(comm.Recv_init(data := bytearray(1), 1, 7)), comm.irecv(source=1, tag=8)
    elsewhere, done = reversed_comm.irecv(source=0), started(comm.Send_init(b"", MPI.PROC_NULL))
    sleeper = mw.Grequest.Start(wait_fn=lambda batch, timeout: time.sleep(timeout))
    comm.Bsend(bytes(1 << 20), 1)
    mw.join_async(3, receive)

    async def wait_in_asyncio():
        await receive

    awaited = "Recv_init with tag 7 waiting for rank 1"
    brief = dataclasses.replace(diagnosis.settings(), timeout=0.01)  # start-up may take longer than this
    for call, beginning in [
        (receive.Wait, awaited),
        (other.wait, "irecv with tag 8 waiting for rank 1"),
        (elsewhere.Wait, "irecv with any tag waiting for rank 0 of a communicator in which this is rank 1"),
        (lambda: mw.Request.Waitall([receive, done]), f"Waitall: {awaited}: timed out"),
        (lambda: mw.Request.waitany([receive, other]), f"waitany: {awaited}; irecv with tag 8"),
        (lambda: mw.Request.Waitsome([receive]), f"Waitsome: {awaited}"),
        (lambda: mw.wait_async(3), f"wait_async(3): {awaited}"),
        (lambda: asyncio.run(wait_in_asyncio()), awaited),
        (comm.Detach_buffer, "Detach_buffer: a buffered send with tag 0 waiting for rank 1"),
        (sleeper.Wait, "Wait: Grequest waiting for a call of Complete"),
    ]:
        with mock.patch.object(diagnosis, "settings", return_value=brief):
            first, heading, *others = raised_by(TimeoutError, call).splitlines()
        assert first.startswith(beginning) and first.endswith("on rank 0 (MIDDLEWARE_TIMEOUT=0.01)"), first
        assert heading.startswith("also pending") and (awaited in first) != (f"  {awaited}" in others)
    comm.Barrier()
    mw.wait_async(3)
    assert data == b"a" and [other.wait(), elsewhere.wait()] == ["b", "c"]
    assert comm.Detach_buffer() is MPI.BUFFER_AUTOMATIC


def signals():
    comm = mw.Comm(MPI.COMM_WORLD)
    flag = np.zeros(1, np.int8)
    if comm.rank == 1:
        pid = comm.recv()
        for number in signal.SIGUSR1, signal.SIGUSR1, signal.SIGUSR1, signal.SIGINT, signal.SIGINT:
            comm.recv()
            time.sleep(0.15)
            os.kill(pid, number)
            if number == signal.SIGUSR1:
                comm.recv()
                comm.Send(flag, 0, 1)
        comm.recv()
        comm.Send(flag, 0, 7)
        comm.Send(flag, 0, 8)
        return
    signal.signal(signal.SIGINT, signal.default_int_handler)
    pending = [started(comm.Recv_init(flag.copy(), 1, 7)), comm.Irecv(flag.copy(), 1, 8)]
    comm.send(os.getpid(), 1)
    printed, print_report = threading.Event(), diagnosis._print

    def print_and_tell(text):
        print_report(text)
        printed.set()
        comm.send("printed", 1)

    def tell_once_the_wait_stands_still():
        while not _core.long_waits():
            time.sleep(0.01)
        comm.send("ready", 1)

    def in_our_wait():
        (teller := threading.Thread(target=tell_once_the_wait_stands_still)).start()
        mw.Request.Waitall([comm.Irecv(flag, 1, 1)])
        teller.join()

    def in_a_plain_call():
        comm.send("ready", 1)
        MPI.COMM_WORLD.Recv(flag, 1, 1)

    def computing():
        comm.send("ready", 1)
        while not printed.is_set():
            np.ones((200, 200)) @ np.ones((200, 200))
        comm.Recv(flag, 1, 1)

    with mock.patch.object(diagnosis, "_print", print_and_tell):
        for stay in in_our_wait, in_a_plain_call, computing:
            printed.clear()
            stay()
    for request in pending:
        raised_by(KeyboardInterrupt, lambda request=request: (comm.send("ready", 1), request.Wait()))
    comm.send("finish", 1)
    mw.Request.Waitall(pending)


def early_exit():
    comm = mw.Comm(MPI.COMM_WORLD)
    data = np.full(100_000, 1.0 - comm.rank)
    if comm.rank == 0:
        with comm.Psend_init(data, 2, 1, 0) as send:
            send.Start()
            send.Pready_range(0, 1)
            send.Wait()
        mw.Attach_buffer(MPI.BUFFER_AUTOMATIC)
        comm.Bsend(data, 1)
        comm.Isend(data, 1).Free()
        with comm.Send_init(data, 1) as send:
            send.Start()
        return
    with comm.Precv_init(data, 2, 0, 0) as receive:
        time.sleep(0.3)
        receive.Start()
        receive.Wait()
    for _ in range(3):
        comm.Recv(received := np.zeros_like(data), 0)
        assert data.all() and received.all()
    comm.Psend_init(data, 2, 0, 5)  # a handshake that comes when its peer is leaving


def early_exit_of_a_local_wrapper():
    comm = mw.Comm(MPI.COMM_WORLD, local=True)
    data = np.full(100_000, 1.0 - comm.rank)
    if comm.rank == 0:
        comm.Attach_buffer(MPI.BUFFER_AUTOMATIC)
        comm.Bsend(data, 1)
    else:
        time.sleep(0.3)
        comm.Recv(data, 0)
    assert data.all()


def untidy():
    """Rank 0 leaves while its large messages are still on their way."""
    comm = mw.Comm(MPI.COMM_WORLD).Create_cart([2]).Dup()
    column = MPI.DOUBLE.Create_vector(2, 1, 2).Commit()
    mw.Attach_buffer(MPI.BUFFER_AUTOMATIC)
    kept = [comm.Send_init(b"a", 0), comm.Bsend_init([np.zeros(3), 1, column], 0), mw.Grequest.Start()]
    kept += [
        started(comm.Recv_init(bytearray(1), tag=9)),
        started(comm.Recv_init(bytearray(1), 1 - comm.rank, 9)),
    ]
    if MPI.Get_version() >= (4, 0):
        kept.append(comm.Barrier_init())
    column.Free()
    globals()["kept"] = kept
    if comm.rank == 0:
        comm.Bsend(np.full(1 << 17, 1.0), 1, 1)
        comm.Isend(np.full(1 << 17, 2.0), 1, 2)
        comm.Isend(np.full(1 << 17, 3.0), 1, 3).Free()
        started(comm.Send_init(np.full(1 << 17, 4.0), 1, 4)).Free()
        return
    time.sleep(0.4)
    for tag in 1, 2, 3, 4:
        comm.Recv(received := np.zeros(1 << 17), 0, tag)
        assert (received == tag).all()


def finalize():
    comm = mw.Comm(MPI.COMM_WORLD)
    idle, native = comm.Send_init(b"", 0), comm.Isend(b"", MPI.PROC_NULL)
    native.Wait()
    if comm.rank == 0:
        left = [started(comm.Recv_init(bytearray(1), 1, 7)), mw.Grequest.Start()]
        left[1].Complete()
        left[1].Get_status()
    MPI.Finalize()
    calls = [
        idle.Start,
        idle.Wait,
        idle.Test,
        idle.Get_status,
        idle.Cancel,
        idle.Free,
        native.Wait,
        native.Free,
    ]
    calls += [mw.Grequest.Start, mw.wait_async, comm.Flush_buffer, comm.Free, lambda: mw.Comm(comm)]
    calls += [lambda: comm.Recv_init(bytearray(1)), lambda: comm.Bsend(b"", 0), lambda: mw.test_async(1)]
    calls += [lambda: comm.Isend(b"", 0), comm.irecv, comm.Ibarrier, comm.Improbe, comm.Dup, comm.Idup]
    for call in (
        mw.Prequest.Startall,
        mw.Request.Waitall,
        mw.Request.Testany,
        mw.Request.waitsome,
        mw.when_all,
    ):
        calls.append(lambda call=call: call([idle]))
    for call in calls:
        assert "after MPI.Finalize()" in raised_by(MPI.Exception, call)
    idle.free()


def exception():
    if MPI.COMM_WORLD.rank == 1:
        mw.Comm(MPI.COMM_WORLD if {}["only on rank 1"] else None)
    mw.Comm(MPI.COMM_WORLD)


def exception_beside_a_thread():
    comm = mw.Comm(MPI.COMM_WORLD)
    if comm.rank == 1:
        threading.Thread(target=comm.recv).start()
        raise KeyError("only on rank 1")
    comm.Barrier()


def beside_c():
    comm = mw.Comm(MPI.COMM_WORLD, local=True).Dup()
    comm.Attach_buffer(MPI.BUFFER_AUTOMATIC)
    column = MPI.DOUBLE.Create_vector(3, 1, 2).Commit()
    sent, received = np.arange(5.0), np.zeros(3)
    for tag, init in enumerate([comm.Send_init, comm.Ssend_init, comm.Rsend_init, comm.Bsend_init]):
        with init([sent, 1, column], 1, tag) as send, comm.Recv_init(received, 1, tag) as receive:
            for _ in range(2):
                sent += 1
                comm.Barrier()
                mw.Prequest.Startall([receive, send])
                mw.Request.Waitall([receive, send])
                assert np.array_equal(received, -sent[::2])
    column.Free()


def huge():
    comm = mw.Comm(MPI.COMM_WORLD)
    data = np.zeros(2**31 + 5, np.uint8)  # the sender's untouched pages take no memory
    marks = [0, 2**31 - 2, 2**31 - 1, 2**31, -1]
    if comm.rank == 0:
        data[marks] = 1, 2, 3, 4, 5
    with comm.Recv_init(data, 0) if comm.rank else comm.Send_init(data, 1) as request:
        started(request).Wait(status := MPI.Status())
    assert data[marks].tolist() == [1, 2, 3, 4, 5]
    assert comm.rank == 0 or status.Get_elements(MPI.BYTE) == data.size


if __name__ == "__main__":
    globals()[sys.argv[1]]()

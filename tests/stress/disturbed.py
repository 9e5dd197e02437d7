"""The scenarios of test_disturbances.py: `mpiexec -n 2 python disturbed.py NAME`."""

import atexit
import gc
import multiprocessing
import os
import resource
import signal
import sys
import threading
import time
import warnings
from pathlib import Path

import numpy as np
import pytest
from mpi4py import MPI

import middleware as mw
from middleware.binding import _core
from middleware.requests import diagnosis, early_exit
from middleware.requests.settings import settings

WORLD = MPI.COMM_WORLD
RANK, PEER = WORLD.rank, 1 - WORLD.rank
equal = np.testing.assert_array_equal


def in_a_child(function):
    child = multiprocessing.get_context("fork").Process(target=function)
    with warnings.catch_warnings(category=DeprecationWarning, action="ignore"):
        child.start()
    child.join()
    assert child.exitcode == 0


def rows(columns, comm=WORLD):
    return mw.zeros(mw.Template((4, columns), ("block", "*"), comm), shadow=(1, 0))


def a_child_frees_garbage():
    """It gives back a slot that the parent has since filled again, for a peer that is late."""
    gc.disable()
    garbage = [rows(10_000)]
    garbage[0].reflect(periodic=True)
    garbage.append(garbage)
    del garbage
    u = rows(10_000)
    u.local = RANK + 1
    if RANK == 0:
        go, went = os.pipe()
        if not (child := os.fork()):
            os.read(go, 1)
            gc.collect()
            os._exit(0)
        u.reflect(periodic=True, async_id=0)
        os.write(went, b"!")
        assert os.waitpid(child, 0)[1] == 0
    WORLD.Barrier()
    mw.wait_async(0) if RANK == 0 else u.reflect(periodic=True)
    equal(u.padded[[0, -1]], PEER + 1)


def a_child_reads_but_cannot_communicate():
    comm, u, coarray = mw.Comm(WORLD), rows(5), mw.Coarray(3)
    request, data = mw.reflect_init(u), np.zeros(1000)
    partitioned = comm.Psend_init(data, 1, 1) if RANK == 0 else comm.Precv_init(data, 1, 0, 0)

    def transfer(value):
        data[:] = -1 if RANK else value
        partitioned.Start()
        RANK or partitioned.Pready(0)
        partitioned.Wait()
        equal(data, value)

    def child():
        equal(coarray.local, 7)
        equal(u.local, 7)
        assert (u.owner((3, 0)), u.indices()[0][0, 0], comm.rank, comm.size) == (1, 2 * RANK, RANK, 2)
        assert mw.Nodes().rank == RANK and mw.Template(4, onto=WORLD).nodes.size == 2
        for call in [*array_calls(u, coarray), request.Start, partitioned.Start, comm.Barrier, comm.Dup]:
            with pytest.raises(MPI.Exception, match="forked child"):
                call()
        coarray.local[:] = 0
        vars(coarray).clear()
        raise SystemExit

    u.local = coarray.local = 7
    for value in range(4):
        transfer(value)
        u.reflect()
    in_a_child(child)
    mw.sync_all()
    equal(coarray[PEER][:], 7)
    transfer(9)


def array_calls(u, coarray):
    """All that communicate, including those that an earlier call has made ready to replay."""
    nodes, one = u.nodes, np.zeros(1)
    return [
        *(u.reflect, u.reduce_shadow, u.gather, u.expose, lambda: u.reflect(async_id=0)),
        *(lambda: u.scatter(np.zeros(u.shape)), lambda: u.save("never.npy"), lambda: u.load("never.npy")),
        *(lambda: mw.save("never", {}), lambda: mw.load("never"), lambda: mw.Series("never.pvd", dims="x")),
        *(lambda: mw.zeros(u.template), lambda: mw.zeros(4), lambda: mw.Array.from_local(one, 0, nodes)),
        *(lambda: mw.gmove(u, u[::-1]), lambda: mw.gmove(one, u[0, :1]), lambda: mw.gmove(u, 0, mode="in")),
        *(lambda: mw.gmove_init(u, 0), lambda: mw.reflect_init(u), lambda: mw.partitioned_reflect_init(u, 1)),
        *(lambda: mw.reduction(1, on=nodes), lambda: mw.bcast(1, on=nodes), lambda: mw.barrier(nodes)),
        *(mw.sync_all, mw.sync_memory, lambda: mw.sync_images(nodes), lambda: mw.post(nodes[0]), mw.wait),
        *(lambda: mw.Coarray(nodes=nodes), lambda: coarray[PEER][0], coarray.free, lambda: nodes[RANK].comm),
        *(lambda: mw.Nodes(comm=mw.Comm(MPI.COMM_SELF)), mw.wait_async),
    ]


def after_finalize():
    u, coarray = rows(5), mw.Coarray(3)
    u.reflect()
    mw.gmove(u, u[::-1])
    MPI.Finalize()
    for call in [*array_calls(u, coarray), mw.Nodes, lambda: mw.Template(4, onto=WORLD)]:
        with pytest.raises(MPI.Exception, match=r"after MPI\.Finalize"):
            call()


def megabytes(field):
    line = next(line for line in Path("/proc/self/status").read_text().splitlines() if line.startswith(field))
    return int(line.split()[1]) / 1024


def a_sender_with_a_slow_root():
    for columns, steps in (1 << 18, 25), (1 << 14, 300):
        u, before = rows(columns), None
        for step in range(steps):
            u.local = step
            if RANK == 0:
                time.sleep(0.3 * (step == 3))
            whole = u.gather()
            before = megabytes("VmRSS") if step == 2 else before
            assert RANK or (whole == step).all()
            assert RANK == 0 or step < 2 or megabytes("VmRSS") - before < 32


def a_receiver_that_has_started_holds_nobody_up():
    source, target = (mw.zeros(mw.Template(1 << 19, onto=mw.Nodes()[k])) for k in range(2))
    for step in range(5):
        source.local = step
        mw.gmove(target, source, async_id=0 if RANK else None)
    WORLD.Barrier()
    mw.wait_async(0)


def a_python_operator_in_another_thread():
    def add(first, second, _):
        time.sleep(0.0005)  # gives up the GIL, inside MPI
        np.frombuffer(second)[:] += np.frombuffer(first)

    def reduce():
        for _ in range(150):
            other.Iallreduce(MPI.IN_PLACE, total := np.ones(1), op).Wait()
            assert total == 2
        comm.Send(np.ones(1), RANK)

    comm, other, op = mw.Comm(WORLD), WORLD.Dup(), MPI.Op.Create(add, commute=True)
    with comm.Recv_init(np.zeros(1), RANK) as receive:
        receive.Start()
        (thread := threading.Thread(target=reduce)).start()
        receive.Wait()
    thread.join()
    op.Free()


def reports_beside_a_growing_tuple():
    """A tuple that is being built cannot be resized while a list of all objects holds it."""
    kept, reports = [[] for _ in range(100_000)], []
    diagnosis._print = reports.append
    rows(5)
    sys.setswitchinterval(1e-4)
    while len(reports) < 10:
        signal.raise_signal(signal.SIGUSR1)
        assert len(tuple(k for k in range(200_000))) == 2 * len(kept)
    assert all(report.startswith("pending") for report in reports)


def mailboxes_share_a_quarter_of_the_address_space():
    limit = int(megabytes("VmSize") + 3072) << 20
    resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
    kept = [rows(5, WORLD.Dup()) for _ in range(14)]
    with warnings.catch_warnings(action="error"):
        for u in kept:
            u.reflect()
    kept.append(mw.Coarray(1000))
    maps = Path("/proc/self/maps").read_text().splitlines()
    spans = [line.split()[0].split("-") for line in maps if "/dev/shm/middleware-" in line]
    assert len(spans) == 16 and sum(int(end, 16) - int(start, 16) for start, end in spans) <= limit // 4
    np.empty(1 << 30, np.uint8)
    with pytest.warns(RuntimeWarning, match="ulimit -v") as caught:
        mw.Coarray(_core.addresses_left() // 8)
        u = rows(5_000_000, kept[-2].nodes.comm)
        u.local = RANK
        u.reflect(periodic=True)
    equal(u.padded[0], PEER)
    assert len(caught) == 2 and not any("/dev/shm" in str(each.message) for each in caught)


def unequal_async_collectives():
    """After such a call its communicator is out of step, so each gets its own, and the job is aborted."""
    for call in mw.reduction, mw.bcast:
        for long_rank in 0, 1:
            nodes, memory = mw.Nodes(comm=WORLD.Dup()), np.full(400_000, RANK + 1.0)
            length = 300_000 if long_rank == RANK else 2000
            call(memory[:length], on=nodes, async_id=0)
            with pytest.raises(ValueError, match="another call"):
                mw.wait_async(0)
            for _ in range(300):
                WORLD.Barrier()
            equal(memory[length:], RANK + 1)
            gc.collect()
    print("intact", flush=True)
    WORLD.Barrier()
    os._exit(0)


def waits_for_a_rank_that_has_exited():
    u, nodes, comms = rows(5), mw.Nodes(), [mw.Nodes(comm=WORLD.Dup()) for _ in range(3)]
    tape = mw.Tape(WORLD.Dup())
    wrapped = mw.Comm(WORLD)
    assert mw.bcast(RANK, root=1) == 1
    if RANK == 1:
        u.local = 5
        u.reflect(async_id=0)
        sys.exit(0)
    time.sleep(0.2)
    u.reflect()
    equal(u.padded[-1], 5)
    diagnosis._SECONDS_BEFORE_ASKING_PEERS = 0
    calls = [u.reflect, lambda: mw.gmove(u, u[::-1]), lambda: mw.wait(1), lambda: mw.sync_images(1, nodes)]
    calls += [lambda: mw.reduction(1, on=comms[0]), lambda: mw.zeros(mw.Template(4, onto=comms[1]))]
    calls += [lambda: (mw.barrier(comms[2], async_id=1), mw.wait_async(1)), tape.reverse]
    for call in calls:
        with pytest.raises(MPI.Exception, match="rank 1 exited without making this call"):
            call()
    (receive := wrapped.Precv_init(np.zeros(1), 1, 1, 0)).Start()
    with pytest.raises(MPI.Exception, match="rank 1 is done with this communicator"):
        receive.Wait()
    print("told", flush=True)
    u.reflect()


def exits_before_a_plain_call():
    early_exit.SECONDS_BEFORE_NOTE = 1
    if RANK == 1:
        sys.exit(0)
    time.sleep(2.5)


def times_out_in_its_own_exit_hook():
    u = rows(5)
    if RANK == 0:
        vars(settings())["timeout"] = 0.1
        return atexit.register(u.reflect)
    WORLD.Recv(bytearray(1))


def an_exit_hook_fails_for_reasons_of_its_own():
    comm = mw.Comm(WORLD)
    if RANK == 0:
        comm.Isend(np.ones(1 << 18), 1).Free()
        return atexit.register(lambda: {}["its own"])
    time.sleep(0.3)
    comm.Recv(received := np.zeros(1 << 18))
    assert received.all()


def times_out_in_our_exit_hook():
    comm = mw.Comm(WORLD, local=True)
    if RANK == 0:
        comm.Attach_buffer(MPI.BUFFER_AUTOMATIC)
        comm.Bsend(bytes(1 << 22), 1)
        vars(settings())["timeout"] = 0.1
    if "finalize" in sys.argv:
        MPI.Finalize()


if __name__ == "__main__":
    globals()[sys.argv[1]]()

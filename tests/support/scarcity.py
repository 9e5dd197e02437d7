"""Jobs that use up, or might use up, MPI's communicators and windows. Run as `-m support.scarcity NAME`."""

import gc
import os
import sys
from contextlib import suppress
from itertools import count
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pytest
from mpi4py import MPI

import middleware as mw
from middleware.compat.vendor import IS_OPEN_MPI
from middleware.context.reclaiming import reclaim
from middleware.requests.engine import engine

from .memory import live_blocks

WORLD = MPI.COMM_WORLD


def all_that_are_left():
    taken = []
    with suppress(MPI.Exception):
        while True:
            taken.append(MPI.COMM_SELF.Dup())
    return taken


def communicators_in_use():
    """Up to a constant. Open MPI has too many to take them all, but gives each the lowest free number."""
    taken = [MPI.COMM_SELF.Dup() for _ in range(200)] if IS_OPEN_MPI else all_that_are_left()
    used = max(comm.py2f() for comm in taken) if IS_OPEN_MPI else -len(taken)
    for comm in taken:
        comm.Free()
    return used


def let_all_leave():
    gc.collect()
    for _ in range(10):
        reclaim()
        WORLD.Barrier()


def census():
    return {
        "blocks": live_blocks(),
        "communicators": communicators_in_use(),
        "windows": len(engine.window_slots),
        "mappings": Path("/proc/self/maps").read_text().count("middleware"),
        "files": len(os.listdir("/proc/self/fd")),
    }


def array(comm):
    u = mw.zeros(mw.Template((4 * comm.size,), onto=comm), shadow=1)
    u.reflect(periodic=True)
    return u


def exposed(comm):
    u = array(comm)
    u.expose()
    with mw.task(u.nodes[0]) as member:
        if member:
            mw.gmove(u[0], u[-1], mode="in")
    mw.sync_all(u.nodes)
    return u


def coarray(comm):
    a = mw.Coarray(2, int, comm)
    a[0].atomic_add(1, 0)
    mw.sync_all(a.nodes)
    return a


def subset(comm):
    nodes = mw.Nodes(comm=comm)
    with mw.task(nodes[comm.rank // 2 * 2 :][:2] if comm.size > 2 else nodes[comm.rank]):
        return mw.Nodes().comm, exposed(mw.Nodes())


def partitioned(comm):
    comm, right, left = mw.Comm(comm), (comm.rank + 1) % comm.size, (comm.rank - 1) % comm.size
    requests = [comm.Psend_init(np.ones(4), 2, right), comm.Precv_init(np.ones(4), 2, left, 0)]
    mw.Prequest.Startall(requests)
    requests[0].Pready_range(0, 1)
    mw.Request.Waitall(requests)
    return requests


def derivatives(comm):
    tape = mw.Tape(comm)
    tape.reflect(tape.active(array(comm)), periodic=True)
    tape.reverse()
    return tape, mw.Tangent(comm, mode="shadow")


def rounds(many):
    """Each round uses a new communicator. What was made on it is dropped before or after its `Free`."""

    def run(turns):
        for turn in range(turns):
            comm = WORLD.Dup()
            made = [use(comm) for use in (exposed, coarray, subset, partitioned, derivatives)]
            if (turn + WORLD.rank) % 2:
                made.clear()
            comm.Free()
        made.clear()
        assert len(engine.retiring_channels) <= 4, "only the last few may still be saying goodbye"
        let_all_leave()
        return census()

    before, after = run(10), run(int(many))
    allowed = {"blocks": 500}
    assert all(after[name] <= before[name] + allowed.get(name, 0) for name in before), (before, after)

    used = communicators_in_use()
    comm = mw.Comm(WORLD.Dup())
    array(comm)
    comm.Free()
    let_all_leave()
    assert communicators_in_use() <= used


def private_communicators():
    """Counts what each kind of use takes, beside the user's own communicator."""

    def tape(comm):
        made = mw.Tape(comm)
        made.Allreduce(MPI.IN_PLACE, x := made.active(np.ones(1)), MPI.PROD)
        made.Sendrecv_replace(x, (comm.rank + 1) % comm.size, 0, (comm.rank - 1) % comm.size)
        made.reverse()
        return made

    def free_numbers():
        """MPICH runs out of them. Open MPI gives each new communicator the lowest."""
        taken = [MPI.COMM_SELF.Dup() for _ in range(200)] if IS_OPEN_MPI else all_that_are_left()
        left = sum(comm.py2f() < 200 for comm in taken) if IS_OPEN_MPI else len(taken)
        for comm in taken:
            comm.Free()
        return left

    kept = [array(WORLD)]
    for expected, uses in [
        (1, [mw.Comm, partitioned, tape, mw.Tangent]),
        (2, [array]),
        (2, [mw.Comm, array, tape, partitioned, mw.Tangent]),
        (2, [tape, array]),
        (2, [lambda comm: mw.Tangent(comm, mode="shadow")]),
    ]:
        comm = WORLD.Dup()
        before = free_numbers()
        kept += [comm, *(use(comm) for use in uses)]
        assert before - free_numbers() == expected, uses


def idup(comm):
    made, request = comm.Idup()
    request.Wait()
    return made


def packed_bsend_at_the_limit(comm):
    let_all_leave()  # or one could come free in the middle
    pairs, taken = MPI.DOUBLE.Create_contiguous(2).Commit(), all_that_are_left()
    comm.Attach_buffer(MPI.BUFFER_AUTOMATIC)
    with pytest.raises(MPI.Exception, match="limit on communicators"):
        comm.Bsend([np.ones(2), pairs], comm.rank)
    for each in taken:
        each.Free()
    comm.Bsend([np.ones(2), pairs], comm.rank)
    comm.Recv(received := np.zeros(2), comm.rank)
    assert received.all()
    comm.Detach_buffer()
    pairs.Free()


def limit():
    """The last rank takes all communicators, and gives them back one by one until a call succeeds."""
    world, nodes = mw.Comm(WORLD), mw.Nodes()
    makers = [world.Dup, world.Split, lambda: world.Create_cart([WORLD.size]), lambda: idup(world)]
    uses = [mw.Comm, array, exposed, coarray, derivatives, lambda _: mw.zeros(4).expose()]

    def until_it_succeeds(call, *arguments):
        taken = all_that_are_left() if WORLD.rank == WORLD.size - 1 else []
        for refusals in count():
            try:
                made = call(*arguments)
                break
            except (MPI.Exception, OSError) as error:
                assert "limit on communicators and windows" in str(error), error
            assert refusals < 8, call
            if taken:
                taken.pop().Free()
        assert len(set(WORLD.allgather(refusals))) == 1
        for comm in taken:
            comm.Free()
        return made, refusals

    kept = []
    for make in makers:
        kept.append(made := until_it_succeeds(make))
        assert made[1] == 2 and made[0].allgather(1) == [1] * WORLD.size, (make, made)
    for use in uses:
        kept.append(made := until_it_succeeds(use, WORLD.Dup()))
        assert made[1], use
    ring, refusals = until_it_succeeds(world.Create_cart, [WORLD.size], [True])
    assert refusals
    taken = all_that_are_left() if WORLD.rank else []
    ring.Neighbor_alltoall(np.arange(2), sides := np.zeros(2, int))
    assert sides.tolist() == [1, 0]
    for comm in taken:
        comm.Free()
    packed_bsend_at_the_limit(world)
    u = array(WORLD)
    with TemporaryDirectory() as folder:
        path = WORLD.bcast(f"{folder}/u.npy")
        assert until_it_succeeds(u.save, path)[1] == until_it_succeeds(u.load, path)[1] == 0  # they take none
    if WORLD.rank:
        taken = all_that_are_left()
        with pytest.raises(MPI.Exception, match="limit on communicators"):
            _ = nodes[1:].comm
        for comm in taken:
            comm.Free()
        assert nodes[1:].comm.allreduce(1) == WORLD.size - 1

    # Garbage makes room even for a call that the other ranks have no part in.
    let_all_leave()
    comm = mw.Comm(WORLD.Dup())
    garbage = array(comm), mw.Tangent(comm, mode="shadow")
    comm.Free()
    taken = all_that_are_left()
    del garbage
    if WORLD.rank == 0:
        assert nodes[0].comm.size == 1
    WORLD.Barrier()
    for comm in taken:
        comm.Free()

    # What is only garbage makes room: a window, and a communicator that must be drained, in a cycle.
    gc.disable()
    comm = WORLD.Dup()
    cycle = [exposed(comm), partitioned(comm)]
    cycle.append(cycle)
    comm.Free()
    comm = WORLD.Dup()
    del cycle
    assert until_it_succeeds(lambda: (exposed(comm), partitioned(comm)))[1] == 0


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])

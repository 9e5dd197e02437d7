"""Exchanges between all ranks of two groups. `python -m support.coupled parent` joins several jobs."""

import sys
import tempfile
from pathlib import Path

import numpy as np
from mpi4py import MPI

import middleware as mw
from middleware.compat.world import world as this_job
from middleware.p2p import parting

from .partitioned import ROUNDS, poll_until
from .requests import SIZES, envelope, payload, raises_mpi


def _sent(side, source, dest, length, round):
    return payload(100 * side + 10 * source + dest, length, round)


def _peers(comm):
    return range(comm.remote_size if comm.Is_inter() else comm.size)


def _other(comm, side):
    return side ^ comm.Is_inter()


def exchange_in_every_mode(comm, side=0):
    """`side` is 0 in one group and 1 in the other. On an intracommunicator, all ranks are peers."""
    comm.Attach_buffer(bytearray(2 * len(_peers(comm)) * (8 * sum(SIZES) + 2 * MPI.BSEND_OVERHEAD)))
    for init in comm.Send_init, comm.Ssend_init, comm.Rsend_init, comm.Bsend_init:
        for length in SIZES:
            sent, received = np.zeros((2, len(_peers(comm)), length))
            sends = [init(sent[peer], peer, 4) for peer in _peers(comm)]
            receives = [comm.Recv_init(received[peer], peer, 4) for peer in _peers(comm)]
            for round in range(2):
                sent[:] = [_sent(side, comm.rank, peer, length, round) for peer in _peers(comm)]
                mw.Prequest.Startall(receives)
                comm.Ibarrier().Wait()
                mw.Prequest.Startall(sends)
                mw.Request.Waitall(receives + sends, statuses := [])
                for peer in _peers(comm):
                    expected = _sent(_other(comm, side), peer, comm.rank, length, round)
                    assert np.array_equal(received[peer], expected)
                    assert envelope(statuses[peer]) == (peer, 4, 8 * length)
            for request in sends + receives:
                request.Free()
    comm.Detach_buffer()


def exchange_partitions(comm, side=0, seed=0):
    """The `seed`, which all ranks share, chooses the sizes and the order."""
    rng = np.random.default_rng(seed)
    for length in 24, 24 * 4000:
        send_parts, receive_parts = map(int, rng.choice([1, 2, 3, 8, 12], 2))
        sent, received = np.zeros((2, len(_peers(comm)), length))
        sends = [comm.Psend_init(sent[peer], send_parts, peer, 4) for peer in _peers(comm)]
        receives = [comm.Precv_init(received[peer], receive_parts, peer, 4) for peer in _peers(comm)]
        for round in ROUNDS:
            sent[:] = np.nan
            mw.Prequest.Startall(receives + sends)
            for k in rng.permutation(send_parts):
                for peer, send in enumerate(sends):
                    values = _sent(side, comm.rank, peer, length, round)
                    sent[peer].reshape(send_parts, -1)[k] = values.reshape(send_parts, -1)[k]
                    send.Pready(k)
                assert not (np.isnan(sent).any() and sends[0].Test())
            for peer, receive in enumerate(receives):
                expected = _sent(_other(comm, side), peer, comm.rank, length, round)
                seen = np.zeros_like(expected).reshape(receive_parts, -1)
                for k in receive.arrivals():
                    seen[k] = received[peer].reshape(receive_parts, -1)[k]
                assert np.array_equal(seen.ravel(), expected)
            mw.Request.Waitall(receives + sends, statuses := [])
            sent[:] = np.nan
            assert [envelope(statuses[k]) for k in _peers(comm)] == [(k, 4, 8 * length) for k in _peers(comm)]
        for request in sends + receives:
            request.Free()


def _work_together(between, side):
    assert type(between) is MPI.Intercomm
    between = mw.Comm(between)
    exchange_in_every_mode(between, side)
    exchange_partitions(between, side)
    merged = between.Merge(high=bool(side))
    u = mw.zeros(mw.Template(2 * merged.size, onto=mw.Nodes(comm=merged)), shadow=1)
    u.local = u.indices()[0]
    u.reflect(periodic=True)
    assert np.array_equal(u.padded, u.indices(padded=True)[0] % (2 * merged.size))
    del u
    merged.Free()
    between.Disconnect()


def parent():
    world = mw.Comm(MPI.COMM_WORLD)
    port = world.bcast(MPI.Open_port() if world.rank == 0 else None)
    alone = mw.Comm(MPI.COMM_SELF)
    _work_together((alone.Connect if world.rank else alone.Accept)(port), world.rank)

    plain = "from mpi4py import MPI; p = MPI.Comm.Get_parent(); p.send(p.recv() + 1, 0); p.Disconnect()"
    children = mw.Comm(world.Spawn(sys.executable, ["-c", plain], 1), local=True)
    if MPI.get_vendor()[0] == "Open MPI":
        with raises_mpi(MPI.ERR_UNSUPPORTED_OPERATION, "rank 0, which is of another job"):
            children.Psend_init(b"a", 1, 0)
    if world.rank == 0:
        assert children.isend(1, 0).Wait() and children.irecv(source=0).wait() == 2
    children.Disconnect()

    with tempfile.TemporaryDirectory() as folder:
        farewell = Path(world.bcast(folder), "ended")
        _work_together(world.Spawn(sys.executable, ["-m", __spec__.name, "child", str(farewell)], 1), side=0)
        poll_until(farewell.exists, 60)  # the child ends while its parents make no call
        world.Barrier()


def child(farewell):
    """A lone rank, whose exception must still abort. None is raised, as Open MPI's launcher may then hang."""
    assert this_job.has_company() and not this_job.has_met_others
    parents = mw.Comm.Get_parent()
    _work_together(parents, side=1)
    assert not mw.Comm.Get_parent() and this_job.has_met_others
    MPI.Finalize()
    Path(farewell).touch()


if __name__ == "__main__":
    parting.SECONDS_FOR_OTHER_JOB = 60  # however busy the machine
    globals()[sys.argv[1]](*sys.argv[2:])

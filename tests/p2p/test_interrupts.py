"""Blocking calls of a wrapped communicator that a signal breaks off on one rank."""

import numpy as np
import pytest
from mpi4py import MPI

import middleware as mw
from middleware.p2p.comm import Comm
from support.interrupts import Alarm, interrupting

pytestmark = pytest.mark.mpi_ranks(2)
WORLD = MPI.COMM_WORLD
RANK = WORLD.rank


def repeated(call):
    if RANK == 0:
        with pytest.raises(Alarm), interrupting(Alarm):
            call()
    WORLD.Barrier()
    return call()


def test_wrapping_resumes():
    plain = WORLD.Dup()
    comm = repeated(lambda: mw.Comm(plain))
    assert comm.allreduce(1) == 2
    comm.Free()


@pytest.mark.parametrize("name", ["Dup", "Split"])
def test_a_new_communicator_is_made_once(name, monkeypatch):
    def connect(self):
        monkeypatch.undo()
        raise KeyboardInterrupt

    comm = mw.Comm(WORLD)
    if RANK == 0:
        monkeypatch.setattr(Comm, "_connect", connect)
        with pytest.raises(KeyboardInterrupt):
            getattr(comm, name)()
        with pytest.raises(MPI.Exception, match=rf"interrupted in an earlier call \({name}\)"):
            comm.Clone()
    made = getattr(comm, name)()
    assert made.allreduce(1) == 2
    made.Free()


@pytest.mark.parametrize("name", ["Flush_buffer", "Detach_buffer"])
def test_emptying_a_buffer_resumes(name, comm):
    comm, data = mw.Comm(comm), np.full(1 << 18, 1.0 - RANK)
    comm.Attach_buffer(MPI.BUFFER_AUTOMATIC)
    if RANK == 0:
        comm.Bsend(data, 1)
    repeated(lambda: comm.Recv(data, 0) if RANK else getattr(comm, name)())
    comm.Detach_buffer()
    assert data.all()


def test_arrivals_keep_their_place(comm):
    comm = mw.Comm(comm)
    with (comm.Psend_init if RANK else comm.Precv_init)(np.zeros(3), 3, 1 - RANK, 0) as request:
        request.Start()
        arrivals = None if RANK else request.arrivals()
        found = repeated(lambda: request.Pready_range(0, 2) if RANK else sorted(arrivals))
        request.Wait()
    assert RANK or found == [0, 1, 2]

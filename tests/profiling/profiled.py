"""A program whose calls, bytes and late rank are known. The test finds each line by its comment."""

import contextlib
import copy
import sys
import time

import numpy as np
from mpi4py import MPI

import middleware as mw

PAUSE = 0.1
comm = mw.Comm(MPI.COMM_WORLD.Dup())
nodes = mw.Nodes((-1, 1), comm=comm)
u = mw.zeros(mw.Template((4 * comm.size, 10), onto=nodes), shadow=(1, 0))
left, right = (comm.rank - 1) % comm.size, (comm.rank + 1) % comm.size

for _ in range(3):
    time.sleep(PAUSE * (comm.rank == 1))
    u.reflect(periodic=True)  # halo
    assert mw.reduction(1.0, on=nodes) == comm.size  # number
mw.reflect(u, async_id=1)  # open ends
mw.wait_async(1)

send, receive = comm.Send_init(np.ones(5), right), comm.Recv_init(np.zeros(5), left)  # inits
for _ in range(2):
    mw.Prequest.Startall([receive, send])  # starts
    mw.Request.Waitall([receive, send])  # waits
time.sleep(2 * PAUSE * (comm.rank == 0))
comm.Allreduce(MPI.IN_PLACE, [np.zeros(9), 3, MPI.DOUBLE])  # native
comm.Bcast([np.zeros(9), 2])  # counted
mw.migrate(np.full(100, right), np.zeros(100), on=nodes)  # rows
u[:, 0].gather(root=None)  # section
locks = mw.Coarray(3, np.int32, nodes)
with locks[right].locked(0):  # lock
    locks[right][1:] = 7  # write
    locks[right][1:]  # read
locks.free()
with contextlib.suppress(ValueError):
    copy.copy(comm)  # its __reduce__ is no reduction
comm.Split().Free()  # split
if comm.rank == 0:
    comm.Iprobe()  # alone


def local_adjoint():
    time.sleep(10 * PAUSE)
    mw.barrier(on=nodes)  # nested


tape = mw.Tape(comm)  # tape
tape.reflect(tape.active(u), periodic=True)
tape.record(local_adjoint)
tape.reverse()  # reverse

if "compiled" in sys.argv:
    import numba

    @numba.njit
    def loop(field):
        for _ in range(7):
            field.reflect()
            mw.reflect(field)

    loop(u)  # kernel

send.Free(), receive.Free()
u = nodes = tape = locks = None
comm.Free()

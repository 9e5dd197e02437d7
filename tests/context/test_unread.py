"""MPI hands an unread message to the next communicator that gets the same number. Each case is a job of its
own, so that a message that does stray cannot upset another test."""

import pytest

START = """
import numpy as np
from mpi4py import MPI
import middleware as mw
from middleware.context.reclaiming import reclaim
from middleware.requests.engine import engine

world, other = MPI.COMM_WORLD, 1 - MPI.COMM_WORLD.rank

def require_nothing_left():
    for _ in range(20):
        reclaim()
        world.Barrier()
    assert not engine.retiring_channels
    fresh = [world.Dup() for _ in range(10)]
    world.Barrier()
    assert not any(comm.Iprobe() for comm in fresh)
"""

TANGENT_OF_A_PASSIVE_RECEIVE = """
for cells in 5, 100_000:
    comm = mw.Comm(world.Dup())
    tangent = mw.Tangent(comm, mode="shadow")
    tangent.Sendrecv(tangent.active(np.ones(cells)), other, 0, np.zeros(cells), other, 0)
    world.Barrier()
    del tangent
    comm.Free()
    require_nothing_left()
"""

SENT_AFTER_THE_RECEIVER_HAS_LET_GO = """
for members in 2, 3:
    comm = mw.Comm(world.Dup())
    nodes = mw.Nodes(comm=comm)[:members]
    private = nodes._private_comm() if nodes.is_member else None
    if world.rank:
        del nodes
        comm.Free()
        for _ in range(10):
            reclaim()
    world.Barrier()
    if world.rank == 0:
        private.Send(np.ones(3), 1)
        del nodes
        comm.Free()
    require_nothing_left()
"""

OF_THE_PROGRAMS_OWN = """
comm, spoiled = world.Dup(), [world.Dup() for _ in range(2)]
for each in spoiled:
    for tag in range(100):
        each.Send(np.full(3, -1.0), other, tag)
    each.Probe(other, 99)
    each.Free()
nodes, tape = mw.Nodes(comm=comm), mw.Tape(comm)
mw.post(nodes[other], 7)
assert mw.wait(nodes[other]) == (other, 7)
x, y = tape.active(np.ones(3)), tape.active(np.zeros(3))
tape.Sendrecv(x, other, 0, y, other, 0)
y.adjoint = 2
tape.reverse()
assert x.adjoint.tolist() == [2, 2, 2]
"""


@pytest.mark.parametrize(
    ("ranks", "program"),
    [(2, TANGENT_OF_A_PASSIVE_RECEIVE), (3, SENT_AFTER_THE_RECEIVER_HAS_LET_GO)],
    ids=["tangent", "late"],
)
def test_no_message_of_ours_reaches_a_later_communicator(mpiexec, ranks, program):
    job = mpiexec(ranks, "-c", START + program)
    assert (job.returncode, job.stderr) == (0, "")


def test_what_a_program_left_unread_with_a_small_tag_is_not_taken_for_ours(mpiexec):
    job = mpiexec(2, "-c", START + OF_THE_PROGRAMS_OWN)
    assert job.returncode == 0, job.stderr

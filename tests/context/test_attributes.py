"""What MPI's deletion of a communicator does to our attachments. A crash ends a job, so each has its own."""

import pytest

START = """
import gc, weakref
from mpi4py import MPI
import middleware as mw
from middleware.context.attributes import attached, liveness
from middleware.context.reclaiming import reclaim

world = MPI.COMM_WORLD

class Attachment:
    def __init__(self, comm):
        self.request = mw.Comm(world).Recv_init(bytearray(1))
"""

# MPICH crashed if its pool of attributes, 32 at first, was just used up, and a topology had ever been made.
AT_EACH_COUNT_OF_ATTRIBUTES = """
world.Create_cart([world.size]).Free()
for _ in range(40):
    comm = mw.Comm(world.Dup())
    comm.Flush_buffer()
    comm.Set_attr(MPI.Comm.Create_keyval(), "the program's own")
    comm.Free()
    MPI.COMM_SELF.Set_attr(MPI.Comm.Create_keyval(), "one more")
"""

# MPICH deletes the communicator with its last request, inside the lock that freeing another request takes.
INSIDE_MPIS_LOCK = """
for end in MPI.Request.Free, MPI.Request.Wait:
    comm = mw.Comm(world.Dup())
    made, is_live = weakref.ref(attached(comm, Attachment)), liveness(comm)
    last = MPI.Comm.Irecv(comm, bytearray(1), comm.rank)
    MPI.Comm.Send(comm, b"x", comm.rank)
    assert is_live()
    comm.Free()

    gc.disable()
    garbage = [Attachment(None)]
    garbage.append(garbage)
    del garbage
    gc.set_threshold(1)  # the next allocation collects it
    gc.enable()
    end(last)
    world.Iprobe()  # Intel MPI ends a freed request only as it polls
    gc.set_threshold(700)

    assert not is_live()
    reclaim()
    assert made() is None
"""

WITH_NO_CONTEXT = """
class Plain:
    def __init__(self, comm):
        pass

alive = weakref.WeakSet()
for _ in range(10):
    comm = world.Dup()
    alive.add(attached(comm, Plain))
    assert attached(MPI.Comm(comm), Plain) is attached(comm, Plain)
    comm.Free()
assert len(alive) <= 1
"""


@pytest.mark.parametrize(
    "program",
    [AT_EACH_COUNT_OF_ATTRIBUTES, INSIDE_MPIS_LOCK, WITH_NO_CONTEXT],
    ids=["pool used up", "inside the lock", "no context"],
)
def test_a_communicator_is_deleted_safely_and_its_attachments_go(mpiexec, program):
    job = mpiexec(1, "-c", START + program)
    assert job.returncode == 0, job.stderr

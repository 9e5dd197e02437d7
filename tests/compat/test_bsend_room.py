"""The room that we give MPI for buffered sends does not get in the way of the program's own."""

PROGRAM = """
import mpi4py
mpi4py.rc.errors = "fatal"
import numpy as np
from mpi4py import MPI
import middleware as mw

comm = mw.Comm(MPI.COMM_WORLD)

def plain_exchange():
    MPI.COMM_WORLD.Bsend(np.ones(100_000), 1 - comm.rank)
    MPI.COMM_WORLD.Recv(received := np.zeros(100_000), 1 - comm.rank)
    assert received.all()

def attach_ours(use):
    for owner in mw, comm:
        for room in *map(bytearray, (0, 8, MPI.BSEND_OVERHEAD, 1000)), MPI.BUFFER_AUTOMATIC:
            owner.Attach_buffer(room)
            use()
            owner.Iflush_buffer().Wait()
            owner.Flush_buffer()
            assert owner.Detach_buffer() is room

attach_ours(bool)
MPI.Attach_buffer(bytearray(1 << 24))
attach_ours(plain_exchange)
MPI.Detach_buffer()
assert MPI.COMM_WORLD.Get_errhandler() == MPI.COMM_SELF.Get_errhandler() == MPI.ERRORS_ARE_FATAL
"""


def test_buffers_of_any_size_in_a_program_whose_errors_are_fatal(mpiexec):
    job = mpiexec(2, "-c", PROGRAM)
    assert job.returncode == 0, job.stdout + job.stderr

"""Which MPI library this is, for the few places where they must be treated differently."""

from mpi4py import MPI

IS_OPEN_MPI = MPI.get_vendor()[0] == "Open MPI"

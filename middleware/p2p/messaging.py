"""The point-to-point calls in which a wrapped communicator differs from mpi4py's."""

from mpi4py import MPI


class Messaging(MPI.Intracomm):
    """The part of `Comm` that sends and receives."""

"""Brings waits into our loop, so that all else advances and timeouts apply."""

from functools import partial

from mpi4py import MPI

from ..binding import _core
from .failures import clarified
from .request import Request


class NativeOperation(_core.Native, Request):
    """A request of ours for a nonblocking MPI call that is under way."""

    def __init__(self, native: MPI.Request, description: str, buffers: object = None) -> None:
        self._description, self._buffers = description, buffers
        self._attach(None, partial(MPI.Request.Test, native), None)
        self._open(persistent=False, driven=False)
        self._start()

    def _abandon(self) -> None:
        self._advance()  # MPICH complains of a finished request that nobody has tested

    def _describe(self) -> str:
        return self._description


def wait_native(native: MPI.Request, description: str, buffers: object = None) -> None:
    """`buffers` live until the operation ends, even if the wait does not: mpi4py's reductions keep none."""
    wait_for(NativeOperation(native, description, buffers))


def wait_for(operation: NativeOperation) -> None:
    try:
        operation.Wait()
    except MPI.Exception as error:
        raise clarified(error, str(operation)) from None

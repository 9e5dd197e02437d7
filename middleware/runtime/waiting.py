"""Waits for one of MPI's own requests in our loop, so that all else advances and timeouts apply."""

from mpi4py import MPI

from ..kernels import _core
from .request import Request


class NativeOperation(_core.Native, Request):
    """A request of ours for a nonblocking MPI call that is under way."""

    def __init__(self, native: MPI.Request, description: str) -> None:
        self._description = description
        self._attach(None, native.Test, None)
        self._open(persistent=False, driven=False)
        self._start()

    def _describe(self) -> str:
        return self._description


def wait_native(native: MPI.Request, description: str) -> None:
    NativeOperation(native, description).Wait()

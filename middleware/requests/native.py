"""Brings waits into our loop, so that all else advances and timeouts apply."""

from collections.abc import Callable
from functools import partial
from typing import Any

from mpi4py import MPI

from ..binding import _core
from .failures import clarified
from .request import Request
from .shutdown import Stage, at_shutdown


class NativeOperation(_core.Native, Request):
    """A request of ours for a nonblocking MPI call that is under way.

    `ended` is called with it once it has become null.
    """

    is_owed = False
    """A send that this rank must see to its end before it exits."""

    def __init__(
        self,
        native: MPI.Request,
        description: str,
        buffers: object = None,
        ended: Callable[[Any], object] = lambda _: None,
    ) -> None:
        self._description, self._buffers, self._ended = description, buffers, ended
        self._attach(None, partial(MPI.Request.Test, native), None)
        self._open(persistent=False, driven=False)
        self._start()

    def _release(self) -> None:
        self._buffers = None
        self._ended(self)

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


def _deliver_what_is_owed() -> None:
    owed = [each for each in _core.in_flight() if isinstance(each, NativeOperation) and each.is_owed]

    def have_left() -> bool:
        for send in owed:  # the wait loop does not poll freed requests
            send._advance()
        return set(owed).isdisjoint(_core.in_flight())

    _core.wait_until(have_left, ("exit", owed))


at_shutdown(Stage.DELIVER, _deliver_what_is_owed)

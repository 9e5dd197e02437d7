"""The request classes that every operation of ours derives from."""

from collections.abc import Iterable
from typing import NoReturn, Self

from mpi4py import MPI

from ..kernels import _core
from .errors import Error
from .lifetime import require_mpi


class Request(_core.Request):
    """An operation in flight, with the methods of `MPI.Request`. All are local.

    It is no subclass of `MPI.Request`, whose list calls would take it for complete.
    """

    # The compiled state machine calls these hooks. An Exception from any but `_begin` ends the round
    # and is raised by the wait; one from `_begin` leaves the request inactive.

    def _begin(self) -> None:
        """Start a round, without waiting for any other rank."""

    def _poll(self) -> bool:
        """Advance without blocking, and say whether the operation is over."""
        return True

    def _finish(self) -> None:
        """Work that must wait until this very request is tested or waited for."""

    def _report(self, status: MPI.Status | None) -> None:
        """Describe the finished operation. Only a request that is not persistent is given None."""
        if status is not None:
            self._report_nothing(status)

    def _release(self) -> None:
        """Let go of buffers and handles: the request has become null, and its operation is over."""

    def _check_stall(self, seconds: float) -> None:
        """Some wait has lasted `seconds` with this request in flight: raise if it is known to be doomed."""

    def _describe(self) -> str:
        """The operation and whom it awaits, such as "reflect of ... waiting for rank 1"."""
        return "request"

    def _report_nothing(self, status: MPI.Status) -> None:
        status.source, status.tag, status.error = MPI.ANY_SOURCE, MPI.ANY_TAG, MPI.SUCCESS
        status.Set_elements(MPI.BYTE, 0)
        status.Set_cancelled(False)

    def _refuse(self, action: str) -> NoReturn:
        require_mpi(action)
        if self._is_null:
            raise Error(MPI.ERR_REQUEST, f"{action} on a request that is null or freed: make a new one")
        raise Error(MPI.ERR_REQUEST, f"{action} on an active request ({self}): Wait for it first")

    def __str__(self) -> str:
        return self._describe()

    def __bool__(self) -> bool:
        return not self._is_null

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Request | MPI.Request):
            return NotImplemented
        return other is self or (not self and not other)

    __hash__ = object.__hash__


class Prequest(Request):
    """A persistent request, with the methods of `MPI.Prequest`. All are local."""

    Start = _core.Request._start

    @classmethod
    def Startall(cls, requests: Iterable["Prequest | MPI.Prequest"]) -> None:
        for request in requests:
            request.Start()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self:
            self.Free()

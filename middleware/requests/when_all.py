"""Completion counters: a request that is complete when its children are."""

from collections.abc import Iterable
from typing import Any, Literal

from mpi4py import MPI

from ..binding import _core
from .completion import conclude
from .diagnosis import describe
from .lifetime import require_mpi
from .list_calls import Requests
from .polling import Mode, is_over
from .request import Request
from .statuses import check_statuses
from .wait_functions import sleep_through, sleepers


def _request_of(round: tuple[Any, int]) -> Any:
    """The request, or a null one if that round has ended and another has begun."""
    (request,) = _core.still_current([round]) or [MPI.REQUEST_NULL]
    return request


class Parent(Request):
    _has_failed_child = False

    def __init__(self, requests: Requests, statuses: list[MPI.Status] | None = None) -> None:
        require_mpi("when_all")
        check_statuses(statuses)
        self._children = _core.rounds_of(requests)
        self._statuses = statuses
        self._over = 0
        self._open(persistent=False, driven=False)
        self._start()

    def Wait(self, status: Any = None) -> Literal[True]:
        """Wait until all children are complete. Local."""
        if sleepers and self:
            sleep_through("Wait", [self])
        return super().Wait(status)

    def _requests(self) -> list[Any]:
        return [_request_of(child) for child in self._children]

    def _poll(self) -> bool:
        while self._over < len(self._children) and is_over(_request_of(self._children[self._over])):
            self._over += 1
        return self._over == len(self._children) or self._has_failed_child

    def _check_stall(self, seconds: float) -> None:
        """As in `Waitall`, a child that is pending must not hide the failure of a later one."""
        ours = [child for child in self._requests() if isinstance(child, Request)]
        self._has_failed_child = any(child._advance() and child._error for child in ours)

    def _finish(self) -> None:
        self._value = conclude("when_all", self._requests(), self._statuses, Mode.OBJECTS)

    def _release(self) -> None:
        self._children = []

    def _cancel(self) -> None:
        """A child that refuses, such as a send, does not keep the others from being cancelled."""
        refusals = []
        for child in self._requests():
            try:
                if not is_over(child):
                    child.Cancel()
            except MPI.Exception as refusal:
                refusals.append(refusal)
        if refusals:
            raise refusals[0]

    def _parts(self) -> Iterable[Request]:
        return [part for child in self._requests() if isinstance(child, Request) for part in child._parts()]

    def _describe(self) -> str:
        return describe(("when_all", self._requests()[self._over :]))


def when_all(requests: Requests, statuses: list[MPI.Status] | None = None) -> Request:
    """A request that is complete when all of `requests` are, which may be native ones. Local.

    Completing it ends them as `waitall(requests, statuses)` does, and its `wait` returns their objects.
    """
    return Parent(requests, statuses)

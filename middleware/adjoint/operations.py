"""Requests written as generators, which yield what they wait for."""

from collections.abc import Callable, Generator, MutableSet
from typing import Any

from mpi4py import MPI

from ..requests.diagnosis import is_interrupt
from ..requests.errors import Error
from ..requests.request import Prequest, Request
from ..requests.statuses import copy_status

Steps = Generator[Any, MPI.Status, MPI.Status | None]
"""Yields a started request, ours or mpi4py's, and is sent its status; or yields a condition to await.

What comes before the first yield runs at the start. The result is the status that the user sees.
"""


class Operation(Request):
    """Runs its steps on whenever it is tested or waited for, so before the user can know that it is over."""

    def __init__(
        self,
        make_steps: Callable[[], Steps],
        description: str,
        unfinished: MutableSet[Request],
        driven: bool,
    ) -> None:
        self._make_steps, self._description, self._unfinished = make_steps, description, unfinished
        self._status: MPI.Status | None = None
        self._awaited: Any = None
        self._open(persistent=isinstance(self, Prequest), driven=driven)

    def _begin(self) -> None:
        self._steps = self._make_steps()
        self._awaited = next(self._steps)
        self._status, self._coming, self._in_a_step = None, MPI.Status(), False
        self._unfinished.add(self)

    def _poll(self) -> bool:
        try:
            while self._step():
                pass
        except StopIteration as end:
            self._status = end.value
        except Exception as error:
            if not is_interrupt(error):
                self._unfinished.discard(self)
            raise
        else:
            return False
        self._unfinished.discard(self)
        return True

    def _step(self) -> bool:
        if self._in_a_step:
            raise Error(MPI.ERR_OTHER, f"{self}: a signal broke it off in mid-step; end the job")
        self._status = status = self._coming
        try:
            if not _is_over(self._awaited, status):
                return False
        except Exception as error:
            if is_interrupt(error):
                raise
            self._in_a_step = True
            self._awaited = self._steps.throw(error)
        else:
            self._in_a_step = True
            self._awaited = self._steps.send(status)
        self._coming, self._in_a_step = MPI.Status(), False
        return True

    def _report(self, status: MPI.Status | None) -> None:
        if status is not None and self._status is not None:
            copy_status(self._status, status)
        else:
            super()._report(status)

    def _cancel(self) -> None:
        if not self._advance() and not callable(self._awaited):
            self._awaited.Cancel()

    def _describe(self) -> str:
        return self._description


class Repeatable(Operation, Prequest):
    """Runs new steps at each `Start`."""


class Marker(Request):
    """Joins an async id to learn when that is waited for, which is when its sums are made."""

    def __init__(self, at_wait: Callable[[], object], description: str, unfinished: MutableSet[Request]):
        self._at_wait, self._description, self._unfinished = at_wait, description, unfinished
        self._open(persistent=False, driven=False)
        self._start()
        unfinished.add(self)

    def _consumed(self, status: MPI.Status) -> None:
        self._unfinished.discard(self)
        self._at_wait()

    def _describe(self) -> str:
        return self._description


def _is_over(awaited: Any, status: MPI.Status) -> bool:
    if isinstance(awaited, MPI.Request):
        return not awaited or MPI.Request.Test(awaited, status)  # a signal may have followed its last test
    if not isinstance(awaited, Request):
        return bool(awaited())
    if not awaited._settle():
        return False
    awaited._consume(status)
    return True

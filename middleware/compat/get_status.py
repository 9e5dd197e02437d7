"""`Get_status` of mpi4py's persistent requests, as the standard has it, and with inactive ones told apart."""

import weakref
from functools import cache
from typing import NamedTuple

from mpi4py import MPI

from .world import world

PENDING, IDLE = object(), object()

COLLECTIVES_STAY_ACTIVE = MPI.get_vendor()[0] == "MPICH" and MPI.get_vendor()[1] < (4, 2)
"""There `Testany` reports a persistent collective again and again. Only its status differs."""


class KeptStatus(NamedTuple):
    request: weakref.ref[MPI.Request]
    status: MPI.Status
    error: MPI.Exception | None

    def tell(self, status: MPI.Status | None) -> object:
        if status is not None:
            status.tomemory()[:] = self.status.tomemory()
        if self.error is not None:
            raise self.error
        return None


class EndedRounds(dict[int, KeptStatus]):
    """MPICH's `Get_status` ends the round of a persistent request. Its outcome waits here for a test."""

    def peek(self, request: MPI.Prequest, status: MPI.Status | None) -> object:
        """`PENDING`, `IDLE` if it is inactive, or else None. Raises the request's error."""
        key = id(request)
        state, seen, error = _look(request)
        if state is IDLE:
            return earlier.tell(status) if (earlier := self.get(key)) else IDLE
        self.pop(key, None)
        if state is PENDING:
            return PENDING
        outcome = KeptStatus(weakref.ref(request, lambda _: self.pop(key, None)), seen, error)
        if _look(request)[0] is IDLE:
            self[key] = outcome
        return outcome.tell(status)


def _look(request: MPI.Prequest) -> tuple[object, MPI.Status, MPI.Exception | None]:
    """An inactive request is told from a finished one by the fields of the status that MPI writes."""
    seen = _marked_status()
    try:
        if not MPI.Request.Get_status(request, seen):
            return PENDING, seen, None
    except MPI.Exception as error:
        return None, seen, error.with_traceback(None)
    inactive = _fields(seen) == _fields_when_inactive()
    seen.error = MPI.SUCCESS
    return IDLE if inactive else None, seen, None


def _marked_status() -> MPI.Status:
    """MPICH writes no tag for a send. For a collective it writes a stale one, but leaves the error."""
    status = MPI.Status()
    status.tag, status.error = 0, MPI.ERR_PENDING
    return status


def _fields(status: MPI.Status) -> tuple[int, int, int, bool]:
    return status.source, status.tag, status.error, status.cancelled


@cache
def _fields_when_inactive() -> tuple[int, int, int, bool]:
    request, status = world.alone.Recv_init(bytearray(), 0), _marked_status()
    request.Get_status(status)
    request.Free()
    return _fields(status)

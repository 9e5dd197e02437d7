"""One look at one request, ours or mpi4py's: the step that every list call is made of."""

import weakref
from contextlib import suppress
from enum import IntEnum
from functools import cache
from typing import Any, NamedTuple

from mpi4py import MPI

from ..binding import _core
from ..binding._core import engine
from .statuses import clear_status, copy_status


class Mode(IntEnum):
    BUFFERS = 0
    """Consume a finished request, as `Test` does."""
    OBJECTS = 1
    """Consume it and return its object, as `test` does."""
    PEEK = 2
    """Leave it active, as `Get_status` does."""


PENDING, IDLE = object(), object()


class _Outcome(NamedTuple):
    request: weakref.ref[MPI.Request]
    status: MPI.Status
    error: MPI.Exception | None


# MPICH's Get_status ends the round of a persistent request. Its outcome waits here, by id, for a test.
_ended_early: dict[int, _Outcome] = {}
_native_test = MPI.Request.Test


def attempt(request: Any, status: MPI.Status | None, mode: Mode) -> Any:
    """`PENDING`, `IDLE` if it is null or inactive, or else its object. Raises the request's error."""
    if isinstance(request, _core.Request):
        return _attempt_ours(request, status, mode)
    if mode is Mode.PEEK:
        return _peek_native(request, status)
    if isinstance(request, MPI.Prequest) and _collectives_stay_active():
        with suppress(MPI.Exception):  # the test raises it again
            if _peek_native(request, None) is IDLE:
                return IDLE
    earlier = _ended_early.pop(id(request), None)
    if mode is Mode.OBJECTS:
        index, over, value = MPI.Request.testany([request], status)
    else:
        (index, over), value = MPI.Request.Testany([request], status), None
    return PENDING if not over else _recall(earlier, status) if index == MPI.UNDEFINED else value


def is_over(request: Any) -> bool:
    """Whether a wait would return now. It changes nothing that the user can see."""
    if isinstance(request, _core.Request):
        return request._advance()
    with suppress(MPI.Exception):  # the test that consumes it raises again
        return _peek_native(request, None) is not PENDING
    return True


def all_over_or_one_failed(requests: list[Any]) -> bool:
    """The test of an "all" call: whether its wait would return or raise now."""
    _core.progress()
    over = [is_over(request) for request in requests]
    if all(over) or any(isinstance(each, _core.Request) and each._error for each in requests):
        return True
    _core.give_way()
    return False


def test_native(request: MPI.Request, status: MPI.Status | None) -> bool:
    if _ended_early and id(request) in _ended_early:
        return attempt(request, status, Mode.BUFFERS) is not PENDING
    return _native_test(request, status)


def peek_native(request: MPI.Request, status: MPI.Status | None) -> bool:
    outcome = _peek_native(request, status)
    if outcome is IDLE and status is not None:
        clear_status(status)
    return outcome is not PENDING


def _attempt_ours(request: Any, status: MPI.Status | None, mode: Mode) -> Any:
    if not request._settle():
        return PENDING
    if not request._is_active:
        return IDLE
    if mode is not Mode.PEEK:
        request._consume(status)
        return request._value
    request._report(MPI.Status() if status is None else status)
    if request._error is not None:
        raise request._error.with_traceback(None)
    return None


def _peek_native(request: MPI.Request, status: MPI.Status | None) -> Any:
    if not request:
        return IDLE
    if not isinstance(request, MPI.Prequest):
        return None if MPI.Request.Get_status(request, status) else PENDING
    key = id(request)
    state, seen, error = _peek_persistent(request)
    if state is IDLE:
        return _recall(_ended_early.get(key), status)
    _ended_early.pop(key, None)
    if state is PENDING:
        return PENDING
    outcome = _Outcome(weakref.ref(request, lambda _: _ended_early.pop(key, None)), seen, error)
    if _peek_persistent(request)[0] is IDLE:
        _ended_early[key] = outcome
    return _recall(outcome, status)


def _peek_persistent(request: MPI.Prequest) -> tuple[object, MPI.Status, MPI.Exception | None]:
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
    request, status = MPI.COMM_SELF.Recv_init(bytearray(), 0), _marked_status()
    request.Get_status(status)
    request.Free()
    return _fields(status)


@cache
def _collectives_stay_active() -> bool:
    """Up to MPICH 4.1, `Testany` reports a persistent one again and again. Only its status differs."""
    vendor, version = MPI.get_vendor()
    return vendor == "MPICH" and version < (4, 2)


def _recall(outcome: _Outcome | None, status: MPI.Status | None) -> Any:
    if outcome is None:
        return IDLE
    if status is not None:
        copy_status(outcome.status, status)
    if outcome.error is not None:
        raise outcome.error
    return None


engine.status_type, engine.native_type = MPI.Status, MPI.Request
engine.native_test, engine.native_peek = test_native, peek_native
engine.attempt, engine.pending, engine.idle = attempt, PENDING, IDLE

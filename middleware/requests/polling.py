"""One look at one request, ours or mpi4py's: the step that every list call is made of."""

from contextlib import suppress
from enum import IntEnum
from typing import Any

from mpi4py import MPI

from ..binding import _core
from ..compat.get_status import COLLECTIVES_STAY_ACTIVE
from ..compat.get_status import IDLE as IDLE
from ..compat.get_status import PENDING as PENDING
from .engine import engine
from .lifetime import require_mpi
from .statuses import check_status, clear_status


class Mode(IntEnum):
    BUFFERS = 0
    """Consume a finished request, as `Test` does."""
    OBJECTS = 1
    """Consume it and return its object, as `test` does."""
    PEEK = 2
    """Leave it active, as `Get_status` does."""


_ended_rounds, _native_test = engine.ended_rounds, MPI.Request.Test


def attempt(request: Any, status: MPI.Status | None, mode: Mode) -> Any:
    """`PENDING`, `IDLE` if it is null or inactive, or else its object. Raises the request's error."""
    if isinstance(request, _core.Request):
        return _attempt_ours(request, status, mode)
    if mode is Mode.PEEK:
        return _peek_native(request, status)
    if isinstance(request, MPI.Prequest) and COLLECTIVES_STAY_ACTIVE:
        with suppress(MPI.Exception):  # the test raises it again
            if _peek_native(request, None) is IDLE:
                return IDLE
    earlier = _ended_rounds.pop(id(request), None)
    if mode is Mode.OBJECTS:
        index, over, value = MPI.Request.testany([request], status)
    else:
        (index, over), value = MPI.Request.Testany([request], status), None
    if over and index == MPI.UNDEFINED:
        return earlier.tell(status) if earlier else IDLE
    return value if over else PENDING


def test_one(request: Any, action: str, status: MPI.Status | None, mode: Mode) -> tuple[bool, Any]:
    """A user's test: all requests advance. Whether a wait would have returned, and the object."""
    require_mpi(action)
    check_status(status)
    _core.progress()
    outcome = attempt(request, status, mode)
    if outcome is PENDING:
        _core.give_way()
    elif outcome is IDLE and status is not None and mode is Mode.PEEK:
        clear_status(status)
    return outcome is not PENDING, None if outcome is PENDING or outcome is IDLE else outcome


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
    if _ended_rounds and id(request) in _ended_rounds:
        return attempt(request, status, Mode.BUFFERS) is not PENDING
    return _native_test(request, status)


def _is_native_over(request: MPI.Request, status: MPI.Status | None) -> bool:
    return _peek_native(request, status) is not PENDING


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
    return _ended_rounds.peek(request, status)


_core.engine.status_type, _core.engine.native_type = MPI.Status, MPI.Request
_core.engine.native_test, _core.engine.native_peek = test_native, _is_native_over
_core.engine.attempt, _core.engine.pending, _core.engine.idle = attempt, PENDING, IDLE

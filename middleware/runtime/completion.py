"""The all, any and some forms of completion, over any mix of our requests and mpi4py's."""

from collections.abc import Callable, Iterable
from itertools import compress, count, repeat
from typing import Any

from mpi4py import MPI

from ..kernels import _core
from .attempts import IDLE, PENDING, Mode, attempt, is_over
from .errors import CallbackError, Error, error_class_of
from .lifetime import require_mpi
from .sleepers import nudge, sleep_through, sleepers
from .statuses import check_status, check_statuses, clear_status, deliver_statuses

MOST_TICKETS = 1 << 16

Failures = list[tuple[int, Exception]]

# For each request, by id, the first "any" call that saw it since it was last served. The oldest goes first.
_tickets: dict[int, int] = {}
_any_calls = count()


def _begin(name: str, requests: Iterable[Any], statuses: Any = None) -> list[Any]:
    require_mpi(name)
    check_statuses(statuses)
    return _core.checked_requests(requests)


def _fresh_statuses(statuses: Any, length: int) -> list[MPI.Status] | None:
    return None if statuses is None else [MPI.Status() for _ in range(length)]


def wait_all(name: str, requests: Iterable[Any], statuses: Any, mode: Mode) -> list[Any]:
    entries = _begin(name, requests, statuses)
    filled = _fresh_statuses(statuses, len(entries))
    if sleepers:
        sleep_through(name, entries)
    left = _core.wait_all(name, entries, filled, mode is Mode.OBJECTS)
    return conclude(name, left or [], statuses, mode, filled)


def test_all(name: str, requests: Iterable[Any], statuses: Any, mode: Mode) -> list[Any] | None:
    entries = _begin(name, requests, statuses)
    _core.progress()
    over = [is_over(entry) for entry in entries]
    if all(over) or any(isinstance(entry, _core.Request) and entry._error for entry in entries):
        return conclude(name, entries, statuses, mode)
    _core.give_way()
    return None


def conclude(
    name: str, entries: list[Any], statuses: Any, mode: Mode, filled: list[MPI.Status] | None = None
) -> list[Any]:
    """End an "all" call whose requests are all over, or of which one has failed."""
    filled = filled or _fresh_statuses(statuses, len(entries))
    values, failures = take_what_is_over(entries, filled, mode)
    if filled is not None:
        deliver_statuses(filled, statuses)
    if failures:
        raise error_in_status(name, failures)
    return values


def take_what_is_over(
    entries: list[Any], statuses: list[MPI.Status] | None, mode: Mode
) -> tuple[list[Any], Failures]:
    """`entries` are as `_core.wait_all` returns them."""
    values, failures = [], []
    for k, entry in enumerate(entries):
        status = statuses[k] if statuses else None
        value, code = None, MPI.SUCCESS
        try:
            if isinstance(entry, Exception):
                raise entry
            if entry is not None:
                value = attempt(entry, status, mode)
        except Exception as error:
            failures.append((k, error))
            code = error_class_of(error)
        if status is not None:
            status.error = MPI.ERR_PENDING if value is PENDING else code
        values.append(None if value is PENDING or value is IDLE else value)
    return values, failures


def error_in_status(name: str, failures: Failures) -> Error:
    k, first = failures[0]
    others = f"; so did {[k for k, _ in failures[1:11]]}" if failures[1:] else ""
    error = Error(MPI.ERR_IN_STATUS, f"{name}: requests[{k}] failed: {first}{others}")
    error.__cause__ = first.__cause__ if isinstance(first, CallbackError) else first
    return error


def _look(name: str, entries: list[Any], scan: Callable[[], bool], block: bool) -> bool:
    """Run `scan` once, or until it succeeds."""
    if not block:
        _core.progress()
        if scan():
            return True
        _core.give_way()
        return False

    def nudge_and_scan() -> bool:
        if scan():
            return True
        nudge(entries)
        return False

    _core.wait_until(nudge_and_scan if sleepers else scan, (name, entries))
    return True


def _oldest_first(entries: list[Any]) -> list[int]:
    if len(_tickets) > MOST_TICKETS + 2 * len(entries):
        kept = {key: _tickets[key] for key in map(id, entries) if key in _tickets}
        _tickets.clear()
        _tickets.update(kept)
    tickets = list(map(_tickets.setdefault, map(id, entries), repeat(next(_any_calls))))
    return sorted(compress(count(), entries), key=tickets.__getitem__)


def take_any(
    name: str, requests: Iterable[Any], status: MPI.Status | None, mode: Mode, block: bool
) -> tuple[int, bool, Any]:
    """The index, whether a wait would have returned, and the object."""
    check_status(status)
    entries = _begin(name, requests)
    candidates = _oldest_first(entries)
    index, value = MPI.UNDEFINED, None

    def scan() -> bool:
        nonlocal candidates, index, value
        pending = []
        for k in candidates:
            ticket = _tickets.pop(id(entries[k]), None)  # also a request that fails has had its turn
            outcome = attempt(entries[k], status, mode)
            if ticket is not None and (outcome is PENDING or mode is Mode.PEEK):
                _tickets[id(entries[k])] = ticket
            if outcome is PENDING:
                pending.append(k)
            elif outcome is not IDLE:
                index, value = k, outcome
                return True
        candidates = pending
        return not pending

    over = _look(name, entries, scan, block)
    if index == MPI.UNDEFINED and status is not None:
        clear_status(status)
    return index, over, value


def take_some(
    name: str, requests: Iterable[Any], statuses: Any, mode: Mode, block: bool
) -> tuple[list[int] | None, list[Any] | None]:
    """The indices of all that are finished and their objects, or None twice if none is active."""
    entries = _begin(name, requests, statuses)
    candidates = list(compress(count(), entries))
    values: dict[int, Any] = {}
    filled = [MPI.Status()]  # the last is for the next attempt
    failures: Failures = []

    def scan() -> bool:
        nonlocal candidates
        pending = []
        for k in candidates:
            code = MPI.SUCCESS
            try:
                outcome = attempt(entries[k], None if statuses is None else filled[-1], mode)
            except Exception as error:
                failures.append((k, error))
                outcome, code = None, error_class_of(error)
            if outcome is PENDING:
                pending.append(k)
            elif outcome is not IDLE:
                values[k], filled[-1].error = outcome, code
                filled.append(MPI.Status())
        candidates = pending
        return bool(values) or not pending

    _look(name, entries, scan, block)
    if statuses is not None:
        deliver_statuses(filled[:-1], statuses)
    if failures:
        raise error_in_status(name, failures)
    return (list(values), list(values.values())) if values or candidates else (None, None)

"""The all, any and some forms of completion, over any mix of our requests and mpi4py's."""

from collections.abc import Iterable
from itertools import compress, count
from typing import Any

from mpi4py import MPI

from ..binding import _core
from .errors import CallbackError, Error, error_class_of
from .lifetime import require_mpi
from .polling import IDLE, PENDING, Mode, all_over_or_one_failed, attempt
from .statuses import check_status, check_statuses, clear_status, deliver_statuses
from .wait_functions import nudge, sleep_through, sleepers

Failures = list[tuple[int, Exception]]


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
    return conclude(name, entries, statuses, mode) if all_over_or_one_failed(entries) else None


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


def take_any(
    name: str, requests: Iterable[Any], status: MPI.Status | None, mode: Mode, block: bool
) -> tuple[int, bool, Any]:
    """The index, whether a wait would have returned, and the object."""
    if status is not None or not _core.is_running():
        require_mpi(name)
        check_status(status)
    index, over, value = _core.take_any(name, requests, status, mode, block)
    if index is not None:
        return index, over, value
    if status is not None:
        clear_status(status)
    return MPI.UNDEFINED, over, None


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
        if block and sleepers and pending and not values:
            nudge(entries)
        return bool(values) or not pending

    if block:
        _core.wait_until(scan, (name, entries))
    else:
        _core.progress()
        if not scan():
            _core.give_way()
    if statuses is not None:
        deliver_statuses(filled[:-1], statuses)
    if failures:
        raise error_in_status(name, failures)
    return (list(values), list(values.values())) if values or candidates else (None, None)

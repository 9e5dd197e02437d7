"""The all, any and some forms of completion, over any mix of our requests and mpi4py's."""

import weakref
from collections.abc import Callable, Iterable
from functools import partial
from itertools import compress, count
from typing import Any

from mpi4py import MPI

from ..kernels import _core
from .attempts import IDLE, PENDING, Mode, all_over_or_one_failed, attempt
from .errors import CallbackError, Error, error_class_of
from .lifetime import require_mpi
from .sleepers import nudge, sleep_through, sleepers
from .statuses import check_status, check_statuses, clear_status, deliver_statuses

Failures = list[tuple[int, Exception]]

# The requests that an "any" call has passed over, each with the round that it was in.
# By id, as mpi4py's requests have no hash; an entry goes when its request does.
_passed_over: dict[int, tuple[int, weakref.ref[Any]]] = {}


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
    """The index, whether a wait would have returned, and the object.

    Those passed over go first, and no more join them until none of them is over, so none starves.
    """
    entries = _begin(name, requests)
    check_status(status)
    index, value, idle = MPI.UNDEFINED, None, set()

    def scan() -> bool:
        nonlocal index, value
        pending = False
        for in_line in (True, False) if _passed_over else (False,):
            for k in compress(count(), entries):
                if _is_passed_over(entries[k]) is not in_line or k in idle:
                    continue
                try:
                    outcome = attempt(entries[k], status, mode)
                except Exception:
                    _end_turn(entries, k, in_line, mode)
                    raise
                if outcome is PENDING:
                    pending = True
                elif outcome is IDLE:
                    idle.add(k)
                else:
                    _end_turn(entries, k, in_line, mode)
                    index, value = k, outcome
                    return True
        return not pending

    over = _look(name, entries, scan, block)
    if index == MPI.UNDEFINED and status is not None:
        clear_status(status)
    return index, over, value


def _is_passed_over(request: Any) -> bool:
    mark = _passed_over.get(id(request))
    return mark is not None and mark[0] == getattr(request, "_start_serial", 0)


def _end_turn(entries: list[Any], served: int, in_line: bool, mode: Mode) -> None:
    if mode is Mode.PEEK:
        return
    if not in_line:
        for request in filter(None, entries):
            forget = partial(_passed_over.pop, id(request))
            _passed_over[id(request)] = getattr(request, "_start_serial", 0), weakref.ref(request, forget)
    _passed_over.pop(id(entries[served]), None)


def _look(name: str, entries: list[Any], scan: Callable[[], bool], block: bool) -> bool:
    """Scan once, or until that decides the call. Whether it did."""
    if not block:
        _core.progress()
        if not (decided := scan()):
            _core.give_way()
        return decided

    def scan_or_nudge() -> bool:
        if not (decided := scan()) and sleepers:
            nudge(entries)
        return decided

    _core.wait_until(scan_or_nudge, (name, entries))
    return True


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

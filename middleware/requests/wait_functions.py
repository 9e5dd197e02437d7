"""Generalized requests that have a `wait_fn`, and how a wait hands them to it in batches."""

from collections.abc import Callable, Iterable
from typing import Any

from ..binding import _core

# How long a wait_fn may block. Nothing else advances meanwhile, so it is brief if anything else is in flight.
SECONDS_ALONE, SECONDS_IN_COMPANY = 0.1, 0.001

sleepers = _core.engine.sleepers
"""Those that are not complete yet. While there are none, waits skip this module."""


def _batches(requests: Iterable[Any]) -> dict[Callable[..., object], list[Any]]:
    batches: dict[Callable[..., object], list[Any]] = {}
    ours = (request for request in requests if isinstance(request, _core.Request))
    for part in dict.fromkeys(part for request in ours for part in request._parts()):  # type: ignore[attr-defined]
        if part in sleepers:
            batches.setdefault(part._batch_key, []).append(part)
    return batches


def sleep_through(name: object, requests: list[Any]) -> None:
    """Return once every sleeper among `requests` is complete, or a request has failed."""
    has_natives = any(request and not isinstance(request, _core.Request) for request in requests)

    def all_awake() -> bool:
        for batch in _batches(requests).values():
            alone = not has_natives and len(_core.in_flight()) <= len(batch)
            batch[0]._sleep(batch, SECONDS_ALONE if alone else SECONDS_IN_COMPANY)
        if not _batches(requests):
            return True
        _core.give_way()
        return any(isinstance(each, _core.Request) and each._advance() and each._error for each in requests)

    if not all_awake():
        _core.wait_until(all_awake, (name, requests))


def nudge(requests: Iterable[Any]) -> None:
    """For a wait that must not block on any one request: `wait_fn` stands in for a missing `poll_fn`."""
    for batch in _batches(requests).values():
        if unpolled := [request for request in batch if request._poll_fn is None]:
            unpolled[0]._sleep(unpolled, 0.0)


_core.engine.nudge = nudge

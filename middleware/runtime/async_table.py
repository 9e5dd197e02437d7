"""XcalableMP's async ids: each names a pool of requests."""

from collections.abc import Iterable
from operator import index
from typing import Any

from mpi4py import MPI

from ..kernels import _core
from .attempts import Mode, is_over
from .completion import take_what_is_over
from .errors import Error
from .lifetime import require_mpi
from .parent import Round, current_round, request_of
from .sleepers import sleep_through, sleepers

_pools: dict[int, list[Round]] = {}


def checked_async_id(async_id: int) -> int:
    """Call this before starting the operation, so that a bad id leaves nothing in flight."""
    try:
        return index(async_id)
    except TypeError:
        raise TypeError(f"async_id={async_id!r}: pass an integer") from None


def join_async(async_id: int, *requests: _core.Request | MPI.Request) -> None:
    """Make started requests, ours or native ones, part of `async_id`. Local.

    The id stands for the round that a persistent request of ours is in now, and not for later ones.
    """
    if type(async_id) is not int:
        async_id = checked_async_id(async_id)
    rounds = []
    for request in _core.checked_requests(requests):
        if isinstance(request, _core.Request) and not request._is_active and request:
            raise Error(MPI.ERR_REQUEST, f"join_async with an inactive request ({request}): Start it first")
        rounds.append(current_round(request))
    _pools.setdefault(async_id, []).extend(rounds)


def wait_async(*ids: int) -> None:
    """Complete every operation under each id, in the order they joined, and release the ids. Local.

    After an error or a timeout, the operations that are still pending stay under their ids.
    """
    if _core.is_closed():
        require_mpi("wait_async")
    pools = _take_pools(ids)
    requests = [request_of(round) for _, pool in pools for round in pool]
    try:
        if sleepers:
            sleep_through(f"wait_async of {ids}", requests)
        if left := _core.wait_all(_Name(ids), requests, None, False):
            _raise_first_failure(left)
    except BaseException:
        _put_back(pools)
        raise


def test_async(async_id: int) -> bool:
    """If every operation under the id is over, act as `wait_async` and return True. Local."""
    require_mpi("test_async")
    requests = [request_of(round) for round in _pools.get(checked_async_id(async_id), ())]
    _core.progress()
    over = [is_over(request) for request in requests]
    if not all(over) and not any(isinstance(each, _core.Request) and each._error for each in requests):
        _core.give_way()
        return False
    wait_async(async_id)
    return True


test_async.__test__ = False  # type: ignore[attr-defined]  # pytest would collect it where it is imported


class _Name(tuple[int, ...]):
    def __str__(self) -> str:
        return f"wait_async({', '.join(map(str, self))})"


def _take_pools(ids: Iterable[int]) -> list[tuple[int, list[Round]]]:
    checked = [each if type(each) is int else checked_async_id(each) for each in ids]
    return [(async_id, _pools.pop(async_id)) for async_id in checked if async_id in _pools]


def _put_back(pools: list[tuple[int, list[Round]]]) -> None:
    for async_id, pool in pools:
        if left := [round for round in pool if _is_unfinished(request_of(round))]:
            _pools[async_id] = left + _pools.get(async_id, [])


def _is_unfinished(request: Any) -> bool:
    return request._is_active if isinstance(request, _core.Request) else bool(request)


def _raise_first_failure(entries: list[Any]) -> None:
    errors = [error for _, error in take_what_is_over(entries, None, Mode.BUFFERS)[1]]
    for other in errors[1:4]:
        errors[0].add_note(f"Another operation failed too: {other}")
    if errors:
        raise errors[0]

"""XcalableMP's async ids: each names a pool of requests."""

from operator import index
from typing import Any

from mpi4py import MPI

from ..binding import _core
from .completion import take_what_is_over
from .engine import engine
from .errors import Error
from .lifetime import require_mpi
from .polling import Mode, all_over_or_one_failed
from .wait_functions import sleep_through, sleepers

Rounds = list[tuple[Any, int]]


def checked_async_id(async_id: int) -> int:
    """Call this before starting the operation, so that a bad id leaves nothing in flight."""
    try:
        return index(async_id)
    except TypeError:
        raise TypeError(f"async_id={async_id!r}: pass an integer") from None


def join_async(async_id: int, *requests: _core.Request | MPI.Request) -> None:
    """Make started requests, ours or native ones, part of `async_id`. Local.

    The id stands for the round that a persistent request of ours is in now, and not for later ones.

    Parameters
    ----------
    async_id : int
        Any integer, which other operations may share.
    *requests : Request or MPI.Request
        The requests, which `wait_async` then completes.

    Examples
    --------
    >>> mw.join_async(1, MPI.COMM_WORLD.Ibarrier())
    >>> mw.wait_async(1)
    """
    if type(async_id) is not int:
        async_id = checked_async_id(async_id)
    rounds = _core.rounds_of(requests)
    for request, _ in rounds:
        if request and not _is_unfinished(request):
            raise Error(MPI.ERR_REQUEST, f"join_async with an inactive request ({request}): Start it first")
    if (pool := engine.async_pools.setdefault(async_id, rounds)) is not rounds:
        pool += rounds


def wait_async(*ids: int) -> None:
    """Complete every operation under each id, in the order they joined, and release the ids. Local.

    After an error or a timeout, the operations that are still pending stay under their ids.

    Parameters
    ----------
    *ids : int
        The async ids. An unknown one counts as complete.

    Examples
    --------
    >>> u, v = mw.zeros(8, shadow=1), mw.zeros(8, shadow=1)
    >>> u.reflect(async_id=1)
    >>> v.reflect(async_id=2)
    >>> mw.wait_async(1, 2)
    """
    if _core.engine.closed:
        require_mpi("wait_async")
    for async_id in ids:
        if type(async_id) is not int:
            return wait_async(*map(checked_async_id, ids))
    pools, requests = {}, []
    for async_id in ids:
        if pool := engine.async_pools.pop(async_id, None):
            pools[async_id] = pool
            requests += _core.still_current(pool)
    try:
        if sleepers:
            sleep_through(("wait_async", ids), requests)
        if left := _core.wait_all(("wait_async", ids), requests, None, False):
            _raise_first_failure(left)
    except BaseException:
        _put_back(pools)
        raise


def test_async(async_id: int) -> bool:
    """If every operation under the id is over, act as `wait_async` and return True. Local.

    Parameters
    ----------
    async_id : int
        The id. An unknown one counts as complete.

    Returns
    -------
    bool
        Whether the id is complete, and so released.

    Examples
    --------
    >>> u = mw.zeros(8, shadow=1)
    >>> u.reflect(async_id=1)
    >>> while not mw.test_async(1):
    ...     pass  # other work
    """
    require_mpi("test_async")
    requests = _core.still_current(engine.async_pools.get(checked_async_id(async_id), []))
    if not all_over_or_one_failed(requests):
        return False
    wait_async(async_id)
    return True


test_async.__test__ = False  # type: ignore[attr-defined]  # pytest would collect it where it is imported


def _put_back(pools: dict[int, Rounds]) -> None:
    for async_id, pool in pools.items():
        if left := [request for request in _core.still_current(pool) if _is_unfinished(request)]:
            engine.async_pools[async_id] = _core.rounds_of(left) + engine.async_pools.get(async_id, [])


def _is_unfinished(request: Any) -> bool:
    return request._is_active if isinstance(request, _core.Request) else bool(request)


def _raise_first_failure(entries: list[Any]) -> None:
    errors = [error for _, error in take_what_is_over(entries, None, Mode.BUFFERS)[1]]
    for other in errors[1:4]:
        errors[0].add_note(f"Another operation failed too: {other}")
    if errors:
        raise errors[0]

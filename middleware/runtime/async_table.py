"""XcalableMP's async ids: each names a pool of requests."""

from operator import index

from ..kernels import _core
from .request import Request

_pools: dict[int, list[Request]] = {}


def checked_async_id(async_id: int) -> int:
    """Call this before starting the operation, so that a bad id leaves nothing in flight."""
    try:
        return index(async_id)
    except TypeError:
        raise TypeError(f"async_id={async_id!r}: pass an integer") from None


def join_async(async_id: int, request: Request) -> None:
    """Make a started request part of `async_id`. Local."""
    _pools.setdefault(checked_async_id(async_id), []).append(request)


def wait_async(*ids: int) -> None:
    """Complete every operation under each id, and release the ids. Local."""
    for async_id in [checked_async_id(async_id) for async_id in ids]:
        for request in _pools.get(async_id, ()):
            request.Wait()
        _pools.pop(async_id, None)


def test_async(async_id: int) -> bool:
    """If every operation under the id is over, act as `wait_async` and return True. Local."""
    _core.progress()
    if not all(request._settle() for request in _pools.get(checked_async_id(async_id), ())):
        _core.give_way()
        return False
    wait_async(async_id)
    return True


test_async.__test__ = False  # type: ignore[attr-defined]  # pytest would collect it where it is imported

"""Checks a call's arguments once, however many arrays it is made for."""

import pickle
from collections.abc import Callable, Hashable
from functools import lru_cache
from typing import Any, TypeVar

T = TypeVar("T")


def pickled(given: object) -> bytes | None:
    """Tells a user's arguments apart, which `==` does not: it takes True for 1, and a list may change."""
    try:
        return pickle.dumps(given)
    except Exception:
        return None


def remembered(check: Callable[..., T], known: tuple[Hashable, ...], given: tuple[object, ...]) -> T:
    """`check(*known, *given)`, for a pure function of what the user has `given`."""
    key = pickled(given)
    result: T = check(*known, *given) if key is None else _checked(check, known, key)
    return result


@lru_cache(128)
def _checked(check: Callable[..., Any], known: tuple[Hashable, ...], key: bytes) -> Any:
    return check(*known, *pickle.loads(key))

"""Checks a call's arguments once, however many arrays it is made for."""

import pickle
from collections.abc import Callable, Hashable
from functools import lru_cache
from typing import Any, TypeVar

T = TypeVar("T")


def remembered(check: Callable[..., T], known: tuple[Hashable, ...], given: tuple[object, ...]) -> T:
    """`check(*known, *given)`, for a pure function. What the user has `given` is told apart by its pickle,
    since `==` takes True for 1, and a list may change."""
    try:
        pickled = pickle.dumps(given)
    except Exception:
        return check(*known, *given)
    result: T = _checked(check, known, pickled)
    return result


@lru_cache(128)
def _checked(check: Callable[..., Any], known: tuple[Hashable, ...], pickled: bytes) -> Any:
    return check(*known, *pickle.loads(pickled))

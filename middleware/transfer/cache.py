"""Bounds a cache by dropping what was used least recently."""

from collections.abc import Callable, MutableMapping
from typing import TypeVar

K = TypeVar("K")
V = TypeVar("V")


def recent(table: MutableMapping[K, V], key: K, create: Callable[[], V], most: int) -> V:
    """The table's entry, made if missing. The least recently used makes room."""
    entry = table.pop(key, None)
    table[key] = entry = create() if entry is None else entry
    if len(table) > most:
        del table[next(iter(table))]
    return entry

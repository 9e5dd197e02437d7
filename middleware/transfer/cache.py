"""The one cache: bindings, idle exchanges and works, of which the least recently used make room."""

import weakref
from collections.abc import Callable, Hashable, Iterable
from functools import partial
from typing import Any, NamedTuple, TypeVar

from ..binding import _core

T = TypeVar("T")

BASE_BYTES = 8 << 20
BYTES_PER_ARRAY_BYTE = 2  # a transposition and its inverse each buffer about what their two arrays hold
MOST_ENTRIES = 1024  # for MPI's sake, since even a small exchange holds requests
SMALLEST_ENTRY = 2 << 10


class _Entry(NamedTuple):
    value: Any
    nbytes: int
    watchers: list[weakref.ref[Any]]


class Cache:
    """A value's size is its `nbytes`. It needs no lock: at worst, two threads each make the same value."""

    def __init__(self) -> None:
        self.entries: dict[Hashable, _Entry] = {}
        self.most_bytes = BASE_BYTES
        """Each distributed array adds to it for as long as it lives."""
        self._bytes_at_most = 0

    @property
    def nbytes(self) -> int:
        return sum(entry.nbytes for entry in list(self.entries.values()))

    def get(self, key: Hashable, make: Callable[[], T], owners: Iterable[object] = ()) -> T:
        """The value for `key`, made if missing. It goes with any of its `owners`, so must not hold them."""
        if not (entry := self.entries.pop(key, None)):
            # No Python runs when an owner dies, or a signal could leave its entry to the next with its id.
            watchers = [weakref.ref(owner, partial(self.entries.pop, key)) for owner in owners]
            entry = _Entry(made := make(), SMALLEST_ENTRY + getattr(made, "nbytes", 0), watchers)
            self._bytes_at_most += entry.nbytes
        if entry.nbytes <= self.most_bytes:
            self.entries.setdefault(key, entry)
            if self._bytes_at_most > self.most_bytes or len(self.entries) > MOST_ENTRIES:
                self._trim()
        value: T = entry.value
        return value

    def find(self, key: Hashable) -> Any:
        """As `get`, but None if it is missing."""
        entry = self.entries.pop(key, None)
        return entry and self.entries.setdefault(key, entry).value

    def forget(self, key: Hashable) -> None:
        self.entries.pop(key, None)

    def _trim(self) -> None:
        self._bytes_at_most = self.nbytes
        for key in list(self.entries):
            if self._bytes_at_most <= self.most_bytes and len(self.entries) <= MOST_ENTRIES * 7 // 8:
                return
            if entry := self.entries.pop(key, None):
                self._bytes_at_most -= entry.nbytes


cache = Cache()
_core.engine.cache_entries = cache.entries

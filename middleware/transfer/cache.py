"""The one cache: plans, bindings and idle exchanges, of which the least recently used make room."""

import weakref
from collections.abc import Callable, Hashable, Iterable
from typing import Any, NamedTuple, TypeVar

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
    """A value's size is its `nbytes`. Each change is one operation on a dict, so no lock is needed."""

    def __init__(self) -> None:
        self.entries: dict[Hashable, _Entry] = {}
        self.nbytes, self.most_bytes = 0, BASE_BYTES

    def get(self, key: Hashable, make: Callable[[], T], owners: Iterable[object] = ()) -> T:
        """The value for `key`, made if missing. It goes with any of its `owners`, so must not hold them."""
        if entry := self.entries.pop(key, None):
            self.nbytes -= entry.nbytes
        else:
            watchers = [weakref.ref(owner, lambda _: self.forget(key)) for owner in owners]
            entry = _Entry(made := make(), SMALLEST_ENTRY + getattr(made, "nbytes", 0), watchers)
        if entry.nbytes <= self.most_bytes and self.entries.setdefault(key, entry) is entry:
            self.nbytes += entry.nbytes
            if self.nbytes > self.most_bytes or len(self.entries) > MOST_ENTRIES:
                self._trim()
        value: T = entry.value
        return value

    def forget(self, key: Hashable) -> None:
        if entry := self.entries.pop(key, None):
            self.nbytes -= entry.nbytes

    def make_room_for(self, owner: object, array_bytes: int) -> None:
        """While `owner` lives, the cache may grow in proportion to its array."""
        self._resize(BYTES_PER_ARRAY_BYTE * array_bytes)
        weakref.finalize(owner, self._resize, -BYTES_PER_ARRAY_BYTE * array_bytes).atexit = False

    def _resize(self, change: int) -> None:
        self.most_bytes += change

    def _trim(self) -> None:
        for key in list(self.entries):
            if self.nbytes <= self.most_bytes and len(self.entries) <= MOST_ENTRIES * 7 // 8:
                return
            self.forget(key)


cache = Cache()

"""What MPI's own partitioned requests get wrong, and the ways round that a peer cannot notice."""

import mmap
import secrets
from contextlib import suppress

from mpi4py import MPI

_MARK_BYTES = 4
_SLACKS = 4 << 30, 256 << 20  # pages that go unused cost nothing
_LEAST_SLACK = 1 << 20
_TESTS_FOR_FALSE_END = 100


class Landing:
    """Memory for a receive, which Open MPI fills without a look at its size, and even before its `Start`.

    It has room to spare, and random marks on both sides of its end tell how much the first round wrote.
    """

    def room(self, nbytes: int) -> memoryview:
        self._memory, self._end = _mapped(nbytes), nbytes
        self._marks = secrets.token_bytes(_MARK_BYTES), secrets.token_bytes(_MARK_BYTES)
        self._memory[nbytes : nbytes + _MARK_BYTES] = self._marks[1]
        if nbytes >= _MARK_BYTES:
            self._memory[nbytes - _MARK_BYTES : nbytes] = self._marks[0]
        return self._memory[:nbytes]

    def misfit(self) -> str | None:
        """Whether the sender has "more" or "fewer" bytes."""
        end, (inside, outside) = self._end, self._marks
        if self._memory[end : end + _MARK_BYTES] != outside:
            return "more"
        return "fewer" if end >= _MARK_BYTES and self._memory[end - _MARK_BYTES : end] == inside else None


def _mapped(nbytes: int) -> memoryview:
    for slack in _SLACKS:
        with suppress(OSError):
            return memoryview(mmap.mmap(-1, nbytes + slack, flags=mmap.MAP_PRIVATE))
    return memoryview(mmap.mmap(-1, nbytes + _LEAST_SLACK, flags=mmap.MAP_PRIVATE))


def means_unequal_totals(error: MPI.Exception) -> bool:
    """MPICH's class for that is only `ERR_OTHER`, so we read the text."""
    return "not identical in size" in str(error)


def ends_with_nothing_ready(send: MPI.Prequest) -> bool:
    """For a send that has just begun its second round. If so, it is inactive again, and has sent nothing.

    Open MPI 5.0 takes the partitions that are not yet ready for sent. It does send one at its `Pready`
    even while the request is inactive, so a round is right if its `Start` comes last.
    """
    return any(send.Test() for _ in range(_TESTS_FOR_FALSE_END))

"""Partitioned sends.

Adjacent partitions form groups. A group that is all ready leaves as one message, straight from the user's
buffer into a receive posted by `Start`. Partitions that must leave before their group, and all those of the
first round, are copied into pieces. Neither way needs an answer, or any call of ours, from the receiver.
"""

import secrets
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial

from mpi4py import MPI

from ...binding import _core
from ...context.channel import LARGE_MESSAGE, NOTHING
from ...context.context import Context
from . import background
from .base import Transfer, TransferSide, in_order
from .link import Topic
from .marking import AfterGpu, Marking

MOST_GROUPS = 1024  # MPI searches posted receives one by one
MOST_OUTGOING = 1024  # beyond that the receiver is not reading, so partitions may as well gather here


class Send(Marking, TransferSide):
    """A partitioned send."""

    def __init__(self, transfer: Transfer, aggregate: int) -> None:
        self._take_terms(transfer, sends=True)
        if self._peer != MPI.PROC_NULL:
            self._prepare(transfer.context, aggregate)
        self._open_with(self._staging.data, self._terms.per_group or self._partitions, aggregate > 0)

    def _prepare(self, context: Context | None, aggregate: int) -> None:
        partitions, each = self._partitions, self._terms.nbytes // self._partitions
        per_group = min(partitions, max(1, -(-aggregate // each))) if each else partitions
        self._terms = self._terms._replace(per_group=per_group)
        self._connect(context, min(MOST_GROUPS, -(-partitions // per_group)))
        self._each = each
        self._lock = threading.RLock()
        self._holds_seen = 0

    def _begin(self) -> None:
        """In round 1 the receiver has posted nothing, and an empty group would pass for a split one."""
        if not self._is_linked or self._pairing.groups or self._round == 0 or not self._each:
            return
        if self._link.failure(self._pairing, self._round + 1):
            return
        self._offer_shared_memory()
        self._make_groups(self._terms, self._link.peer.comm.Send_init)
        groups, size = self._pairing.groups, self._terms.per_group
        starts: list[Callable[[], object]] = [group.Start for group in groups]
        if self._staging.packs_whole:
            for k, first in enumerate(range(0, self._partitions, size)):
                pack = partial(self._staging.pack, first, min(first + size, self._partitions))
                starts[k] = partial(in_order, pack, starts[k])
        self._use_groups(
            tuple(starts), groups[0].Test if len(groups) == 1 else partial(_test_all, groups, [])
        )

    def _watch(self) -> None:
        if self._is_linked:
            background.watch(self._sweep)

    def _sweep(self) -> bool:
        """Send what has been held since the last tick, and say whether to come again."""
        if self._holds_seen != self._holds:
            self._holds_seen = self._holds
            return True
        self._flush()
        return not self._unwatch()

    def _flush(self) -> None:
        if not self._is_linked:
            self._take_held()
            return
        with self._lock:
            if self._unready and len(self._link.peer.outgoing) > MOST_OUTGOING:
                return
            loose, closed = self._take_held()
            if not loose or self._link.failure(self._pairing, self._round):
                return
            try:
                self._send_pieces(loose)
                if self._round > 1:
                    self._close(closed)
            except Exception as error:  # for the wait, whichever thread is sending
                self._pairing.error = error

    def _send_pieces(self, partitions: list[int]) -> None:
        runs = list(_runs(partitions))
        if self._staging.packs:
            for first, stop in runs:
                self._staging.pack(first, stop)
        unit, data = self._each or 1, self._staging.data
        for piece in _pieces((first * unit, stop * unit) for first, stop in runs):
            words = [self._round, *(end for run in piece for end in run)]
            self._link.tell(self._pairing, Topic.PIECE, words, [data[begin:end] for begin, end in piece])

    def _close(self, groups: list[int]) -> None:
        """An empty message ends the receive of a group that left in pieces.

        It is synchronous, so that a sender cannot pile up copies by running rounds ahead.
        """
        send, tags = self._link.peer.comm.Issend, self._terms.group_tags
        self._pairing.closers += [send(NOTHING, self._link.peer.rank, tags[group]) for group in groups]

    def _poll(self) -> bool:
        """Whether the handshake and the round's pieces are done with."""
        if not self._is_linked:  # threads may still be marking partitions after the wait
            self._ended_early |= self._unready > 0
            return True
        pairing = self._pairing
        if self._held:
            self._flush()
        if pairing.theirs is None or self._link.peer.outgoing:
            self._check_peer()
        if self._unready or pairing.theirs is None:
            self._raise_failure()
            return False
        with self._lock:  # the last Pready may still be sending
            self._raise_failure()
            if self._held or not _test_all(pairing.closers, []):
                return False
            pairing.closers.clear()
        return True

    def _offer_shared_memory(self) -> None:
        """Only at the second Start, as a request that is used once would gain nothing by it."""
        theirs = self._pairing.theirs
        if not (self._terms.host and theirs and theirs.host == self._terms.host):
            return
        secret = secrets.randbits(63)
        if lane := _core.open_lane(self._terms.nbytes, self._partitions, secret):
            self._offer_lane(lane)
            self._link.tell(self._pairing, Topic.LANE, (secret, lane.segment))

    def _leave_messages(self) -> None:
        self._use_groups()
        while self._starting:
            time.sleep(0)
        with self._lock:
            super()._leave_messages()

    def _describe(self) -> str:
        return self._describe_with(self._describe_unready())


class GpuSend(AfterGpu, Send):
    """A partitioned send from a GPU."""


def _test_all(requests: Sequence[MPI.Request], statuses: list[MPI.Status]) -> bool:
    """Raises the failed send's own error, such as `ERR_PROC_FAILED`, in place of `ERR_IN_STATUS`."""
    try:
        return MPI.Request.Testall(requests, statuses)
    except MPI.Exception:
        for status in statuses:
            if status.error not in (MPI.SUCCESS, MPI.ERR_PENDING):
                raise MPI.Exception(status.error) from None
        raise


def _runs(partitions: list[int]) -> Iterator[tuple[int, int]]:
    partitions.sort()
    first = stop = partitions[0]
    for partition in partitions:
        if partition != stop:
            yield first, stop
            first = partition
        stop = partition + 1
    yield first, stop


def _pieces(runs: Iterable[tuple[int, int]]) -> Iterator[list[tuple[int, int]]]:
    """Byte ranges, cut and bundled so that each bundle but the last has `LARGE_MESSAGE` bytes."""
    piece, room = [], LARGE_MESSAGE
    for begin, end in runs:
        while begin < end:
            length = min(end - begin, room)
            piece.append((begin, begin + length))
            begin, room = begin + length, room - length
            if not room:
                yield piece
                piece, room = [], LARGE_MESSAGE
    if piece:
        yield piece

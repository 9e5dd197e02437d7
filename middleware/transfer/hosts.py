"""Shared memory between the ranks of one host."""

import warnings
from collections.abc import Callable
from itertools import cycle

import numpy as np
from mpi4py import MPI

from ..binding import _core
from ..context.agreement import gathering
from ..context.context import Context
from ..context.interrupts import run_step
from ..context.reclaiming import with_room
from ..context.segments import ADDRESSES, PAGES, Shortage, free_pages, shares_memory, sharing, shortage_of
from ..requests.composite import Steps
from ..requests.failures import revoke
from ..requests.lifetime import Stage, at_shutdown
from ..requests.native import NativeOperation
from .messages import Message, bytes_type

MOST_ROOM = 1 << 30
_PAGE = 1 << 16
# Addresses of slots that were given back are reused only for slots of the same size.
_ADDRESSES_PER_BYTE = 4
# Of the addresses that are left to the process, so that later communicators get some too.
_SHARE_OF_ONE_MAILBOX = 4
_SETTING_UP = "set-up of shared memory waiting for the other ranks of this host"

_warned = False


def _host_comm(context: Context) -> MPI.Intracomm:
    """Every rank splits, whatever its setting, so that ranks that differ in it cannot hang."""
    comm = with_room(lambda: context.comm.Split_type(MPI.COMM_TYPE_SHARED, context.rank), context.comm)
    return context.own(MPI.Intracomm(comm))


class Host:
    """The ranks of a context that share this rank's memory, and their mailbox."""

    def __init__(self, context: Context) -> None:
        self.mailbox: _core.Mailbox | None = None
        self._neighbours: dict[int, int] = {}
        self._room, self._shortage = 0, PAGES
        self._tags = cycle(range(32768))
        if context.size > 1:
            self._comm = context.service(_host_comm)
            if self._comm.size > 1:
                opened = run_step(self._comm, "mailbox", _opening(self._comm, context.rank), _SETTING_UP)
                self.mailbox, self._neighbours, self._room, self._shortage = opened

    def revoke(self) -> None:
        """End every exchange that waits for a rank of this host."""
        if self.mailbox:
            self.mailbox.revoke()
            revoke([self._comm])

    def neighbour(self, peer: int, nbytes: int) -> int | None:
        """The peer's place in the mailbox, or None if the message goes by MPI. Both ends answer alike."""
        if peer not in self._neighbours:
            return None
        if nbytes <= self._room // 4:
            return self._neighbours[peer]
        if self._room < MOST_ROOM:
            _warn_once(self._shortage, f"has too little room for a message of {nbytes} bytes")
        return None

    def spill(self, neighbour: int, nbytes: int, pack: Callable[[object], None]) -> int:
        """Send by MPI what the mailbox has no room for just now, and return the tag.

        Nothing waits for this send: the receiver learns of it only in a test or wait of ours.
        """
        _warn_once(self._shortage, f"has no room left for a message of {nbytes} bytes")
        buffer, tag = np.empty(nbytes, np.uint8), next(self._tags)
        pack(buffer)
        with bytes_type(nbytes) as (count, datatype):
            SpilledSend(self._comm.Isend((buffer, count, datatype), neighbour, tag)).Free()
        return tag

    def fetch(self, neighbour: int, nbytes: int, tag: int) -> Message:
        buffer = np.empty(nbytes, np.uint8)
        with bytes_type(nbytes) as (count, datatype):
            return Message.of(self._comm.Irecv((buffer, count, datatype), neighbour, tag), buffer)


def _opening(
    comm: MPI.Intracomm, rank: int
) -> Steps[tuple[_core.Mailbox | None, dict[int, int], int, Shortage]]:
    """The mailbox, each rank's place in it, the bytes that each may fill, and what limits those."""
    try:
        mine = _room_per_rank(comm.size)
    except OSError as error:
        mine = 0, PAGES
        _warn_once(PAGES, f"cannot be used ({error})")
    offers = yield from gathering(comm, (rank, mine))
    room, shortage = min(offer for _, offer in offers)
    if not room:
        return None, {}, 0, shortage
    nbytes = comm.size * room * _ADDRESSES_PER_BYTE
    made = yield from sharing(
        comm, nbytes, lambda _, segment: _core.Mailbox(segment, comm.rank, comm.size, room)
    )
    if isinstance(made, OSError):
        _warn_once(shortage_of(made), f"cannot hold one more communicator's mailbox ({made})")
        return None, {}, 0, shortage
    return made, {other: place for place, (other, _) in enumerate(offers)}, room, shortage


class SpilledSend(NativeOperation):
    def __init__(self, native: MPI.Request) -> None:
        super().__init__(native, "a message of an array exchange waiting for its receiver")


def _finish_spilled_sends() -> None:
    def are_over() -> bool:
        spilled = [request for request in _core.in_flight() if isinstance(request, SpilledSend)]
        for request in spilled:  # the wait loop does not poll freed requests
            request._advance()
        return not spilled

    _core.wait_until(are_over, "exit waiting for other ranks to receive their halos")


def _room_per_rank(ranks: int) -> tuple[int, Shortage]:
    """All mailboxes of this process share its part of the folder."""
    if not shares_memory():
        return 0, PAGES
    pages = free_pages() // ranks + _core.reserved_bytes() // 2
    _core.limit_reserved_bytes(max(pages, _core.reserved_bytes() + _PAGE))
    addresses = _core.addresses_left() // (_SHARE_OF_ONE_MAILBOX * ranks * _ADDRESSES_PER_BYTE)
    room = max(min(MOST_ROOM, pages, addresses) // _PAGE, 1) * _PAGE
    return room, ADDRESSES if addresses < min(pages, MOST_ROOM) else PAGES


def _warn_once(shortage: Shortage, problem: str) -> None:
    global _warned
    if not _warned:
        _warned = True
        remedy = f"{shortage.remedy}, or set MIDDLEWARE_SHARED_MEMORY=0"
        message = f"{shortage.what} {problem}; using MPI messages instead. {remedy}"
        warnings.warn(message, RuntimeWarning, stacklevel=2)


at_shutdown(Stage.DELIVER, _finish_spilled_sends)


def connect(context: Context) -> Host:
    """Let exchanges on `context` use shared memory. Collective the first time."""
    return context.service(Host)

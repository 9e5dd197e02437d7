"""Shared memory between the ranks of one host."""

import warnings
from collections.abc import Callable
from functools import partial
from itertools import count

import numpy as np
from mpi4py import MPI

from ..binding import _core
from ..context.agreement import gathering
from ..context.context import Context, connect_arrays
from ..context.counts import bytes_type
from ..context.interrupts import run_step, turns_of
from ..context.segments import (
    ADDRESSES,
    PAGES,
    Shortage,
    free_pages,
    host_id,
    hosts_of,
    sharing,
    shortage_of,
)
from ..context.tags import tag_ranges
from ..requests.composite import Steps
from ..requests.native import NativeOperation
from .messages import Message
from .teams import Team, form_voters

MOST_ROOM = 1 << 30
_PAGE = 1 << 16
# Addresses of slots that were given back are reused only for slots of the same size.
_ADDRESSES_PER_BYTE = 4
# Of the addresses that are left to the process, so that later communicators get some too.
_SHARE_OF_ONE_MAILBOX = 4
_SETTING_UP = "set-up of shared memory waiting for the other ranks"

_warned = False


class Host:
    """The ranks of a context that share this rank's memory, and their mailbox."""

    def __init__(self, context: Context) -> None:
        self.mailbox: _core.Mailbox | None = None
        self._ranks: list[int] = []
        self.room, self._shortage = 0, PAGES
        context.service(connect_arrays)
        self._comm, self._tags, self._spills = context.comm, tag_ranges(context.tag_ub).spills, count()
        self.hosts = [0]
        if context.size > 1:
            self.hosts, opened = run_step(self._comm, "mailbox", _meeting_hosts(self._comm), _SETTING_UP)
            if opened:
                self.mailbox, self._ranks, self.room, self._shortage = opened
        self.neighbours = {rank: place for place, rank in enumerate(self._ranks)}
        context.form_team = partial(Team, self)
        Team(self, context, context.comm, range(context.size))
        if turns_of(context.channel.comm).start_tally:
            form_voters(context, self)

    def revoke(self) -> None:
        """End every exchange that waits for the mailbox."""
        if self.mailbox:
            self.mailbox.revoke()

    def neighbour(self, peer: int, nbytes: int) -> int | None:
        """The peer's place in the mailbox, or None if the message goes by MPI. Both ends answer alike."""
        if peer not in self.neighbours:
            return None
        if nbytes <= self.room // 4:
            return self.neighbours[peer]
        if self.room < MOST_ROOM:
            _warn_once(self._shortage, f"has too little room for a message of {nbytes} bytes")
        return None

    def spill(self, neighbour: int, nbytes: int, pack: Callable[[object], None]) -> int:
        """Send by MPI what the mailbox has no room for just now, and return the tag.

        Nothing waits for this send: the receiver learns of it only in a test or wait of ours.
        """
        _warn_once(self._shortage, f"has no room left for a message of {nbytes} bytes")
        buffer, tag = np.empty(nbytes, np.uint8), self._tags[next(self._spills) % len(self._tags)]
        pack(buffer)
        with bytes_type(nbytes) as (items, datatype):
            native = self._comm.Isend((buffer, items, datatype), self._ranks[neighbour], tag)
        send = NativeOperation(native, "a message of an array exchange waiting for its receiver")
        send.is_owed = True
        send.Free()
        return tag

    def fetch(self, neighbour: int, nbytes: int, tag: int) -> Message:
        buffer = np.empty(nbytes, np.uint8)
        with bytes_type(nbytes) as (items, datatype):
            return Message.of(
                self._comm.Irecv((buffer, items, datatype), self._ranks[neighbour], tag), buffer
            )


def _meeting_hosts(comm: MPI.Intracomm) -> Steps[tuple[list[int], object]]:
    """Each rank's host, and what `_opening` gives if any two have the same."""
    try:
        host = host_id()
    except OSError as error:
        host = 0
        _warn_once(PAGES, f"cannot be used ({error})")
    hosts = yield from hosts_of(comm, host)
    ranks = [rank for rank, each in enumerate(hosts) if each == hosts[comm.rank]]
    return hosts, (yield from _opening(comm, ranks)) if len(set(hosts)) < comm.size else None


def _opening(
    comm: MPI.Intracomm, ranks: list[int]
) -> Steps[tuple[_core.Mailbox, list[int], int, Shortage] | None]:
    """The mailbox of this host, its `ranks`, the bytes that each may fill, and what limits those."""
    size, place = len(ranks), ranks.index(comm.rank)
    room, shortage = min(
        (yield from gathering(comm, _room_per_rank(size) if size > 1 else (0, PAGES), ranks))
    )
    nbytes = size * room * _ADDRESSES_PER_BYTE
    made = yield from sharing(
        comm, ranks, nbytes, lambda _, segment: _core.Mailbox(segment, place, size, room)
    )
    if isinstance(made, OSError):
        _warn_once(shortage_of(made), f"cannot hold one more communicator's mailbox ({made})")
    return (made, ranks, room, shortage) if isinstance(made, _core.Mailbox) else None


def _room_per_rank(ranks: int) -> tuple[int, Shortage]:
    """All mailboxes of this process share its part of the folder."""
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


def connect(context: Context) -> Host:
    """Let exchanges on `context` use shared memory. Collective the first time."""
    return context.service(Host)

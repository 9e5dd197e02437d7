"""Shared memory between the ranks of one host."""

import os
import resource
import shutil
import sys
import tempfile
import warnings
from contextlib import ExitStack
from itertools import cycle
from typing import NamedTuple

import numpy as np
from mpi4py import MPI

from ..kernels import _core
from ..kernels.programs import Program
from ..runtime.agreement import gather_objects
from ..runtime.context import Context
from ..runtime.failures import revoke
from ..runtime.lifetime import before_shutdown
from ..runtime.reclaiming import with_room
from ..runtime.settings import settings
from ..runtime.waiting import NativeOperation
from .datatypes import bytes_type
from .messages import Message

FOLDER = "/dev/shm"
MOST_ROOM = 1 << 30
_PAGE = 1 << 16
_SETTING_UP = "set-up of shared memory waiting for the other ranks of this host"

_warned = False


class Offer(NamedTuple):
    rank: int
    room: int
    path: str | None


class Host:
    """The ranks of a context that share this rank's memory, and their mailbox."""

    def __init__(self, context: Context) -> None:
        self.mailbox: _core.Mailbox | None = None
        self._neighbours: dict[int, int] = {}
        self._room = 0
        self._tags = cycle(range(32768))
        if context.size > 1:
            # Every rank splits, whatever its setting, so that ranks that differ in it cannot hang.
            comm = with_room(
                lambda: context.comm.Split_type(MPI.COMM_TYPE_SHARED, context.rank), context.comm
            )
            self._comm = context.own(MPI.Intracomm(comm))
            if self._comm.size > 1:
                self._open_mailbox(context.rank)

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
            _warn_once(f"{FOLDER} has too little room for a message of {nbytes} bytes")
        return None

    def spill(self, neighbour: int, nbytes: int, pack: Program) -> int:
        """Send by MPI what the mailbox has no room for just now, and return the tag.

        Nothing waits for this send: the receiver learns of it only in a test or wait of ours.
        """
        _warn_once(f"{FOLDER} has no room left for a message of {nbytes} bytes")
        buffer, tag = np.empty(nbytes, np.uint8), next(self._tags)
        pack(buffer)
        with bytes_type(nbytes) as (count, datatype):
            SpilledSend(self._comm.Isend((buffer, count, datatype), neighbour, tag)).Free()
        return tag

    def fetch(self, neighbour: int, nbytes: int, tag: int) -> Message:
        buffer = np.empty(nbytes, np.uint8)
        with bytes_type(nbytes) as (count, datatype):
            return Message.of(self._comm.Irecv((buffer, count, datatype), neighbour, tag), buffer)

    def _open_mailbox(self, rank: int) -> None:
        """The file has a name only until all have opened it, so even a killed job leaves nothing behind."""
        comm, problem = self._comm, None
        with ExitStack() as stack:
            room, path = 0, None
            try:
                room = _room_per_rank(comm.size)
                if room and comm.rank == 0:
                    path = stack.enter_context(
                        tempfile.NamedTemporaryFile(prefix="middleware-", dir=FOLDER)
                    ).name
                    os.truncate(path, comm.size * _region(room))
            except OSError as error:
                room, problem = 0, str(error)
            offers: list[Offer] = gather_objects(comm, Offer(rank, room, path), _SETTING_UP)
            room, path = min(offer.room for offer in offers), offers[0].path
            if room and path:
                try:
                    with open(path, "r+b", buffering=0) as file:
                        self.mailbox = _core.Mailbox(file.fileno(), comm.rank, comm.size, _region(room), room)
                except OSError as error:
                    problem = str(error)
            if all(gather_objects(comm, self.mailbox is not None, _SETTING_UP)):
                self._room = room
                self._neighbours = {offer.rank: place for place, offer in enumerate(offers)}
                return
        self.mailbox = None
        if problem:
            _warn_once(f"{FOLDER} cannot be used ({problem})")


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


def _room_per_rank(ranks: int) -> int:
    """Half of what is free stays free, since MPI's own pages are not reserved."""
    if not settings().shared_memory or sys.platform != "linux":
        return 0
    room = min(MOST_ROOM, shutil.disk_usage(FOLDER).free // (2 * ranks))
    address_space = resource.getrlimit(resource.RLIMIT_AS)[0]
    if address_space != resource.RLIM_INFINITY:
        room = min(room, address_space // (64 * ranks))
    return max(room // _PAGE, 1) * _PAGE


def _region(room: int) -> int:
    """Addresses of slots that were given back are reused only for slots of the same size."""
    return 4 * room


def _warn_once(problem: str) -> None:
    global _warned
    if not _warned:
        _warned = True
        message = (
            f"{problem}; using MPI messages instead. Enlarge {FOLDER}, or set MIDDLEWARE_SHARED_MEMORY=0"
        )
        warnings.warn(message, RuntimeWarning, stacklevel=2)


before_shutdown(_finish_spilled_sends)


def connect(context: Context) -> Host:
    """Let exchanges on `context` use shared memory. Collective the first time."""
    return context.service(Host)

"""The messages on a tape: how each finds its other end, and how its adjoint travels back.

Messages between two ranks with one tag match in the order in which their calls were started, wildcards
or not. So both ends can number them alike afterwards, and the forward messages need no header.
"""

import pickle
from bisect import bisect_left
from collections import defaultdict, deque
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from mpi4py import MPI
from numpy.typing import NDArray

from ..kernels import _core
from ..runtime.agreement import agree
from ..runtime.settings import settings
from ..runtime.waiting import wait_native
from .buffers import Cells
from .envelopes import Envelope, require_pairing

FIRST_ADJOINT_TAG = 2
MANIFEST_TAG, PRODUCT_TAG = range(FIRST_ADJOINT_TAG)
_TAGS_BETWEEN_TAPES = 15485863  # a tape may be reversed while another has messages in flight

Channel = tuple[int, int]
"""A tag, and 0 or the number of a partitioned request."""


class Entry(NamedTuple):
    """What the other end learns of a message."""

    envelope: Envelope
    dtype: str
    cuts: list[int]


Manifest = dict[bool, dict[Channel, list[Entry]]]
"""One rank's sends to a peer (True) and its receives from it (False)."""


class Message:
    """One end of a message. Its adjoint travels in pieces, cut wherever either end deals with a part."""

    __slots__ = "cells", "cuts", "envelope", "first", "incoming", "ledger", "pieces", "sends", "stream"

    def __init__(self, ledger: "Ledger", sends: bool, cells: Cells, envelope: Envelope, stream: int) -> None:
        self.ledger, self.sends, self.stream = ledger, sends, stream
        self.cells, self.envelope = cells, envelope
        self.cuts: list[int] = []
        self.pieces: list[int] = []
        self.first = 0
        self.incoming: list[tuple[MPI.Request, NDArray[Any]] | None] | None = None

    def entry(self) -> Entry:
        return Entry(self.envelope, self.cells.value.dtype.name, sorted({0, self.cells.size, *self.cuts}))

    def expect(self) -> None:
        """The reverse of a send's completion."""
        if self.incoming is None:
            self.incoming = []
            for k in range(len(self.pieces) - 1):
                adjoint = np.empty(self.pieces[k + 1] - self.pieces[k], self.cells.value.dtype)
                self.incoming.append(
                    (self.ledger.receive(adjoint, self.envelope.peer, self.first + k), adjoint)
                )

    def accumulate(self, begin: int, end: int) -> None:
        """The reverse of handing those cells over."""
        self.expect()
        incoming, (call, peer, tag, _) = self.incoming or [], self.envelope
        for k in self._pieces_in(begin, end):
            if piece := incoming[k]:
                wait_native(piece[0], f"reverse of {call} with tag {tag} waiting for rank {peer}")
                cells = self.cells.part(*self.pieces[k : k + 2])
                cells.write(cells.derivative, piece[1], add=True)
                incoming[k] = None

    def give_back(self, begin: int, end: int) -> None:
        """The reverse of those cells' arrival. It never waits, so no send mode can make it deadlock."""
        adjoint = self.cells.part(begin, end).take_derivative()
        for k in self._pieces_in(begin, end):
            piece = adjoint[self.pieces[k] - begin : self.pieces[k + 1] - begin]
            self.ledger.send(piece, self.envelope.peer, self.first + k)

    def _pieces_in(self, begin: int, end: int) -> range:
        return range(
            bisect_left(self.pieces, begin), min(bisect_left(self.pieces, end), len(self.pieces) - 1)
        )


class Ledger:
    """A tape's messages in the order of their starts."""

    def __init__(self, comm: MPI.Intracomm, tag_ub: int, serial: int) -> None:
        self._comm, self._tags, self._offset = (
            comm,
            tag_ub + 1 - FIRST_ADJOINT_TAG,
            serial * _TAGS_BETWEEN_TAPES,
        )
        self.messages: list[Message] = []
        self.takes_census = True
        self.leaving: deque[MPI.Request] = deque()

    def add(self, sends: bool, cells: Cells, envelope: Envelope, stream: int = 0) -> Message:
        self.messages.append(Message(self, sends, cells, envelope, stream))
        return self.messages[-1]

    def send(self, adjoint: NDArray[Any], peer: int, number: int) -> None:
        self.leaving.append(self._comm.Isend(adjoint, peer, self._tag(number)))
        while self.leaving and self.leaving[0].Test():
            self.leaving.popleft()

    def receive(self, adjoint: NDArray[Any], peer: int, number: int) -> MPI.Request:
        return self._comm.Irecv(adjoint, peer, self._tag(number))

    def flush(self) -> None:
        while self.leaving:
            wait_native(self.leaving.popleft(), "reverse waiting for other ranks to take their adjoints")

    def match(self) -> None:
        """Number the pieces of every message as its other end does. Collective over the communicator."""
        mine: dict[int, dict[bool, dict[Channel, list[Message]]]] = defaultdict(lambda: {True: {}, False: {}})
        for message in self.messages:
            _, peer, tag, _ = message.envelope
            message.pieces, message.incoming = [], None
            if peer >= 0:  # else a receive that was cancelled or failed
                mine[peer][message.sends].setdefault((tag, message.stream), []).append(message)
        census = self.takes_census
        peers = self._census(list(mine)) if census else list(mine)
        manifests = self._swap({peer: _manifest(mine[peer]) for peer in peers})
        error = None
        try:
            for peer in peers:
                for sends in True, False:
                    _number(mine[peer][sends], manifests[peer][not sends])
        except (TypeError, ValueError) as found:
            if not census:
                raise
            error = found
        if census:
            self.takes_census = bool(agree(self._comm, "reverse", {}, error, bool(peers))) or settings().check

    def _tag(self, number: int) -> int:
        return FIRST_ADJOINT_TAG + (self._offset + number) % self._tags

    def _census(self, peers: Sequence[int]) -> list[int]:
        """`peers`, and the ranks that have an active end of a message whose end here was passive."""
        flags = np.zeros((2, self._comm.size), np.uint8)
        flags[0, peers] = 1
        description = f"reverse waiting for all of its {self._comm.size} ranks to call it"
        wait_native(self._comm.Ialltoall(flags[0], flags[1]), description)
        return [int(peer) for peer in np.flatnonzero(flags.any(axis=0))]

    def _swap(self, manifests: dict[int, Manifest]) -> dict[int, Manifest]:
        for peer, manifest in manifests.items():
            self.leaving.append(self._comm.Isend(pickle.dumps(manifest), peer, MANIFEST_TAG))
        theirs = {peer: self._fetch(peer) for peer in manifests}
        self.flush()
        return theirs

    def _fetch(self, peer: int) -> Manifest:
        status = MPI.Status()
        description = f"reverse waiting for rank {peer} to reverse a tape with active messages to this rank"
        _core.wait_until(lambda: self._comm.Iprobe(peer, MANIFEST_TAG, status), description)
        data = bytearray(status.count)
        wait_native(self._comm.Irecv(data, peer, MANIFEST_TAG), description)
        manifest: Manifest = pickle.loads(data)
        return manifest


def _manifest(messages: dict[bool, dict[Channel, list[Message]]]) -> Manifest:
    return {
        sends: {channel: [message.entry() for message in listed] for channel, listed in channels.items()}
        for sends, channels in messages.items()
    }


def _number(mine: dict[Channel, list[Message]], theirs: dict[Channel, list[Entry]]) -> None:
    """Where one end of a channel has no active message, the other's data is constant, or is not followed."""
    number = 0
    for channel in sorted(mine.keys() & theirs.keys()):
        messages, entries = mine[channel], theirs[channel]
        if len(messages) != len(entries):
            raise _uneven(messages, entries)
        for message, entry in zip(messages, entries, strict=True):
            own = message.entry()
            _require_alike(*((own, entry) if message.sends else (entry, own)))
            message.first, message.pieces = number, sorted({*own.cuts, *entry.cuts})
            number += len(message.pieces) - 1


def _uneven(messages: list[Message], entries: list[Entry]) -> ValueError:
    ends = (entries[0].envelope.peer, len(messages)), (messages[0].envelope.peer, len(entries))
    (sender, sent), (receiver, received) = ends if messages[0].sends else reversed(ends)
    return ValueError(
        f"reverse: rank {sender} sent {sent} active messages with tag {entries[0].envelope.tag} to rank "
        f"{receiver}, which received {received} into active buffers; make both ends of each active, "
        "and clear the tape at the same point on every rank"
    )


def _require_alike(sent: Entry, received: Entry) -> None:
    require_pairing(sent.envelope, received.envelope)
    if (sent.dtype, sent.cuts[-1]) != (received.dtype, received.cuts[-1]):
        raise TypeError(
            f"reverse: rank {received.envelope.peer} sent {sent.cuts[-1]} of {sent.dtype} with tag "
            f"{sent.envelope.tag}, but rank {sent.envelope.peer} received {received.cuts[-1]} of "
            f"{received.dtype}; give both ends of a message the same dtype, and make both active"
        )

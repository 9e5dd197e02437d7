"""The messages on a tape, and how their adjoints travel back."""

import pickle
from bisect import bisect_left
from collections import defaultdict, deque
from collections.abc import Callable
from typing import Any

import numpy as np
from mpi4py import MPI
from numpy.typing import NDArray

from ..context.attributes import liveness
from ..context.context import Context
from ..context.journal import breaks_off, once
from ..context.peer import Kind
from ..requests.native import NativeOperation, wait_native
from .buffers import PairedBuffer
from .envelopes import Envelope
from .manifests import Entry, Manifest, Route, census, fetch, pairs, swap
from .private import AdjointNumbers
from .votes import Votes, largest_vote

# A rank's vote on a ledger, at the start of a reverse.
NOT_NEEDED, IN_USE, HAS_MESSAGES = range(3)


class MessageEnd:
    """One end of a message. Its adjoint travels in pieces, cut wherever either end deals with a part."""

    def __init__(self, ledger: "Ledger", sends: bool, cells: PairedBuffer, envelope: Envelope) -> None:
        self.ledger, self.sends, self.pair = ledger, sends, 0
        self.cells, self.envelope = cells, envelope
        self.cuts: list[int] = []
        self.pieces: list[int] = []
        self.first = self.first_untagged = self.fingerprint = 0
        self.incoming: dict[int, tuple[MPI.Request, NDArray[Any]] | None] | None = None
        """The pieces that are awaited, each with its receive unless it comes with a label."""

    def entry(self) -> Entry:
        cuts = sorted({0, self.cells.size, *self.cuts})
        return Entry(self.envelope, self.cells.value.dtype.name, cuts, self.fingerprint)

    def expect(self) -> None:
        """The reverse of a send's completion."""
        if self.incoming is None:
            self.incoming = dict.fromkeys(range(len(self.pieces) - 1))
            for k in range(min(len(self.incoming), self.first_untagged - self.first)):
                adjoint = np.empty(self.pieces[k + 1] - self.pieces[k], self.cells.value.dtype)
                self.incoming[k] = self.ledger.receive(adjoint, self.envelope.peer, self.first + k), adjoint

    def accumulate(self, begin: int, end: int) -> None:
        """The reverse of handing those cells over."""
        self.expect()
        incoming, (call, peer, tag, _) = self.incoming or {}, self.envelope
        description = f"reverse of {call} with tag {tag} waiting for rank {peer}"
        for k in filter(incoming.__contains__, self._pieces_in(begin, end)):
            if piece := incoming[k]:
                wait_native(piece[0], description)
            adjoint = piece[1] if piece else self.ledger.take_labelled(peer, self.first + k, description)
            cells = self.cells.part(*self.pieces[k : k + 2])
            cells.write(cells.derivative, adjoint, add=True)
            del incoming[k]

    def give_back(self, begin: int, end: int) -> None:
        """The reverse of those cells' arrival. It never waits, so no send mode can make it deadlock."""
        adjoint = self.cells.part(begin, end).take_derivative()
        for k in self._pieces_in(begin, end):
            piece = adjoint[self.pieces[k] - begin : self.pieces[k + 1] - begin]
            self.ledger.send(piece, self.envelope.peer, self.first + k, self.first_untagged)

    def _pieces_in(self, begin: int, end: int) -> range:
        return range(
            bisect_left(self.pieces, begin), min(bisect_left(self.pieces, end), len(self.pieces) - 1)
        )


Routes = dict[Route, list[MessageEnd]]


class Ledger:
    """A tape's messages on one communicator, in the order of their starts."""

    def __init__(self, context: Context) -> None:
        self.context, self._channel, self._comm = context, context.channel, context.channel.comm
        self.is_in_use: Callable[[], object] = bool
        self._numbers = context.service(AdjointNumbers)
        self._votes, self._identity = context.service(Votes), {"tape": context.next_serial(Ledger)}
        self.vote = self._votes.prepared("reverse", self._identity)
        """The first stage of `match`, for a caller that takes it itself."""
        self.messages: list[MessageEnd] = []
        self.leaving: deque[MPI.Request] = deque()

    def add(self, sends: bool, cells: PairedBuffer, envelope: Envelope) -> MessageEnd:
        self.messages.append(MessageEnd(self, sends, cells, envelope))
        return self.messages[-1]

    def send(self, adjoint: NDArray[Any], peer: int, number: int, first_untagged: int) -> None:
        if number < first_untagged:
            self.leaving.append(self._comm.Isend(adjoint, peer, self._numbers.tag(number)))
        else:
            self._channel.send(peer, Kind.ADJOINT, number, pickle.dumps(adjoint))
        while self.leaving and self.leaving[0].Test():
            self.leaving.popleft()

    def receive(self, adjoint: NDArray[Any], peer: int, number: int) -> MPI.Request:
        return self._comm.Irecv(adjoint, peer, self._numbers.tag(number))

    def take_labelled(self, peer: int, number: int, description: str) -> NDArray[Any]:
        adjoint: NDArray[Any] = fetch(self._channel, Kind.ADJOINT, peer, number, description)
        return adjoint

    def begin(self) -> None:
        self._numbers.unfinished_reverses += 1

    def finish(self) -> None:
        """After a reverse with messages has taken all its adjoints."""
        while self.leaving:
            wait_native(self.leaving[0], "reverse waiting for other ranks to take their adjoints")
            self.leaving.popleft()
        self._numbers.unfinished_reverses -= 1

    def abandon(self) -> None:
        """After a reverse that failed: nobody waits for its adjoints, but MPI keeps their buffers."""
        for message in self.messages:
            for request, _ in filter(None, (message.incoming or {}).values()):
                if request:
                    request.Cancel()
                    self.leaving.append(request)
            message.incoming = None
        while self.leaving:
            NativeOperation(self.leaving.popleft(), "adjoint of a reverse that failed").Free()

    def match(self, messages: list[MessageEnd], error: Exception | None) -> int | Exception:
        """Number the pieces of every message as its other end does. Collective.

        Gives the largest vote, or the error that the ranks have agreed on.
        """
        # A rank with no message must ask too: it may have been the passive end of another's.
        own_vote = HAS_MESSAGES if messages else IN_USE if self.is_in_use() else NOT_NEEDED
        if (outcome := once(self._agree, self._identity, error, own_vote)) != HAS_MESSAGES:
            return outcome
        mine: dict[int, tuple[Routes, Routes]] = defaultdict(lambda: ({}, {}))
        for message in messages:
            _, peer, tag, _ = message.envelope
            message.pieces, message.incoming = [], None
            if peer >= 0:  # else a receive that was cancelled or failed
                mine[peer][not message.sends].setdefault((tag, message.pair), []).append(message)
        numbers = once(lambda: (self._numbers.first_unused, self._numbers.first_untagged()))
        own = {
            peer: Manifest(_entries(mine[peer][0]), _entries(mine[peer][1]), *numbers)
            for peer in census(self._comm, list(mine))
        }
        manifests = swap(self._channel, own)
        try:
            for peer, theirs in manifests.items():
                end = _number(mine[peer][0], own[peer], theirs)
                self._numbers.first_unused = max(self._numbers.first_unused, end)
                _number(mine[peer][1], theirs, own[peer])
        except Exception as mistake:
            if breaks_off(mistake):
                raise
            error = mistake
        return once(self._agree, {}, error, HAS_MESSAGES)

    def _agree(self, arguments: dict[str, int], error: Exception | None, vote: int) -> int | Exception:
        """It returns an error, since other ledgers follow, and a journal keeps only results."""
        try:
            return largest_vote(self._votes.turns, "reverse", arguments, error, vote)
        except Exception as mistake:
            if breaks_off(mistake):
                raise
            return mistake


class Ledgers:
    """Those of one record: of the tape's own communicator, and of the others that `on` has added."""

    def __init__(self, context: Context) -> None:
        self.own = Ledger(context)
        self.others: dict[Context, Ledger] = {}
        self._matched: list[Ledger] = []

    def on(self, comm: MPI.Comm, context: Context) -> Ledger:
        if context is self.own.context:
            return self.own
        if context not in self.others:
            self.others[context] = Ledger(context)
            self.others[context].is_in_use = liveness(comm)
        return self.others[context]

    def match(self, error: Exception | None, is_empty: bool = False) -> bool:
        """Whether any has a message. Collective over each in turn.

        The largest comes last, so that all of its ranks hear of an error on another communicator.
        """
        matched = []
        for ledger in once(self._in_order):
            outcome = ledger.match([] if is_empty else ledger.messages, error)
            if isinstance(outcome, Exception):
                error = outcome
            elif outcome == HAS_MESSAGES:
                matched.append(ledger)
            elif outcome == NOT_NEEDED:  # freed on all ranks, so its private communicators can go too
                self.others.pop(ledger.context, None)
        if error is not None:
            raise error
        for ledger in matched:
            ledger.begin()
        self._matched = matched
        return bool(matched)

    def _in_order(self) -> list[Ledger]:
        """Any two ranks have theirs in the same order, since `on` is collective."""
        return sorted([*reversed(self.others.values()), self.own], key=lambda ledger: ledger.context.size)

    def finish(self) -> None:
        while self._matched:
            self._matched[-1].finish()
            self._matched.pop()

    def abandon(self) -> None:
        for ledger in self.own, *self.others.values():
            ledger.abandon()


def _entries(routes: Routes) -> dict[Route, list[Entry]]:
    return {route: [message.entry() for message in messages] for route, messages in routes.items()}


def _number(routes: Routes, sender: Manifest, receiver: Manifest) -> int:
    """Returns the first number that is left over."""
    number = sender.first_number
    for route, position, cuts in pairs(sender, receiver):
        message = routes[route][position]
        message.first, message.first_untagged, message.pieces = number, sender.first_untagged, cuts
        number += len(cuts) - 1
    return number

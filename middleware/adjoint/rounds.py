"""One message from each of some ranks to each, and the agreement of a nonblocking collective call on it.

Such a call can wait for nobody at its start, and its rank may next sit in a plain MPI call. So its data
leaves before the ranks know that they agree. MPI's own collectives would overrun buffers if they do not, and
must start in one order on all ranks, which their reverses, starting at the places of the waits, do not.
"""

import pickle
from collections.abc import Hashable, Mapping, MutableSet, Sequence
from functools import lru_cache, partial, reduce
from operator import or_
from typing import Any, NamedTuple

import numpy as np

from ..binding import _core
from ..context.agreement import blame, difference, digest, portable, show
from ..context.context import Context
from ..context.interrupts import Offer, Turns
from ..context.peer import ControlMessage, Kind
from ..requests.composite import Composite, Steps
from ..requests.diagnosis import name_ranks
from ..requests.request import Request
from .patterns import Packed

_OFFER = Offer(0, "max", signature=digest("a nonblocking call with derivatives"))
_MODULUS = 1 << 62


class Members(NamedTuple):
    """The `ranks` of a context that make a collective call, which takes one of their `turns`."""

    context: Context
    turns: Turns
    ranks: Sequence[int]


class Round:
    """Sends `payloads[k]`, a list of arrays, to the k-th member at once. Local.

    Rounds with different labels may start in any order.
    """

    def __init__(
        self, members: Members, label: int, name: str, words: Sequence[int], payloads: Sequence[Sequence[Any]]
    ) -> None:
        self._channel, self._ranks, self._label, self._name = (
            members.context.channel,
            members.ranks,
            label,
            name,
        )
        self._arrived: dict[int, ControlMessage] = {}
        for rank, payload in zip(members.ranks, payloads, strict=True):
            if rank == members.context.rank:
                self._arrived[rank] = ControlMessage(rank, (label, *words), memoryview(b"".join(payload)))
            else:
                self._channel.peer(rank).send(Kind.ROUND, (label, *words), payload)

    def has_come(self) -> bool:
        while len(self._arrived) < len(self._ranks):
            if (message := self._channel.take(Kind.ROUND, None, self._label)) is None:
                return False
            self._arrived[message.sender] = message
        return True

    def wait(self) -> None:
        _core.wait_until(self.has_come, self)

    def messages(self) -> list[ControlMessage]:
        return [self._arrived[rank] for rank in self._ranks]

    def __str__(self) -> str:
        late = [rank for rank in self._ranks if rank not in self._arrived]
        return f"{self._name} waiting for {name_ranks(late)} to start it" if late else self._name


class Claim(NamedTuple):
    """What a rank tells all the others of its call."""

    agreed: Mapping[str, Hashable]
    flags: int = 0
    balance: int = 0
    """Sums to 0 over the ranks if all expect what they are sent."""
    error: Exception | None = None


class Heard(NamedTuple):
    cells: list[memoryview]
    """From each member."""
    flags: int
    """Those that any member has."""
    is_balanced: bool


class AgreeingRound:
    """A round that takes a turn, and whose messages end with their senders' claims."""

    def __init__(self, members: Members, name: str, claim: Claim, cells: Sequence[Sequence[Packed]]) -> None:
        self._name, self._turns = name, (turns := members.turns)
        turns._finish_pending(name)
        # The tally tells a rank that makes a blocking call instead. It needs no collective call of MPI's.
        self._tally: Any = turns.tally(_OFFER, is_async=True)[0]
        self._number = turns.begun
        turns.begun += 1
        self.label = hash((turns.comm == members.context.channel.comm, *members.ranks, self._number))
        self._claim = (
            _pickled(name, *claim.agreed.items())
            if claim.error is None
            else pickle.dumps(portable(claim.error))
        )
        # With the label, they keep the cells aligned.
        words = len(self._claim), claim.flags, claim.balance
        payloads = [[*map(np.ascontiguousarray, layers), self._claim] for layers in cells]
        self._round = Round(members, self.label, name, words, payloads)

    def launch(self, steps: Steps[Any], unfinished: MutableSet[Request] | None) -> Composite:
        check_peers = partial(self._turns.check_peers, self._number, self._name)
        return Composite(steps, self._round, check_peers=check_peers, unfinished=unfinished)._launch()

    def hearing(self) -> Steps[Heard]:
        """Raises on every rank if one has an error, or they differ."""
        yield self._tally
        flags, turns = self._tally._flags, self._turns
        if getattr(turns.start_tally, "__self__", None) is self._tally._team:  # arrays bring a new team
            turns.put_back(self._tally)
        if flags & _core.TALLY_DIFFERS:
            raise ValueError(
                f"{self._name}: some rank made another call than this one, such as a blocking one. "
                "Make the same call on every rank"
            )
        yield self._round.has_come
        messages = self._round.messages()
        claims = [each.payload[-each.words[1] :] for each in messages]
        if any(each != self._claim for each in claims):
            self._compare(
                [(each.sender, pickle.loads(claim)) for each, claim in zip(messages, claims, strict=True)]
            )
        return Heard(
            [each.payload[: -each.words[1]] for each in messages],
            reduce(or_, (each.words[2] for each in messages)),
            sum(each.words[3] for each in messages) % _MODULUS == 0,
        )

    def _compare(self, claims: list[tuple[int, Any]]) -> None:
        for rank, claim in claims:
            if isinstance(claim, Exception):
                raise blame(claim, self._name, rank)
        if any(claim != claims[0][1] for _, claim in claims):
            raise difference(self._name, claims)


def balance_of(rank: int, sent: Sequence[int], expected: Sequence[int]) -> int:
    """Each message counts for its sender, and against its receiver."""
    terms = (
        hash((rank, other, count)) - hash((other, rank, wanted))
        for other, (count, wanted) in enumerate(zip(sent, expected, strict=True))
    )
    return sum(terms) % _MODULUS


@lru_cache(256)
def _pickled(name: str, *agreed: tuple[str, Hashable]) -> bytes:
    return pickle.dumps(show(name, dict(agreed)))

"""A team: some ranks of a context that make collective calls together, and the tallies that carry those."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import partial
from types import SimpleNamespace
from typing import Any, Protocol

import numpy as np
from mpi4py import MPI

from ..binding import _core
from ..binding.cell_types import OPERATOR_NUMBERS
from ..compat.handles import request_at
from ..context.agreement import another_call, digest, show
from ..context.context import Context
from ..context.interrupts import Offer, Turns, turns_of
from ..context.tags import VOTE_TAG, tag_ranges
from ..geometry.routes import Hop, bulk_hops, is_one_hop, opening_hops
from ..requests.diagnosis import name_ranks
from ..requests.errors import Error
from ..requests.failures import SURVIVABLE, failed_ranks
from ..requests.request import Request
from ..requests.shutdown import on_drop
from .messages import Message

_SEND, _RECEIVE, _OWN, _END_OF_HOP = range(4)
_LEAST_ROOM_FOR_BULK = 8 << 20
# MPI's broadcast needs no second array, and between hosts it is also the faster beyond this.
_MOST_BROADCAST_IN_A_HOST, _MOST_BROADCAST_BETWEEN_HOSTS = 32 << 20, 256 << 10


class Carrier(Protocol):
    """What this needs of a `Host`."""

    mailbox: _core.Mailbox | None
    room: int
    hosts: list[int]
    neighbours: dict[int, int]

    def spill(self, neighbour: int, nbytes: int, pack: Any) -> int: ...
    def fetch(self, neighbour: int, nbytes: int, tag: int) -> Message: ...


class Team:
    """The `ranks` of a context, whose private communicator is `comm`. Local, but all must form it at the
    same place among their collective calls. It must not keep the context alive."""

    def __init__(self, host: Carrier, context: Context, comm: MPI.Intracomm, ranks: Sequence[int]) -> None:
        self.comm, self.host, self.turns = comm, host, turns_of(comm)
        self._ranks, self._rank = ranks, comm.rank
        self.is_voting = comm is context.channel.comm
        tag = VOTE_TAG if self.is_voting else tag_ranges(context.tag_ub).tallies
        hosts = [host.hosts[rank] for rank in ranks]
        # Between hosts, MPI knows better ways for a large value than that every rank talks to every other.
        on_one_host = len(set(hosts)) == 1
        has_bulk = (
            (len(ranks) == 1 or host.room >= _LEAST_ROOM_FOR_BULK) if on_one_host else is_one_hop(hosts)
        )
        most = _MOST_BROADCAST_IN_A_HOST if on_one_host else _MOST_BROADCAST_BETWEEN_HOSTS
        self.turns.most_broadcast_bytes = most if has_bulk else _core.MOST_SMALL_BYTES
        self.binding: dict[str, Any] = {
            "opening": self._waypoints(opening_hops(hosts, self._rank)),
            "bulk": self._waypoints(bulk_hops(len(ranks), self._rank) if has_bulk else ()),
            "is_one_hop": is_one_hop(hosts),
            "mailbox": host.mailbox,
            "stream": digest(("team", tag, list(ranks))),
            "comm": comm.handle,
            "tag": tag,
            "rank": self._rank,
            "ranks": len(ranks),
            "most_broadcast_bytes": self.turns.most_broadcast_bytes,
        }
        self.turns.start_tally = self._start
        on_drop(context, partial(_disband, self.turns))

    def _waypoints(self, hops: Iterable[Hop]) -> bytes:
        rows = []
        for hop in hops:
            for kind, entries in (_SEND, hop.sends), (_RECEIVE, hop.inputs):
                for rank, part in entries:
                    neighbour = self.host.neighbours.get(self._ranks[rank], -1)
                    rows.append((_OWN if rank == self._rank else kind, rank, neighbour, part))
            rows.append((_END_OF_HOP, 0, 0, 0))
        return np.array(rows, np.int32).tobytes()

    def _start(self, offer: Offer, is_async: bool) -> tuple["Tally", bool]:
        tally: Tally = self.turns.take_idle() or Tally(self)
        op = OPERATOR_NUMBERS.get(offer.op, -1)
        declines = offer.declines or (op < 0 and offer.op != "")
        return tally, tally._offer(offer.signature, offer.value, op, offer.root, is_async, declines)


def form_voters(context: Context, host: Carrier | None) -> None:
    """A team of all ranks on the channel's communicator, in place of any earlier one. Local, as a `Team` is.

    Until arrays have given the context a `host`, it goes by messages.
    """
    apart: Any = SimpleNamespace(mailbox=None, room=0, hosts=range(context.size), neighbours={})
    team = Team(host or apart, context, context.channel.comm, range(context.size))
    team.turns.name = f"its {context.size} ranks"
    team.turns.drop_idle()
    team.turns.put_back(Tally(team))
    context.channel.watch(team.turns, range(context.size), VOTE_TAG)


def _disband(turns: Turns) -> None:
    turns.start_tally = None
    turns.drop_idle()


class Tally(_core.Tally, Request):
    """`core/tally.c` does the work. Only one that C has started for the user speaks for itself."""

    def __init__(self, team: Team) -> None:
        self._team = team
        self._bind(**team.binding)
        self._open(persistent=True, driven=True)

    @property
    def _is_a_step(self) -> bool:  # type: ignore[override]
        return self._operation is None

    def _describe(self) -> str:
        operation, team = self._operation or "a collective call", self._team
        if team.is_voting and team.binding["is_one_hop"] and (late := [rank for rank, _ in self._receives()]):
            return f"{operation}: waiting for {name_ranks(late)} to make the same collective call"
        return f"{operation} waiting for all of {team.turns.name} to call it"

    def _check_peers(self) -> None:
        if self._operation is not None:
            self._team.turns.check_peers(self._turn, self)

    def _check_stall(self, seconds: float) -> None:
        if SURVIVABLE and (failed := failed_ranks(self._team.comm)):
            names = name_ranks(self._team._ranks[rank] for rank in failed)
            self._doom = Error(MPI.ERR_PROC_FAILED, f"{self}: {names} failed")
        elif SURVIVABLE and self._team.comm.Is_revoked():
            self._doom = Error(MPI.ERR_REVOKED, f"{self}: the communicator was revoked")

    def _explain(self, peer: int, cause: BaseException | None) -> BaseException:
        names = [name for name, number in OPERATOR_NUMBERS.items() if number == self._op]
        shown: dict[str, object] = (
            {"op": names[0]} if names else {"root": self._root} if self._root >= 0 else {}
        )
        if self._array is not None:
            shown |= {"shape": self._array.shape, "dtype": self._array.dtype}
        return another_call(show(str(self._operation), shown))

    def _abandon(self) -> None:
        """A receive that nothing will match would upset Finalize."""
        _core.keep_forever(self)
        for request in (request_at(address) for _, address in self._receives() if address):
            with suppress(MPI.Exception):
                request.Cancel()
                request.Test()

    def _spill(self, neighbour: int, nbytes: int, data: bytes) -> int:
        return self._team.host.spill(
            neighbour, nbytes, lambda to: np.copyto(to, np.frombuffer(data, np.uint8))
        )

    def _fetch(self, neighbour: int, nbytes: int, tag: int) -> Message:
        return self._team.host.fetch(neighbour, nbytes, tag)

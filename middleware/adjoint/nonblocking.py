"""The nonblocking collective calls of a tape or a tangent. Each is one round of messages."""

from collections.abc import Callable, MutableSet
from contextlib import suppress
from typing import Any

import numpy as np
from mpi4py import MPI

from ..context.journal import breaks_off
from ..requests.composite import Steps
from ..requests.lifetime import require_mpi
from ..requests.request import Request
from .active import is_differentiable
from .buffers import PairedBuffer, as_mpi_reads, is_in_fortran_order
from .collectives import ACTIVE, PASSIVE, Collectives, Op, require_counts, vote_on
from .folds import Operator, Table, folded
from .patterns import OPERATORS, Packed
from .rounds import AgreeingRound, Claim, Members, balance_of
from .spreads import Portions, Spreads
from .transfers import PLANS, CollectiveTransfer, Planner

MOST_BYTES_TO_A_RANK = 2**31 - 2**20

# The flags of a rank's claim. Reordered cells count in the order of their memory, which is not C order.
IS_ACTIVE, IS_REORDERED = 1, 2

Weights = list[Packed] | None
"""The derivative of this rank's result by the cells from each rank; None for 1."""

Completion = Callable[[Weights, list[Packed]], None]
"""Is called when active values have been written, with the tangents from each rank if those travel."""


class NonblockingCollectives(Collectives):
    _unfinished: MutableSet[Request]

    def Ibarrier(self) -> Request:
        """As mpi4py's. On a tape, its reverse is one too. Collective over the communicator."""
        require_mpi("Ibarrier")
        return self._start_round("Ibarrier", self._members(), Planner.barrier, ACTIVE)

    def Ibcast(self, buf: Any, root: int = 0) -> Request:
        """As mpi4py's. Collective over the communicator."""
        return self._nonblocking("Ibcast", buf, root)

    def Ireduce(self, sendbuf: Any, recvbuf: Any, op: Op = MPI.SUM, root: int = 0) -> Request:
        """As mpi4py's, also with an `mw.Operator`. Collective over the communicator."""
        return self._nonblocking("Ireduce", sendbuf, recvbuf, op, root)

    def Iallreduce(self, sendbuf: Any, recvbuf: Any, op: Op = MPI.SUM) -> Request:
        """As mpi4py's, also with an `mw.Operator`. Collective over the communicator."""
        return self._nonblocking("Iallreduce", sendbuf, recvbuf, op)

    def Ireduce_scatter(
        self, sendbuf: Any, recvbuf: Any, recvcounts: Any = None, op: Op = MPI.SUM
    ) -> Request:
        """As mpi4py's, also with an `mw.Operator`. Collective over the communicator."""
        return self._nonblocking("Ireduce_scatter", sendbuf, recvbuf, recvcounts, op)

    def Ireduce_scatter_block(self, sendbuf: Any, recvbuf: Any, op: Op = MPI.SUM) -> Request:
        """As mpi4py's, also with an `mw.Operator`. Collective over the communicator."""
        return self._nonblocking("Ireduce_scatter_block", sendbuf, recvbuf, op)

    def Iscan(self, sendbuf: Any, recvbuf: Any, op: Op = MPI.SUM) -> Request:
        """As mpi4py's, also with an `mw.Operator`. Collective over the communicator."""
        return self._nonblocking("Iscan", sendbuf, recvbuf, op)

    def Iexscan(self, sendbuf: Any, recvbuf: Any, op: Op = MPI.SUM) -> Request:
        """As mpi4py's, also with an `mw.Operator`. Collective over the communicator."""
        return self._nonblocking("Iexscan", sendbuf, recvbuf, op)

    def Igather(self, sendbuf: Any, recvbuf: Any, root: int = 0) -> Request:
        """As mpi4py's. Collective over the communicator."""
        return self._nonblocking("Igather", sendbuf, recvbuf, root)

    def Igatherv(self, sendbuf: Any, recvbuf: Any, root: int = 0) -> Request:
        """As mpi4py's. Collective over the communicator."""
        return self._nonblocking("Igatherv", sendbuf, recvbuf, root)

    def Iscatter(self, sendbuf: Any, recvbuf: Any, root: int = 0) -> Request:
        """As mpi4py's. Collective over the communicator."""
        return self._nonblocking("Iscatter", sendbuf, recvbuf, root)

    def Iscatterv(self, sendbuf: Any, recvbuf: Any, root: int = 0) -> Request:
        """As mpi4py's. Collective over the communicator."""
        return self._nonblocking("Iscatterv", sendbuf, recvbuf, root)

    def Iallgather(self, sendbuf: Any, recvbuf: Any) -> Request:
        """As mpi4py's. Collective over the communicator."""
        return self._nonblocking("Iallgather", sendbuf, recvbuf)

    def Iallgatherv(self, sendbuf: Any, recvbuf: Any) -> Request:
        """As mpi4py's. Collective over the communicator."""
        return self._nonblocking("Iallgatherv", sendbuf, recvbuf)

    def Ialltoall(self, sendbuf: Any, recvbuf: Any) -> Request:
        """As mpi4py's. Collective over the communicator."""
        return self._nonblocking("Ialltoall", sendbuf, recvbuf)

    def Ialltoallv(self, sendbuf: Any, recvbuf: Any) -> Request:
        """As mpi4py's. Collective over the communicator."""
        return self._nonblocking("Ialltoallv", sendbuf, recvbuf)

    def _members(self) -> Members:
        return Members(self._context, self._votes.turns, range(self._context.size))

    def _nonblocking(self, name: str, *given: Any) -> Request:
        require_mpi(name)
        vote, how = vote_on(given), PLANS[name[1:].capitalize()]
        is_reordered = vote == PASSIVE and any(map(is_in_fortran_order, given))

        def plan(planner: Planner) -> CollectiveTransfer:
            if vote != PASSIVE:
                return how(planner, *given)
            try:
                return how(planner, *map(as_mpi_reads, given))
            except TypeError as error:
                raise TypeError(
                    f"{error}. If no rank has active data, you can also call .comm.{name}"
                ) from None

        return self._start_round(name, self._members(), plan, vote, is_reordered)

    def _start_round(
        self,
        name: str,
        members: Members,
        plan: Callable[[Planner], CollectiveTransfer],
        vote: int,
        is_reordered: bool = False,
    ) -> Request:
        """A passive rank cannot know whether all are, so it leaves nothing to MPI's own call."""
        self._journal.require_rest(name)
        spreads, nothing = Spreads(members.turns.comm.rank, len(members.ranks)), [()] * len(members.ranks)
        try:
            transfer = plan(Planner(self._owner if vote == ACTIVE else None, spreads))
            cells = self._cells_for_each(transfer)
        except Exception as error:
            if not breaks_off(error):
                round = AgreeingRound(members, name, Claim({}, error=error), nothing)
                round.launch(_reading_only(round), None).Free()
            raise
        agreed = {"kind": type(self).__name__, "dtype": transfer.source.value.dtype} | transfer.agreed
        balance = balance_of(spreads.rank, *transfer.counts) if transfer.counts else 0
        flags = IS_ACTIVE * (vote == ACTIVE) | IS_REORDERED * is_reordered
        round = AgreeingRound(members, name, Claim(agreed, flags, balance), cells)
        completion = self._begun(name, transfer, members, round.label)
        return round.launch(
            _completing(name, round, transfer, spreads.rank, len(cells[0]), completion), self._unfinished
        )

    def _cells_for_each(self, transfer: CollectiveTransfer) -> list[tuple[Packed, ...]]:
        """Every rank gets all of a reduction that is no sum, so that a function that fails does so on all."""
        layers, side = self._layers(transfer.source), transfer.pattern.sent
        if transfer.op != MPI.SUM:
            side = Portions([transfer.source.size] * len(side.counts), True)
        if (nbytes := max(side.counts) * layers[0].itemsize * len(layers)) > MOST_BYTES_TO_A_RANK:
            raise ValueError(
                f"a nonblocking call with derivatives would send {nbytes} bytes to one rank, and the limit "
                f"is {MOST_BYTES_TO_A_RANK}; make the blocking call, or several smaller ones"
            )
        return [*zip(*map(side.split, layers), strict=True)]

    def _layers(self, source: PairedBuffer) -> list[Packed]:
        """The values, and what travels with them."""
        raise NotImplementedError

    def _begun(self, name: str, transfer: CollectiveTransfer, members: Members, label: int) -> Completion:
        raise NotImplementedError


def _reading_only(round: AgreeingRound) -> Steps[None]:
    """For a rank that has raised already."""
    with suppress(Exception):
        yield from round.hearing()


def _completing(
    name: str,
    round: AgreeingRound,
    transfer: CollectiveTransfer,
    rank: int,
    layers: int,
    completion: Completion,
) -> Steps[None]:
    heard = yield from round.hearing()
    target, side, weights = transfer.target, transfer.pattern.received, None
    rows = [np.frombuffer(cells, transfer.source.value.dtype).reshape(layers, -1) for cells in heard.cells]
    if heard.flags == IS_ACTIVE | IS_REORDERED:
        raise ValueError(
            f"{name}: a rank with nothing active has a buffer in Fortran order, whose cells MPI counts in "
            "another order than those of active data; make it active too, or pass np.ascontiguousarray of it"
        )
    if not heard.is_balanced:
        require_counts(name, rank, [each.shape[1] for each in rows], side.counts)
        raise ValueError(f"{name}: some rank is sent other counts than it expects; make the counts agree")
    if transfer.op == MPI.SUM:
        result = side.joined([each[0] for each in rows])
    else:
        result, partials = _reduced(transfer, np.stack([each[0] for each in rows]), rank)
        own = [slice(transfer.first, transfer.first + count) for count in side.counts]
        rows = [each[:, cells] for each, cells in zip(rows, own, strict=True)]
        weights = [each[cells].copy() for each, cells in zip(partials, own, strict=True)]
    target.write(target.value, result)
    if heard.flags & IS_ACTIVE:
        completion(weights, [each[-1] for each in rows])


def _reduced(transfer: CollectiveTransfer, table: Table, rank: int) -> tuple[Packed, Table]:
    """This rank's result, and its derivative by each row."""
    op, partials = transfer.op, np.zeros_like(table)
    rows = len(table) if transfer.lag is None else rank + 1 - transfer.lag
    if isinstance(op, Operator) or (op in OPERATORS.values() and is_differentiable(table.dtype)):
        results, fold = folded(op, table[: len(table) - (transfer.lag or 0)])
        partials[:rows] = fold.partials(rows)
        return (results if rows else table)[rows - 1, transfer.first :], partials
    for k in range(1, rows):  # no rank is active
        op.Reduce_local(table[k - 1], table[k])
    return table[rows - 1, transfer.first :], partials

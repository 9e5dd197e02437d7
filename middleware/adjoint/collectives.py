"""The collective calls of a tape or a tangent."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
from mpi4py import MPI

from ..context.context import Context
from ..context.interrupts import turns_of
from ..context.journal import Journal, once
from ..p2p.comm import Comm
from ..requests.lifetime import require_mpi
from .buffers import active_in
from .folds import Operator
from .likeness import contents, place
from .patterns import Patterns, collective
from .transfers import PLANS, CollectiveTransfer, Planner
from .votes import Votes, largest_vote

Op = MPI.Op | Operator

# A rank's vote on a call. MPI cannot run one with an Operator, but there is nothing to record of it.
PASSIVE, HAS_OPERATOR, ACTIVE = range(3)


class Collectives:
    """A call in which no rank has active data passes through. Otherwise a passive buffer is a constant."""

    _comm: Comm
    _context: Context
    _owner: Any
    _votes: Votes
    _journal: Journal
    _lent: Any = None

    def Barrier(self) -> None:
        """As mpi4py's. Collective over the communicator."""
        barrier(self._journal, self._context, "Barrier")

    def Bcast(self, buf: Any, root: int = 0) -> None:
        """As mpi4py's. Collective over the communicator."""
        self._collective("Bcast", buf, root)

    def Reduce(self, sendbuf: Any, recvbuf: Any, op: Op = MPI.SUM, root: int = 0) -> None:
        """As mpi4py's, also with an `mw.Operator`. Collective over the communicator."""
        self._collective("Reduce", sendbuf, recvbuf, op, root)

    def Allreduce(self, sendbuf: Any, recvbuf: Any, op: Op = MPI.SUM) -> None:
        """As mpi4py's, also with an `mw.Operator`. Collective over the communicator."""
        self._collective("Allreduce", sendbuf, recvbuf, op)

    def Reduce_scatter(self, sendbuf: Any, recvbuf: Any, recvcounts: Any = None, op: Op = MPI.SUM) -> None:
        """As mpi4py's, also with an `mw.Operator`. Collective over the communicator."""
        self._collective("Reduce_scatter", sendbuf, recvbuf, recvcounts, op)

    def Reduce_scatter_block(self, sendbuf: Any, recvbuf: Any, op: Op = MPI.SUM) -> None:
        """As mpi4py's, also with an `mw.Operator`. Collective over the communicator."""
        self._collective("Reduce_scatter_block", sendbuf, recvbuf, op)

    def Scan(self, sendbuf: Any, recvbuf: Any, op: Op = MPI.SUM) -> None:
        """As mpi4py's, also with an `mw.Operator`. Collective over the communicator."""
        self._collective("Scan", sendbuf, recvbuf, op)

    def Exscan(self, sendbuf: Any, recvbuf: Any, op: Op = MPI.SUM) -> None:
        """As mpi4py's, also with an `mw.Operator`. Collective over the communicator."""
        self._collective("Exscan", sendbuf, recvbuf, op)

    def Gather(self, sendbuf: Any, recvbuf: Any, root: int = 0) -> None:
        """As mpi4py's. Collective over the communicator."""
        self._collective("Gather", sendbuf, recvbuf, root)

    def Gatherv(self, sendbuf: Any, recvbuf: Any, root: int = 0) -> None:
        """As mpi4py's. Collective over the communicator."""
        self._collective("Gatherv", sendbuf, recvbuf, root)

    def Scatter(self, sendbuf: Any, recvbuf: Any, root: int = 0) -> None:
        """As mpi4py's. Collective over the communicator."""
        self._collective("Scatter", sendbuf, recvbuf, root)

    def Scatterv(self, sendbuf: Any, recvbuf: Any, root: int = 0) -> None:
        """As mpi4py's. Collective over the communicator."""
        self._collective("Scatterv", sendbuf, recvbuf, root)

    def Allgather(self, sendbuf: Any, recvbuf: Any) -> None:
        """As mpi4py's. Collective over the communicator."""
        self._collective("Allgather", sendbuf, recvbuf)

    def Allgatherv(self, sendbuf: Any, recvbuf: Any) -> None:
        """As mpi4py's. Collective over the communicator."""
        self._collective("Allgatherv", sendbuf, recvbuf)

    def Alltoall(self, sendbuf: Any, recvbuf: Any) -> None:
        """As mpi4py's. Collective over the communicator."""
        self._collective("Alltoall", sendbuf, recvbuf)

    def Alltoallv(self, sendbuf: Any, recvbuf: Any) -> None:
        """As mpi4py's. Collective over the communicator."""
        self._collective("Alltoallv", sendbuf, recvbuf)

    def _collective(self, name: str, *given: Any) -> None:
        require_mpi(name)
        context = self._context

        def arguments() -> object:
            if name == "Bcast":
                return place(given[0]) if given[1] != context.rank else contents(given[0]), given[1]
            # Once MPI works in the user's own buffer, its contents say nothing.
            reads_both = given[0] is MPI.IN_PLACE and not self._lent
            return contents(given[0]), place(given[1]), contents(given[1 if reads_both else 2 :])

        def stages() -> None:
            if vote := once(largest_vote, self._votes.turns, name, {}, None, vote_on(given)):
                patterns = Patterns(context.channel.comm, name, context)
                plan = partial(PLANS[name], Planner(self._owner, patterns), *given)
                return self._active_collective(plan, patterns, vote == ACTIVE)
            self._lent = once(getattr(self._comm, f"I{name.lower()}"), *given)
            self._lent.Wait()

        self._journal.run(name, lambda: (context.number, arguments()), stages)

    def _active_collective(
        self, plan: Callable[[], CollectiveTransfer], patterns: Patterns, is_active: bool
    ) -> None:
        transfer, turns, name = patterns.together(plan), patterns.turns, patterns.operation
        once(largest_vote, turns, name, transfer.agreed | {"dtype": transfer.source.value.dtype})
        if transfer.counts:
            sent, expected = transfer.counts
            coming = patterns.exchanging(*[[1] * len(sent)] * 2).forward(np.array(sent, np.int64))
            patterns.together(require_counts, name, patterns.rank, coming.tolist(), expected)
            once(largest_vote, turns, name, {})
        if is_active:
            self._transfer(transfer, patterns)
        else:
            transfer.target.write(transfer.target.value, transfer.linearized(patterns)[0])

    def _transfer(self, transfer: CollectiveTransfer, patterns: Patterns) -> None:
        raise NotImplementedError


def vote_on(arguments: Sequence[Any]) -> int:
    if any(map(active_in, arguments)):
        return ACTIVE
    return HAS_OPERATOR if any(isinstance(each, Operator) for each in arguments) else PASSIVE


def barrier(journal: Journal, context: Context, operation: str) -> None:
    require_mpi(operation)
    comm, description = context.channel.comm, f"{operation} waiting for the other ranks"
    journal.run(
        operation,
        lambda: context.number,
        partial(collective, turns_of(comm), comm.Ibarrier, description, None),
    )


def require_counts(name: str, receiver: int, coming: Sequence[int], expected: Sequence[int]) -> None:
    for rank, (sent, wanted) in enumerate(zip(coming, expected, strict=True)):
        if sent != wanted:
            raise ValueError(
                f"{name}: rank {rank} sends {sent} cells to rank {receiver}, which expects {wanted}; "
                "make the counts agree"
            )

"""The collective calls of a tape or a tangent."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
from mpi4py import MPI

from ..context.agreement import agree
from ..context.journal import Journal, breaks_off, exchange, once
from ..p2p.comm import Comm
from ..requests.lifetime import require_mpi
from .buffers import active_in
from .likeness import contents, place
from .patterns import Patterns
from .transfers import Planner, Transfer
from .votes import Votes


class Collectives:
    """A call in which no rank has active data passes through. Otherwise a passive buffer is a constant."""

    _comm: Comm
    _private: MPI.Intracomm
    _votes: Votes
    _journal: Journal
    _lent: Any = None

    def Barrier(self) -> None:
        """As mpi4py's. Collective over the communicator."""
        barrier(self._journal, self._private, "Barrier")

    def Bcast(self, buf: Any, root: int = 0) -> None:
        """As mpi4py's. Collective over the communicator."""
        self._collective("Bcast", Planner.bcast, (buf, root))

    def Reduce(self, sendbuf: Any, recvbuf: Any, op: MPI.Op = MPI.SUM, root: int = 0) -> None:
        """As mpi4py's; for active data `op` is SUM, PROD, MAX or MIN. Collective over the communicator."""
        self._collective("Reduce", Planner.reduce, (sendbuf, recvbuf, op, root))

    def Allreduce(self, sendbuf: Any, recvbuf: Any, op: MPI.Op = MPI.SUM) -> None:
        """As mpi4py's; for active data `op` is SUM, PROD, MAX or MIN. Collective over the communicator."""
        self._collective("Allreduce", Planner.reduce, (sendbuf, recvbuf, op), root=None)

    def Gather(self, sendbuf: Any, recvbuf: Any, root: int = 0) -> None:
        """As mpi4py's. Collective over the communicator."""
        self._collective("Gather", Planner.gather, (sendbuf, recvbuf, root), vector=False)

    def Gatherv(self, sendbuf: Any, recvbuf: Any, root: int = 0) -> None:
        """As mpi4py's. Collective over the communicator."""
        self._collective("Gatherv", Planner.gather, (sendbuf, recvbuf, root), vector=True)

    def Scatter(self, sendbuf: Any, recvbuf: Any, root: int = 0) -> None:
        """As mpi4py's. Collective over the communicator."""
        self._collective("Scatter", Planner.scatter, (sendbuf, recvbuf, root), vector=False)

    def Scatterv(self, sendbuf: Any, recvbuf: Any, root: int = 0) -> None:
        """As mpi4py's. Collective over the communicator."""
        self._collective("Scatterv", Planner.scatter, (sendbuf, recvbuf, root), vector=True)

    def Allgather(self, sendbuf: Any, recvbuf: Any) -> None:
        """As mpi4py's. Collective over the communicator."""
        self._collective("Allgather", Planner.allgather, (sendbuf, recvbuf), vector=False)

    def Allgatherv(self, sendbuf: Any, recvbuf: Any) -> None:
        """As mpi4py's. Collective over the communicator."""
        self._collective("Allgatherv", Planner.allgather, (sendbuf, recvbuf), vector=True)

    def Alltoall(self, sendbuf: Any, recvbuf: Any) -> None:
        """As mpi4py's. Collective over the communicator."""
        self._collective("Alltoall", Planner.alltoall, (sendbuf, recvbuf), vector=False)

    def Alltoallv(self, sendbuf: Any, recvbuf: Any) -> None:
        """As mpi4py's. Collective over the communicator."""
        self._collective("Alltoallv", Planner.alltoall, (sendbuf, recvbuf), vector=True)

    def _collective(
        self, name: str, plan: Callable[..., Transfer], given: Sequence[Any], **fixed: Any
    ) -> None:
        require_mpi(name)
        is_active = any(active_in(argument) is not None for argument in given)

        def identity() -> object:
            if name == "Bcast":
                return place(given[0]) if given[1] != self._comm.rank else contents(given[0]), given[1]
            # Once MPI works in the user's own buffer, its contents say nothing.
            reads_both = given[0] is MPI.IN_PLACE and not self._lent
            return contents(given[0]), place(given[1]), contents(given[1 if reads_both else 2 :])

        def stages() -> None:
            if self._votes.agree(name, {}, vote=is_active):
                return self._active_collective(name, partial(plan, **fixed), given)
            self._lent = once(getattr(self._comm, f"I{name.lower()}"), *given)
            self._lent.Wait()

        self._journal.run(name, identity, stages)

    def _active_collective(self, name: str, plan: Callable[..., Transfer], given: Sequence[Any]) -> None:
        patterns = Patterns(self._private, name)
        try:
            transfer = plan(Planner(self, patterns), *given)
        except Exception as error:
            if not breaks_off(error):
                once(agree, self._private, name, {}, error)
            raise
        once(agree, self._private, name, transfer.agreed | {"dtype": transfer.source.value.dtype})
        if transfer.counts:
            _agree_on_counts(patterns, name, *transfer.counts)
        self._transfer(transfer, patterns)

    def _transfer(self, transfer: Transfer, patterns: Patterns) -> None:
        raise NotImplementedError


def barrier(journal: Journal, comm: MPI.Intracomm, operation: str) -> None:
    require_mpi(operation)
    description = f"{operation} waiting for the other ranks"
    journal.run(operation, tuple, partial(exchange, comm.Ibarrier, description, None))


def _agree_on_counts(patterns: Patterns, name: str, sent: Sequence[int], expected: Sequence[int]) -> None:
    ones = [1] * len(sent)
    coming, error = patterns.exchanging(ones, ones).forward(np.array(sent, np.int64)), None
    for rank in np.flatnonzero(coming != expected)[:1]:
        error = ValueError(
            f"{name}: rank {rank} sends {coming[rank]} cells to rank {patterns.comm.rank}, "
            f"which expects {expected[rank]}; make the counts agree"
        )
    once(agree, patterns.comm, name, {}, error)

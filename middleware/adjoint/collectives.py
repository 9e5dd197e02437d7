"""The collective calls of a tape or a tangent."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from mpi4py import MPI

from ..p2p.comm import Comm
from ..runtime.agreement import agree, agreeing
from ..runtime.lifetime import require_mpi
from ..runtime.waiting import wait_native
from .buffers import active_in
from .patterns import Patterns
from .transfers import Planner, Transfer
from .votes import Votes


class Collectives:
    """A call in which no rank has active data passes through. Otherwise a passive buffer is a constant."""

    _comm: Comm
    _private: MPI.Intracomm
    _votes: Votes

    def Barrier(self) -> None:
        """As mpi4py's. Collective over the communicator."""
        barrier(self._private, "Barrier")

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
        if not self._votes.agree(name, {}, vote=is_active):
            getattr(self._comm, f"I{name.lower()}")(*given).Wait()
            return
        patterns = Patterns(self._private, name)
        with agreeing(self._private, name) as arguments:
            transfer = plan(Planner(self, patterns), *given, **fixed)
            arguments.update(transfer.agreed, dtype=transfer.source.value.dtype)
        if transfer.counts:
            _agree_on_counts(patterns, name, *transfer.counts)
        self._transfer(transfer, patterns)

    def _transfer(self, transfer: Transfer, patterns: Patterns) -> None:
        raise NotImplementedError


def barrier(comm: MPI.Intracomm, operation: str) -> None:
    require_mpi(operation)
    wait_native(comm.Ibarrier(), f"{operation} waiting for the other ranks")


def _agree_on_counts(patterns: Patterns, name: str, sent: Sequence[int], expected: Sequence[int]) -> None:
    ones = [1] * len(sent)
    coming, error = patterns.exchanging(ones, ones).forward(np.array(sent, np.int64)), None
    for rank in np.flatnonzero(coming != expected)[:1]:
        error = ValueError(
            f"{name}: rank {rank} sends {coming[rank]} cells to rank {patterns.comm.rank}, "
            f"which expects {expected[rank]}; make the counts agree"
        )
    agree(patterns.comm, name, {}, error)

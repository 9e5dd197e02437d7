"""Private communicators for some of a context's ranks."""

from collections.abc import Sequence
from itertools import chain

from mpi4py import MPI

from ..kernels import _core
from .agreement import digest
from .context import Context
from .diagnosis import name_ranks
from .errors import Error
from .signals import Signals
from .waiting import InTurn

# MPICH has about 2,000 communicators in all, and the program needs some too.
MOST_SUBCOMMS = 1000

Members = tuple[int, ...]


class _Subsets:
    def __init__(self, context: Context) -> None:
        self.comms: dict[Members, MPI.Intracomm] = {}
        self.meetings: dict[Members, InTurn] = {}


def subcomm(context: Context, ranks: Sequence[int]) -> MPI.Intracomm:
    """A private communicator of `ranks`, which ascend. Collective over them the first time."""
    if len(ranks) == context.size:
        return context.comm
    members, comms = tuple(ranks), context.service(_Subsets).comms
    if members not in comms:
        if len(comms) >= MOST_SUBCOMMS:
            message = f"more than {MOST_SUBCOMMS} different node subsets hold this rank: use fewer"
            raise Error(MPI.ERR_COMM, message)
        _meet(context, members)
        with_all = context.comm.Get_group()
        group = with_all.Incl(members)
        comms[members] = context.own(context.comm.Create_group(group))
        group.Free()
        with_all.Free()
        context.service(Signals).comparer.enrol(comms[members], members)
    return comms[members]


def _meet(context: Context, members: Members) -> None:
    """`Create_group` has no nonblocking form, so the members first find each other in our wait loop.

    They meet twice, so that a late one does not go on because of one that has timed out and left.
    If that one comes back, it resumes where it stopped.
    """
    meetings, signals = context.service(_Subsets).meetings, context.service(Signals)
    if members not in meetings:
        tag = digest(("subset", members))
        meetings[members] = InTurn(chain(signals.barrier(members, tag), signals.barrier(members, tag)))
    others = name_ranks([rank for rank in members if rank != context.rank] or members)
    _core.wait_until(meetings[members].are_met, f"first use of a subset of nodes waiting for {others}")
    del meetings[members]

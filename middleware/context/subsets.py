"""Private communicators for some of a context's ranks."""

from collections.abc import Sequence
from functools import partial
from itertools import chain

from mpi4py import MPI

from ..requests.composite import each_of
from ..requests.diagnosis import name_ranks
from ..requests.errors import Error
from ..requests.lifetime import require_mpi
from .agreement import agree, digest
from .context import Context
from .interrupts import Turns
from .reclaiming import with_room

# MPICH has 2048 communicators in all, and the program needs some too.
MOST_SUBCOMMS = 1000

Members = tuple[int, ...]


class _Subsets:
    def __init__(self, context: Context) -> None:
        self.comms: dict[Members, MPI.Intracomm] = {}
        self.meetings: dict[Members, Turns] = {}


def subcomm(context: Context, ranks: Sequence[int]) -> MPI.Intracomm:
    """A private communicator of `ranks`, which ascend. Collective over them the first time."""
    require_mpi("a call on nodes")
    if len(ranks) == context.size:
        return context.comm
    members, comms = tuple(ranks), context.service(_Subsets).comms
    if members not in comms:
        _meet(context, members)
        comms[members] = comm = context.own(with_room(partial(_create, context.comm, members), None))
        context.enrol(comm, members)
        crowded = Error(
            MPI.ERR_COMM,
            f"rank {context.rank} is in {MOST_SUBCOMMS} different subsets of one communicator's nodes, "
            "which is the limit; use fewer, or make them from a duplicate that you Free now and then",
        )
        try:
            agree(comm, "first use of a subset of nodes", {}, crowded if len(comms) > MOST_SUBCOMMS else None)
        except Error:
            comms.pop(members).Free()
            raise
    return comms[members]


def _create(comm: MPI.Intracomm, members: Members) -> MPI.Intracomm:
    with_all = comm.Get_group()
    group = with_all.Incl(members)
    try:
        return comm.Create_group(group)
    finally:
        group.Free()
        with_all.Free()


def _meet(context: Context, members: Members) -> None:
    """`Create_group` has no nonblocking form, so the members first find each other in our wait loop.

    They meet twice, so that a late one does not go on because of one that has timed out and left.
    If that one comes back, it resumes where it stopped.
    """
    meetings, barrier = context.service(_Subsets).meetings, context.channel.barrier
    label, others = digest(("subset", members)), [rank for rank in members if rank != context.rank]
    subject = f"first use of a subset of nodes waiting for {name_ranks(others or members)}"
    steps = each_of(chain(barrier(members, label), barrier(members, label)))
    meetings.setdefault(members, Turns()).run(None, steps, subject, is_whole=False)
    del meetings[members]

"""What we keep for each communicator of the user's."""

from collections import Counter
from collections.abc import Callable, Hashable
from contextvars import ContextVar
from functools import cache, partial
from typing import Any, TypeVar

from mpi4py import MPI

from ..requests.composite import Steps
from ..requests.diagnosis import name_ranks
from ..requests.errors import Error
from ..requests.failures import SURVIVABLE, Lifeline, failed_ranks, revoke
from ..requests.lifetime import on_drop, require_mpi
from .interrupts import run_step
from .reclaiming import free_unused_comms, released, unused_comms, with_room

T = TypeVar("T")

ready_duplicates: ContextVar[list[MPI.Intracomm]] = ContextVar("ready_duplicates")
"""`duplicate` takes these first. `Idup` makes them ahead, since its completion is not collective."""


class Context:
    """A private duplicate of a communicator, and what hangs on it.

    It lives as long as the user's communicator, or anything of ours made from it.
    """

    def __init__(self, user_comm: MPI.Intracomm) -> None:
        self.comm = duplicate(user_comm)
        self.rank, self.size = self.comm.rank, self.comm.size
        self.tag_ub: int = MPI.COMM_WORLD.Get_attr(MPI.TAG_UB) or 32767
        self._serials: Counter[Hashable] = Counter()
        self._services: dict[Callable[[Context], Any], Any] = {}
        self._owned = [self.comm]
        on_drop(self, partial(unused_comms.extend, self._owned))
        self.lifeline = Lifeline(user_comm)
        self.lifeline.tie(partial(revoke, self._owned))

    def breakdown(self) -> Error | None:
        """Why no collective operation here can be counted on any more, if so. Local."""
        if not SURVIVABLE:
            return None
        advice = "Shrink the communicator, and make new arrays on the result"
        revoked, failed = self.lifeline.is_revoked(), failed_ranks(self.comm)
        if revoked and not failed:
            return Error(MPI.ERR_REVOKED, f"the communicator was revoked; {advice}")
        if failed or self.comm.Is_revoked():  # by a rank that heard of the failure first
            return Error(
                MPI.ERR_PROC_FAILED, f"{name_ranks(failed) if failed else 'a rank'} failed; {advice}"
            )
        return None

    def next_serial(self, key: Hashable) -> int:
        """0, 1, 2, ... for each `key`, which is kept for good: never make one per array or call. Local."""
        self._serials[key] += 1
        return self._serials[key] - 1

    def own(self, comm: MPI.Intracomm) -> MPI.Intracomm:
        """Have `comm` freed with this context. Local."""
        self._owned.append(comm)
        return comm

    def service(self, create: Callable[["Context"], T]) -> T:
        """`create(self)`, made once: a higher layer's state. It is collective if `create` is."""
        if create not in self._services:
            self._services[create] = create(self)
        made: T = self._services[create]
        return made

    def existing_service(self, create: Callable[["Context"], T]) -> T | None:
        """What `service(create)` made, if it has been called. Local."""
        return self._services.get(create)


def duplicate(comm: MPI.Intracomm) -> MPI.Intracomm:
    """`comm.Dup()` in our wait loop, with errors raised as exceptions. Collective over `comm`."""
    ready = ready_duplicates.get(None)
    copy = ready.pop() if ready else with_room(partial(_idup, comm), comm)
    copy.Set_errhandler(MPI.ERRORS_RETURN)
    return copy


def _idup(comm: MPI.Intracomm) -> MPI.Intracomm:
    def steps() -> Steps[MPI.Intracomm]:
        copy, request = MPI.Intracomm(comm).Idup()
        yield request
        return copy

    description = f"first use of a communicator waiting for all of its {comm.size} ranks"
    made: MPI.Intracomm = run_step(comm, description, steps(), description)
    return made


@cache
def _keyval() -> int:
    on_drop(Context, free_unused_comms)
    return MPI.Comm.Create_keyval(delete_fn=lambda _, __, holder: _let_go(holder))


def _let_go(holder: list[Context]) -> None:
    """MPICH may call this from a request's `Free`, inside its lock, so it must lead to no MPI call."""
    released.append(holder.pop())


def context_of(comm: MPI.Comm) -> Context:
    """Collective over `comm` the first time, and local afterwards."""
    require_mpi("use of a communicator", in_child_too=True)
    if not isinstance(comm, MPI.Comm):
        raise TypeError(f"comm={comm!r}: pass an mpi4py communicator, such as MPI.COMM_WORLD")
    if not comm:
        raise ValueError(
            "comm=MPI.COMM_NULL: it is freed, or this rank is not in it; pass a live communicator"
        )
    if comm.Is_inter():
        raise ValueError(f"comm={comm!r} is an intercommunicator: pass comm.Merge() instead")
    holder = comm.Get_attr(_keyval())
    if not isinstance(holder, list):
        require_mpi("first use of a communicator")
        holder = [Context(MPI.Intracomm(comm))]
        comm.Set_attr(_keyval(), holder)
    context: Context = holder[0]
    return context

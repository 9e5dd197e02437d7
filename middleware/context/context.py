"""What we keep for each communicator of the user's."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from functools import cache, partial
from itertools import count
from typing import Any, TypeVar

from mpi4py import MPI

from ..compat.world import world
from ..requests.composite import Steps
from ..requests.diagnosis import name_ranks
from ..requests.engine import engine
from ..requests.errors import Error
from ..requests.failures import SURVIVABLE, Lifeline, failed_ranks, revoke
from ..requests.lifetime import require_mpi, require_mpi_for
from ..requests.shutdown import on_drop
from .agreement import digest
from .attributes import attach, attachment
from .channel import Channel, free_all_channels
from .comparisons import ComparedCall, Comparer, Comparison
from .interrupts import run_step, turns_of
from .reclaiming import with_room

T = TypeVar("T")


class Context:
    """The private duplicates of a communicator, and what hangs on them.

    It lives as long as the user's communicator, or anything of ours made from it. The channel's duplicate
    carries control messages, partitioned transfers and derivatives. Arrays add a second, `comm`, because an
    exchange that meets a failed rank revokes it, while partitioned transfers between live ranks must go on;
    and because a tape's collective calls and those on arrays are interrupted and resumed independently.

    An intercommunicator's duplicate holds both of its groups, one after the other, and serves no arrays.
    """

    comm: MPI.Intracomm
    """Only after `service(connect_arrays)`, which the first `Nodes` calls."""

    def __init__(self, user_comm: MPI.Comm, private: MPI.Intracomm) -> None:
        private.Set_errhandler(MPI.ERRORS_RETURN)
        self.rank, self.size = private.rank, private.size
        self.peers = range(self.size)
        """For each rank that a message on the user's communicator can name, its rank here."""
        if user_comm.Is_inter():
            local = user_comm.size
            self.peers = self.peers[local:] if self.rank == user_comm.rank else self.peers[:-local]
        self.user_rank = user_comm.rank
        self.channel = Channel(private)
        self.comparer = Comparer(self.channel)
        self.tag_ub: int = world.tag_ub
        self.number = next(engine.context_numbers)
        """Unlike its id, never that of a later context."""
        self.form_team: Callable[[Context, MPI.Intracomm, Sequence[int]], object] | None = None
        """Set once the ranks know their hosts."""
        self._serials: dict[Hashable, Iterator[int]] = defaultdict(count)
        self._services: dict[Callable[[Context], Any], Any] = {}
        on_drop(self, self.channel.retire)
        self.lifeline = Lifeline(user_comm)
        self.lifeline.tie(partial(revoke, self.channel.siblings))
        self.lifeline.tie(partial(revoke, [private]))
        for listener in engine.on_new_context:
            listener(self)

    def enrol(self, comm: MPI.Intracomm, ranks: Sequence[int]) -> None:
        """Have the collective calls on `comm`, of `ranks`, notice a rank that has exited or is elsewhere."""
        turns, comparer = turns_of(comm), self.comparer
        turns.announce = lambda name: Comparison(comparer, ComparedCall(ranks, None, name, name, {}))
        self.channel.watch(turns, ranks, digest(list(ranks)))
        if self.form_team:
            self.form_team(self, comm, ranks)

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
        return next(self._serials[key])

    def own(self, comm: MPI.Intracomm) -> MPI.Intracomm:
        """Have `comm` freed once all ranks have dropped this context. Local."""
        self.channel.siblings.append(comm)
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


def connect_arrays(context: Context) -> None:
    """A service of the context, which gives it its `comm`. Collective."""
    context.comm = context.own(duplicate(context.channel.comm))
    context.enrol(context.comm, range(context.size))


def duplicate(comm: MPI.Comm) -> MPI.Intracomm:
    """`comm.Dup()`, or `comm.Merge()`, in our wait loop, with errors raised as exceptions. Collective."""
    if comm.Is_inter():
        copy = with_room(partial(_merge, MPI.Intercomm(comm)), None)
    else:
        copy = with_room(partial(_idup, MPI.Intracomm(comm)), MPI.Intracomm(comm))
    copy.Set_errhandler(MPI.ERRORS_RETURN)
    return copy


def _idup(comm: MPI.Intracomm) -> MPI.Intracomm:
    def steps() -> Steps[MPI.Intracomm]:
        copy, request = comm.Idup()
        yield request
        return copy

    description = f"first use of a communicator waiting for all of its {comm.size} ranks"
    made: MPI.Intracomm = run_step(comm, description, steps(), description)
    return made


def _merge(comm: MPI.Intercomm) -> MPI.Intracomm:
    """`Merge` has no nonblocking form, so the ranks first meet. One barrier shows only the other group."""

    def steps() -> Steps[None]:
        yield comm.Ibarrier()
        yield comm.Ibarrier()

    description = f"wrapping an intercommunicator waiting for all {comm.size} + {comm.remote_size} ranks"
    run_step(comm, description, steps(), f"{description} of its two groups")
    return comm.Merge()


@cache
def _free_channels_at_exit() -> None:
    on_drop(Context, free_all_channels)


def context_of(comm: MPI.Comm) -> Context:
    """That of an intracommunicator of the user's. Collective over `comm` the first time; local afterwards."""
    if not isinstance(comm, MPI.Comm):
        raise TypeError(f"comm={comm!r}: pass an mpi4py communicator, such as MPI.COMM_WORLD")
    if not comm:
        raise ValueError(
            "comm=MPI.COMM_NULL: it is freed, or this rank is not in it; pass a live communicator"
        )
    require_mpi_for(comm, "use of a communicator", in_child_too=True)
    if comm.Is_inter():
        raise ValueError(f"comm={comm!r} is an intercommunicator: pass comm.Merge() instead")
    return existing_context(comm) or make_context(comm)


def existing_context(comm: MPI.Comm) -> Context | None:
    """What `make_context(comm)` made, if it has been called. Local."""
    context: Context | None = attachment(comm, Context)
    return context


def make_context(comm: MPI.Comm, private: MPI.Intracomm | None = None) -> Context:
    """Collective over `comm`, unless given a `private` duplicate of it."""
    require_mpi("first use of a communicator")
    _free_channels_at_exit()
    return attach(comm, Context, Context(comm, private or duplicate(comm)))

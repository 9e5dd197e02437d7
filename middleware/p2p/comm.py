"""The public communicator: one of mpi4py's, whose requests are ours."""

from abc import ABCMeta
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial, partialmethod, wraps
from typing import Any, Self, cast

from mpi4py import MPI

from ..compat.handles import overwrite_handle
from ..compat.world import free
from ..context.context import Context, context_of, existing_context, make_context
from ..context.interrupts import turns_of
from ..context.journal import Journal, once
from ..context.reclaiming import LimitError, naming_the_limit
from ..geometry.arguments import flag
from ..requests.composite import Composite, OwnWait, Steps
from ..requests.engine import engine
from ..requests.errors import Error
from ..requests.lifetime import require_mpi, require_mpi_for
from ..requests.request import Request
from ..requests.when_all import ending
from .envelope import describe_place, require_comm
from .messaging import Lease, Messaging, unless_plain
from .neighbours import make_tori, make_tori_together, mend_all_to_alls
from .nonblocking import track_collectives, track_neighbourhoods
from .partitioned.init import precv_init, psend_init
from .partitioned.marking import Marking
from .partitioned.receive import Arriving


@contextmanager
def _freed_at_the_limit(*comms: MPI.Comm) -> Iterator[None]:
    """The user will never get `comms`, and so cannot free them."""
    try:
        yield
    except LimitError:
        for comm in comms:
            free(comm)
        raise


_making = Journal()


def _plain(args: Any, kwargs: Any) -> object:
    """The arguments, to compare with a repeat's. Groups and infos may be new objects by then."""
    return [repr(each) for each in (*args, *kwargs.values()) if not hasattr(each, "handle")]


def _wrapping_result(make: Callable[..., MPI.Comm]) -> Any:
    """A method like mpi4py's `make`, whose new communicator is wrapped."""

    @wraps(make)
    def method(*args: Any, **kwargs: Any) -> MPI.Comm:
        require_mpi(make.__name__)
        lane = getattr(args[0], "handle", 0) if args else 0
        return _making.run(make.__name__, partial(_plain, args, kwargs), partial(stages, args, kwargs), lane)

    def stages(args: Any, kwargs: Any) -> MPI.Comm:
        with naming_the_limit():
            made = once(partial(make, *args, **kwargs))
        local = bool(args) and getattr(args[0], "_local", False)
        with _freed_at_the_limit(made):
            if not isinstance(made, Wrapper):
                return Comm(made, local=local)
            made._local = local  # mpi4py keeps the class of a duplicate, but does not initialise it
            made._connect()
            return made

    method.__doc__ = f"As mpi4py's `{make.__name__}`, but the result is wrapped. Collective over the members."
    return method


class Wrapper(Messaging):
    """What wrapped intracommunicators and intercommunicators have in common."""

    def __init__(self, comm: MPI.Comm | None = None, *, local: bool = False) -> None:
        self._wrapped, self._local = comm, flag("local", local)
        self._connect()

    def _connect(self) -> None:
        """All the set-up that is collective, so that every `*_init` call can be local."""
        if self:
            self._place = describe_place(self)
            if not self._local:
                (existing_context(self) or make_context(self)).channel.is_wrapped = True

    @property
    def _context(self) -> Context:
        """For a tape or a tangent, so it refuses an intercommunicator."""
        if self._local:
            raise Error(MPI.ERR_COMM, "this call needs a communicator that was wrapped without local=True")
        return context_of(self)

    @unless_plain
    def Idup(self, info: MPI.Info | None = None) -> tuple[Self, Request]:  # type: ignore[override]
        """As mpi4py's; the duplicate is wrapped once the request is complete. Collective over the members."""
        if info is not None and not isinstance(info, MPI.Info):
            raise TypeError(f"info={info!r}: pass an MPI.Info, or None")
        require_comm(self)
        # Of the private communicator, since Open MPI mixes up two Idups of one.
        context = None if self._local else existing_context(self)
        ahead = [turns_of(context.channel.comm).start_duplicate()] if context else []
        made, request = super().Idup(info)
        made._local = self._local
        steps = _duplication(self._lend(), made, request, ahead)
        return made, Composite(steps, f"Idup waiting for all of its {self.size} ranks")._launch()

    @unless_plain
    def Idup_with_info(self, info: MPI.Info) -> tuple[Self, Request]:  # type: ignore[override]
        """The same as `Idup(info)`. Collective over the members.

        The parameters are as in mpi4py's method.
        """
        return self.Idup(info)

    @unless_plain
    def Psend_init(  # type: ignore[override]
        self, buf: Any, partitions: int, dest: int, tag: int = 0, info: MPI.Info = MPI.INFO_NULL
    ) -> Marking:
        """A persistent send of `buf` in equal `partitions`, each released by `Pready`. Local.

        It pairs with the `Precv_init` on `dest` that has the same tag and place in the order of inits.

        Parameters
        ----------
        buf : buffer
            Host or GPU memory, as in mpi4py. In `[array, count, datatype]`, `count` is that of one partition.
        partitions : int
            How many equal parts it has: at least 1.
        dest : int
            The receiver's rank, or `MPI.PROC_NULL`.
        tag : int
            The tag, which only partitioned receives match.
        info : MPI.Info
            Its key "aggregate" is the size in bytes of the groups that partitions leave in; "0" makes none.

        Returns
        -------
        Prequest
            An inactive request.

        Examples
        --------
        >>> comm, sent, received = mw.Comm(MPI.COMM_WORLD), np.ones(8), np.zeros(8)
        >>> me = comm.rank
        >>> with comm.Psend_init(sent, 2, me) as send, comm.Precv_init(received, 2, me, 0) as receive:
        ...     mw.Prequest.Startall([receive, send])
        ...     send.Pready(1)
        ...     send.Pready(0)
        ...     mw.Request.Waitall([receive, send])
        True
        """
        return psend_init(self, buf, partitions, dest, tag, info)

    @unless_plain
    def Precv_init(  # type: ignore[override]
        self,
        buf: Any,
        partitions: int,
        source: int = MPI.ANY_SOURCE,
        tag: int = MPI.ANY_TAG,
        info: MPI.Info = MPI.INFO_NULL,
    ) -> Arriving:
        """A persistent receive whose `partitions` can be read as they arrive. Local.

        The defaults are mpi4py's, but wildcards are refused: pass `source` and `tag`.

        Parameters
        ----------
        buf : buffer
            Writable memory, given as for `Psend_init`. Its total size must be the sender's.
        partitions : int
            How many equal parts it has, which may differ from the sender's number.
        source : int
            The sender's rank, or `MPI.PROC_NULL`.
        tag : int
            The tag of the `Psend_init`.
        info : MPI.Info
            No key has an effect.

        Returns
        -------
        Prequest
            An inactive request. Its `arrivals()` yields each partition of a round as it arrives.

        Examples
        --------
        >>> comm, sent, received = mw.Comm(MPI.COMM_WORLD), np.ones(8), np.zeros(8)
        >>> me = comm.rank
        >>> with comm.Psend_init(sent, 2, me) as send, comm.Precv_init(received, 4, me, 0) as receive:
        ...     mw.Prequest.Startall([receive, send])
        ...     send.Pready_range(0, 1)
        ...     sorted(receive.arrivals())
        ...     mw.Request.Waitall([receive, send])
        [0, 1, 2, 3]
        True
        """
        return precv_init(self, buf, partitions, source, tag, info)

    Clone = _wrapping_result(MPI.Comm.Clone)
    Dup = _wrapping_result(MPI.Comm.Dup)
    Dup_with_info = _wrapping_result(MPI.Comm.Dup_with_info)
    Split = _wrapping_result(MPI.Comm.Split)
    Split_type = _wrapping_result(MPI.Comm.Split_type)
    Create = _wrapping_result(MPI.Comm.Create)
    Shrink = _wrapping_result(MPI.Comm.Shrink)


# In these classes mpi4py's comes first, as it decides the memory layout. `Wrapper` still precedes `MPI.Comm`.
class Comm(MPI.Intracomm, Wrapper, metaclass=ABCMeta):
    """Wraps an mpi4py communicator, and is one: same handle, same messages, same topology methods.

    Collective over `comm`, and over both groups of an intercommunicator. Wrapping `MPI.COMM_NULL` is local,
    and gives a null communicator.

    Parameters
    ----------
    comm : MPI.Intracomm or MPI.Intercomm, optional
        The communicator to wrap. None gives a null one.
    local : bool
        Makes wrapping local, so other ranks may be C or Fortran programs. The partitioned calls of such a
        communicator, and of those made from it, are MPI's own.

    Examples
    --------
    >>> comm = mw.Comm(MPI.COMM_WORLD)
    >>> comm.allreduce(1) == MPI.COMM_WORLD.size
    True
    """

    def __new__(cls, comm: MPI.Comm | None = None, *, local: bool = False) -> Self:
        if comm is not None and not isinstance(comm, MPI.Comm):
            raise TypeError(f"comm={comm!r}: pass an mpi4py communicator, such as MPI.COMM_WORLD")
        if comm:
            require_mpi_for(comm, "Comm")
        if cls is Comm and (comm.Is_inter() if comm else isinstance(comm, MPI.Intercomm)):
            return cast(Self, Intercomm(comm, local=local))
        if comm and comm.Is_inter():
            raise ValueError(f"comm is an intercommunicator, which {cls.__name__} cannot be: use mw.Comm")
        if cls is Comm and comm and (kind := _TOPOLOGIES.get(comm.Get_topology())):
            return cast(Self, kind.__new__(kind, comm))
        return super().__new__(cls, comm)

    Create_group = _wrapping_result(MPI.Intracomm.Create_group)
    Create_from_group = staticmethod(_wrapping_result(MPI.Intracomm.Create_from_group))
    Create_cart = _wrapping_result(MPI.Intracomm.Create_cart)
    Create_graph = _wrapping_result(MPI.Intracomm.Create_graph)
    Create_dist_graph = _wrapping_result(MPI.Intracomm.Create_dist_graph)
    Create_dist_graph_adjacent = _wrapping_result(MPI.Intracomm.Create_dist_graph_adjacent)


@Comm.register
class Intercomm(MPI.Intercomm, Wrapper):
    """A wrapped intercommunicator. It counts as a `Comm`, though it is no `MPI.Intracomm`."""

    def __new__(cls, comm: MPI.Comm | None = None, *, local: bool = False) -> Self:
        return super().__new__(cls, comm)

    Merge = _wrapping_result(MPI.Intercomm.Merge)
    Create_from_groups = staticmethod(MPI.Intercomm.Create_from_groups)  # unwrapped, as all that join groups


def _duplication(
    original: Lease, made: Wrapper, request: MPI.Request, ahead: list[tuple[MPI.Intracomm, MPI.Request]]
) -> Steps[None]:
    """An `Idup`, with a second that lets the new communicator be connected without waiting for any rank.

    It holds on to the `original`, which the user may free at once, since Open MPI would crash.
    """
    ready = [copy for copy, _ in ahead]
    outcomes = [MPI.Status() for _ in range(1 + len(ahead))]
    with _freed_at_the_limit(made, *ready), naming_the_limit():
        try:
            yield from ending(OwnWait([request, *(each for _, each in ahead)]), outcomes)
        finally:
            for copy, outcome in zip([made, *ready], outcomes, strict=True):
                if outcome.error:  # MPI has taken it back
                    overwrite_handle(copy, MPI.COMM_NULL)
    for private in ready:
        make_context(made, private)
    Wrapper._connect(made)  # not a Cartcomm's, which waits, and which the original has done


class Cartcomm(MPI.Cartcomm, Comm):
    """A wrapped communicator with a Cartesian topology."""

    Sub = _wrapping_result(MPI.Cartcomm.Sub)

    def _connect(self) -> None:
        super()._connect()
        if self and self._local:
            make_tori(self)
        elif self:
            self._context.service(make_tori_together)


class Graphcomm(MPI.Graphcomm, Comm):
    """A wrapped communicator with a graph topology."""


class Distgraphcomm(MPI.Distgraphcomm, Comm):
    """A wrapped communicator with a distributed graph topology."""


_TOPOLOGIES: dict[int, Any] = {MPI.CART: Cartcomm, MPI.GRAPH: Graphcomm, MPI.DIST_GRAPH: Distgraphcomm}

track_collectives(Comm, "Scan", "Exscan")
mend_all_to_alls(Cartcomm)
for _kind in _TOPOLOGIES.values():
    track_neighbourhoods(_kind)


def _refuse_inherited_calls() -> None:
    """mpi4py's blocking calls cost nothing extra in a rank, so only a forked child gets this guard."""
    for kind in Comm, Intercomm, *_TOPOLOGIES.values():
        for name in dir(kind):
            if name.lower().startswith(_COMMUNICATING):
                setattr(kind, name, partialmethod(lambda _, action, *__, **___: require_mpi(action), name))


_COMMUNICATING = (
    *("all", "barrier", "bcast", "exscan", "gather", "neighbor_", "reduce", "scan", "scatter"),
    *("send", "bsend", "rsend", "ssend", "recv", "probe", "mprobe", "iprobe", "agree"),
)
engine.in_forked_child.append(_refuse_inherited_calls)

"""The public communicator: one of mpi4py's, whose requests are ours."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial, partialmethod, wraps
from typing import Any, Self

from mpi4py import MPI

from ..compat.handles import overwrite_handle
from ..context.context import Context, context_of
from ..context.interrupts import turns_of
from ..context.journal import Journal, once
from ..context.reclaiming import LimitError, naming_the_limit
from ..geometry.arguments import flag
from ..requests.composite import Composite, OwnWait, Steps
from ..requests.engine import engine
from ..requests.errors import Error
from ..requests.lifetime import require_mpi
from ..requests.request import Request
from ..requests.when_all import ending
from .envelope import describe_place
from .messaging import Lease, Messaging, unless_plain
from .neighbours import make_tori, make_tori_together, mend_all_to_alls
from .nonblocking import track_neighbourhoods
from .partitioned.init import precv_init, psend_init
from .partitioned.receive import Receive
from .partitioned.send import Send


@contextmanager
def _freed_at_the_limit(*comms: MPI.Comm) -> Iterator[None]:
    """The user will never get `comms`, and so cannot free them."""
    try:
        yield
    except LimitError:
        for comm in comms:
            comm.free()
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
            if isinstance(made, Comm):  # mpi4py keeps the class of a duplicate, but does not initialise it
                made._local = local
                made._connect()
                return made
            return made if isinstance(made, MPI.Intercomm) else Comm(made, local=local)

    method.__doc__ = f"As mpi4py's `{make.__name__}`, but the result is wrapped. Collective over the members."
    return method


class Comm(Messaging):
    """Wraps an mpi4py intracommunicator, and is one: same handle, same messages, same topology methods.

    Collective over `comm`. Wrapping `MPI.COMM_NULL` is local, and gives a null communicator.

    Parameters
    ----------
    comm : MPI.Intracomm, optional
        The communicator to wrap. None gives a null one.
    local : bool
        Makes wrapping local, so other ranks may be C or Fortran programs. Such a communicator, and those made
        from it, have no partitioned calls.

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
            require_mpi("Comm")
            if comm.Is_inter():
                raise ValueError("comm is an intercommunicator: wrap comm.Merge(), or use it unwrapped")
            if cls is Comm and (kind := _TOPOLOGIES.get(comm.Get_topology())):
                made: Self = kind.__new__(kind, comm)
                return made
        return super().__new__(cls, comm)

    def __init__(self, comm: MPI.Comm | None = None, *, local: bool = False) -> None:
        self._wrapped, self._local = comm, flag("local", local)
        self._connect()

    def _connect(self) -> None:
        """All the set-up that is collective, so that every `*_init` call can be local."""
        if self:
            self._place = describe_place(self)
            if not self._local:
                self._context.channel.is_wrapped = True

    @property
    def _context(self) -> Context:
        if self._local:
            raise Error(MPI.ERR_COMM, "this call needs a communicator that was wrapped without local=True")
        return context_of(self)

    @unless_plain
    def Idup(self, info: MPI.Info | None = None) -> tuple[Self, Request]:  # type: ignore[override]
        """As mpi4py's; the duplicate is wrapped once the request is complete. Collective over the members."""
        if info is not None and not isinstance(info, MPI.Info):
            raise TypeError(f"info={info!r}: pass an MPI.Info, or None")
        # Of the private communicator, since Open MPI mixes up two Idups of one.
        ahead = [] if self._local else [turns_of(self._context.channel.comm).start_duplicate()]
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
    ) -> Send:
        """A persistent send of `buf` in equal `partitions`, each released by `Pready`. Local.

        It pairs with the `Precv_init` on `dest` that has the same tag and place in the order of inits.

        Parameters
        ----------
        buf : buffer
            Host memory, given as in mpi4py. In `[array, count, datatype]`, `count` is that of one partition.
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
    ) -> Receive:
        """A persistent receive whose `partitions` can be read as they arrive. Local.

        The defaults are mpi4py's, but wildcards are refused: pass `source` and `tag`.

        Parameters
        ----------
        buf : buffer
            Writable host memory, given as for `Psend_init`. Its total size must be the sender's.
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

    Clone = _wrapping_result(MPI.Intracomm.Clone)
    Dup = _wrapping_result(MPI.Intracomm.Dup)
    Dup_with_info = _wrapping_result(MPI.Intracomm.Dup_with_info)
    Split = _wrapping_result(MPI.Intracomm.Split)
    Split_type = _wrapping_result(MPI.Intracomm.Split_type)
    Create = _wrapping_result(MPI.Intracomm.Create)
    Create_group = _wrapping_result(MPI.Intracomm.Create_group)
    Create_from_group = staticmethod(_wrapping_result(MPI.Intracomm.Create_from_group))
    Create_cart = _wrapping_result(MPI.Intracomm.Create_cart)
    Create_graph = _wrapping_result(MPI.Intracomm.Create_graph)
    Create_dist_graph = _wrapping_result(MPI.Intracomm.Create_dist_graph)
    Create_dist_graph_adjacent = _wrapping_result(MPI.Intracomm.Create_dist_graph_adjacent)
    Shrink = _wrapping_result(MPI.Intracomm.Shrink)


def _duplication(
    original: Lease, made: Comm, request: MPI.Request, ahead: list[tuple[MPI.Intracomm, MPI.Request]]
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
        context_of(made, private)
    Comm._connect(made)  # not a Cartcomm's, which waits, and which the original has done


# mpi4py's class comes first, as it decides the memory layout. `Comm` still precedes `MPI.Intracomm`.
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

mend_all_to_alls(Cartcomm)
for _kind in _TOPOLOGIES.values():
    track_neighbourhoods(_kind)


def _refuse_inherited_calls() -> None:
    """mpi4py's blocking calls cost nothing extra in a rank, so only a forked child gets this guard."""
    for kind in Comm, *_TOPOLOGIES.values():
        for name in dir(kind):
            if name.lower().startswith(_COMMUNICATING):
                setattr(kind, name, partialmethod(lambda _, action, *__, **___: require_mpi(action), name))


_COMMUNICATING = (
    *("all", "barrier", "bcast", "exscan", "gather", "neighbor_", "reduce", "scan", "scatter"),
    *("send", "bsend", "rsend", "ssend", "recv", "probe", "mprobe", "iprobe", "agree"),
)
engine.in_forked_child.append(_refuse_inherited_calls)

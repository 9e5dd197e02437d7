"""The public communicator: one of mpi4py's, whose requests are ours."""

from collections.abc import Callable
from functools import wraps
from typing import Any, Self

from mpi4py import MPI

from ..runtime.context import Context, context_of
from ..runtime.lifetime import require_mpi
from .messaging import Messaging
from .partitioned.calls import precv_init, psend_init
from .partitioned.office import Office
from .partitioned.receive import Receive
from .partitioned.send import Send


def _wrapping_result(make: Callable[..., MPI.Comm]) -> Any:
    """A method like mpi4py's `make`, whose new communicator is wrapped."""

    @wraps(make)
    def method(*args: Any, **kwargs: Any) -> "Comm":
        made = make(*args, **kwargs)
        if isinstance(made, Comm):  # mpi4py keeps the class of a duplicate, but does not initialise it
            made._connect()
            return made
        return Comm(made)

    method.__doc__ = f"As mpi4py's `{make.__name__}`, but the result is wrapped. Collective over the members."
    return method


class Comm(Messaging):
    """Wraps an mpi4py intracommunicator, and is one: same handle, same messages, same topology methods.

    Collective over `comm`. Wrapping `MPI.COMM_NULL` is local, and gives a null communicator.
    """

    def __new__(cls, comm: MPI.Comm | None = None) -> Self:
        if comm is not None and not isinstance(comm, MPI.Comm):
            raise TypeError(f"comm={comm!r}: pass an mpi4py communicator, such as MPI.COMM_WORLD")
        if cls is Comm and comm:
            require_mpi("Comm")
            if kind := _TOPOLOGIES.get(comm.Get_topology()):
                made: Self = kind.__new__(kind, comm)
                return made
        if comm and comm.Is_inter():
            raise ValueError("comm is an intercommunicator: wrap comm.Merge(), or use it unwrapped")
        return super().__new__(cls, comm)

    def __init__(self, comm: MPI.Comm | None = None) -> None:
        self._connect()

    def _connect(self) -> None:
        """All the set-up that is collective, so that every `*_init` call can be local."""
        if self:
            context_of(self).service(Office)

    @property
    def _context(self) -> Context:
        return context_of(self)

    def Psend_init(  # type: ignore[override]
        self, buf: Any, partitions: int, dest: int, tag: int = 0, info: MPI.Info = MPI.INFO_NULL
    ) -> Send:
        """A persistent send of `buf` in equal `partitions`, each released by `Pready`. Local.

        It pairs with the `Precv_init` on `dest` that has the same tag and place in the order of inits.
        """
        return psend_init(self._context.service(Office), buf, partitions, dest, tag, info)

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
        """
        return precv_init(self._context.service(Office), buf, partitions, source, tag, info)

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


# mpi4py's class comes first, as it decides the memory layout. `Comm` still precedes `MPI.Intracomm`.
class Cartcomm(MPI.Cartcomm, Comm):
    """A wrapped communicator with a Cartesian topology."""

    Sub = _wrapping_result(MPI.Cartcomm.Sub)


class Graphcomm(MPI.Graphcomm, Comm):
    """A wrapped communicator with a graph topology."""


class Distgraphcomm(MPI.Distgraphcomm, Comm):
    """A wrapped communicator with a distributed graph topology."""


_TOPOLOGIES: dict[int, Any] = {MPI.CART: Cartcomm, MPI.GRAPH: Graphcomm, MPI.DIST_GRAPH: Distgraphcomm}

"""The point-to-point calls in which a wrapped communicator differs from mpi4py's."""

from collections.abc import Callable, Iterator
from functools import wraps
from typing import Any, TypeVar, cast

from mpi4py import MPI

from ..compat.handles import overwrite_handle
from ..compat.world import is_predefined, world
from ..context.reclaiming import reclaim
from ..requests.lifetime import require_mpi
from ..requests.request import Prequest, Request
from ..requests.shutdown import on_drop
from .buffered import bsend, bsend_init, deliver_copies, pool_of
from .envelope import checked_message
from .nonblocking import track_requests
from .parting import part_from_other_jobs
from .persistent import recv_init, send_init

Method = TypeVar("Method", bound=Callable[..., Any])


def unless_plain(method: Method) -> Method:
    """`method`, while MPI runs. An unbound call on a communicator that is not wrapped is mpi4py's own."""

    @wraps(method)
    def call(self: Any, *args: Any, **kwargs: Any) -> Any:
        if method.__name__ != "free":
            require_mpi(method.__name__)
        if isinstance(self, Messaging):
            return method(self, *args, **kwargs)
        if not isinstance(self, MPI.Comm):
            raise TypeError(f"self={self!r}: pass a communicator")
        return getattr(MPI.Comm, method.__name__)(self, *args, **kwargs)

    return cast(Method, call)


class Lease:
    """Lets buffered sends, their requests and an `Idup` outlive the `Free` of their communicator."""

    def __init__(self, comm: "Messaging") -> None:
        self.comm, self.is_local = MPI.Comm(comm), comm._local
        """Ranks that do not meet at exit cannot tell if a receive will come, so their sends are owed."""
        self.outer: Lease | None = None
        """That of a wrapper around this one's, which has been freed."""


class Messaging(MPI.Comm):
    """The part of `Comm` that sends and receives."""

    _place, _local = "", False
    _lease: Lease | None = None
    _wrapped: MPI.Comm | None = None

    def _lend(self) -> Lease:
        self._lease = self._lease or Lease(self)
        return self._lease

    @unless_plain
    def Free(self) -> None:
        """Free the communicator, which also makes the one it wraps null. Collective over it."""
        for inner in self._layers():
            if isinstance(inner, Messaging) and inner._lease:
                inner._lease.outer, inner._lease = self._lend(), None
        if self._lease is None or not self or is_predefined(self):
            super().Free()
        else:
            on_drop(self._lease, self._lease.comm.Free)  # it waits for no other rank, in any MPI
            self._lease = None
            overwrite_handle(self, MPI.COMM_NULL)
        self._nullify_copies()
        reclaim()

    @unless_plain
    def Disconnect(self) -> None:
        """`Free`, once all communication is complete. Collective over the communicator."""
        deliver_copies(self, "Disconnect")  # MPICH would wait for ever for someone to test them
        parts_jobs = not world.holds(self)
        super().Disconnect()
        self._nullify_copies()
        if parts_jobs:
            part_from_other_jobs()

    def _layers(self) -> Iterator[MPI.Comm]:
        """The communicator that it wraps, the one that this wraps, and so on."""
        inner: Any = self
        while (inner := getattr(inner, "_wrapped", None)) is not None:
            yield inner

    def _nullify_copies(self) -> None:
        for copy in self, *self._layers():
            overwrite_handle(copy, MPI.COMM_NULL)
            if isinstance(copy, Messaging) and copy._lease:
                overwrite_handle(copy._lease.comm, MPI.COMM_NULL)

    @unless_plain
    def free(self) -> None:
        """Call `Free`, unless the communicator is null or predefined. Collective over it."""
        if self and not MPI.Is_finalized() and not is_predefined(self):
            self.Free()

    @unless_plain
    def Send_init(self, buf: Any, dest: int, tag: int = 0) -> Prequest:  # type: ignore[override]
        """A persistent send, complete when `buf` may be written again. Local.

        The parameters are as in mpi4py's method.
        """
        return send_init(MPI.Comm.Send_init, self, buf, dest, tag)

    @unless_plain
    def Ssend_init(self, buf: Any, dest: int, tag: int = 0) -> Prequest:  # type: ignore[override]
        """A persistent send that is incomplete until its receive has started. Local.

        The parameters are as in mpi4py's method.
        """
        return send_init(MPI.Comm.Ssend_init, self, buf, dest, tag)

    @unless_plain
    def Rsend_init(self, buf: Any, dest: int, tag: int = 0) -> Prequest:  # type: ignore[override]
        """A persistent send whose receive must be posted before each `Start`. Local.

        The parameters are as in mpi4py's method.
        """
        return send_init(MPI.Comm.Rsend_init, self, buf, dest, tag)

    @unless_plain
    def Bsend_init(self, buf: Any, dest: int, tag: int = 0) -> Prequest:  # type: ignore[override]
        """A persistent send that copies `buf` at each `Start`, and needs no receiver to complete. Local.

        The parameters are as in mpi4py's method.
        """
        return bsend_init(self, *checked_message(self, buf, dest, tag, receive=False))

    @unless_plain
    def Recv_init(  # type: ignore[override]
        self, buf: Any, source: int = MPI.ANY_SOURCE, tag: int = MPI.ANY_TAG
    ) -> Prequest:
        """A persistent receive. Local.

        The parameters are as in mpi4py's method.
        """
        return recv_init(self, buf, source, tag)

    @unless_plain
    def Bsend(self, buf: Any, dest: int, tag: int = 0) -> None:
        """Send a copy of `buf`, which takes room in the attached buffer until it has left. Local.

        The parameters are as in mpi4py's method.
        """
        message = checked_message(self, buf, dest, tag, receive=False)
        bsend(self._lend(), pool_of(self), *message, self._place)

    @unless_plain
    def bsend(self, obj: Any, dest: int, tag: int = 0) -> None:
        """`Bsend` for an object. Local.

        The parameters are as in mpi4py's method.
        """
        self.Bsend(MPI.pickle.dumps(obj), dest, tag)

    @unless_plain
    def Ibsend(self, buf: Any, dest: int, tag: int = 0) -> MPI.Request:
        """`Bsend`, with a request that is complete already. Local.

        The parameters are as in mpi4py's method.
        """
        self.Bsend(buf, dest, tag)
        return self.Isend(b"", MPI.PROC_NULL)

    @unless_plain
    def ibsend(self, obj: Any, dest: int, tag: int = 0) -> MPI.Request:
        """`Ibsend` for an object. Local.

        The parameters are as in mpi4py's method.
        """
        return self.Ibsend(MPI.pickle.dumps(obj), dest, tag)

    @unless_plain
    def Attach_buffer(self, buf: Any) -> None:
        """Give this communicator's buffered sends room of their own. Local.

        Parameters
        ----------
        buf : buffer
            A writable buffer, whose size is the limit, or `MPI.BUFFER_AUTOMATIC` for no limit.

        Examples
        --------
        >>> comm = mw.Comm(MPI.COMM_WORLD)
        >>> comm.Attach_buffer(MPI.BUFFER_AUTOMATIC)
        >>> comm.bsend("hello", dest=comm.rank)
        >>> comm.recv(source=comm.rank)
        'hello'
        >>> room = comm.Detach_buffer()
        """
        pool_of(self).attach(buf)

    @unless_plain
    def Detach_buffer(self) -> Any:
        """Wait until this communicator's buffer is empty, and return it; None if there is none. Local."""
        return pool_of(self).detach()

    @unless_plain
    def Flush_buffer(self) -> None:
        """Wait until the messages now in this communicator's buffer have left it. Local."""
        pool_of(self).flush()

    @unless_plain
    def Iflush_buffer(self) -> Request:  # type: ignore[override]
        """`Flush_buffer` as a request. Local."""
        return pool_of(self).iflush()


track_requests(Messaging)

"""Buffered mode. A send is a copy that leaves in standard mode; an attached buffer sets how much may wait.

Open MPI lacks most of the standard's buffer calls, and after a send that did not fit, it delivers
nothing more to that peer.
"""

from functools import partial
from typing import Any

import numpy as np
from mpi4py import MPI

from ..binding import _core
from ..compat.bsend_room import NativeRoom
from ..compat.world import free, world
from ..context.attributes import attached
from ..requests.composite import Composite, each_of
from ..requests.errors import Error
from ..requests.lifetime import require_mpi
from ..requests.native import NativeOperation
from ..requests.request import Prequest, Request
from ..requests.shutdown import on_drop
from .buffers import Buffer, parse_buffer
from .envelope import describe_message, require_comm
from .native_buffer import HOW_TO_ATTACH, native_bsend, on_private_self
from .persistent import PersistentMessage

_SESSIONS_HAVE_BUFFERS = MPI.Get_version() >= (4, 1)


class Pool:
    """The place for one attached buffer: a communicator's, or the process's."""

    def __init__(self, comm: MPI.Comm | None = None) -> None:
        self.native = NativeRoom(comm)
        self.attached: Any = None
        self.capacity: float = 0
        self.used = 0
        self.copies: dict[NativeOperation, MPI.Comm] = {}

    def attach(self, buf: Any) -> None:
        require_mpi("Attach_buffer")
        if self.attached is not None:
            raise Error(MPI.ERR_BUFFER, "Attach_buffer: a buffer is attached already; Detach_buffer first")
        if buf is None or buf is MPI.BUFFER_AUTOMATIC:
            self.attached, self.capacity = MPI.BUFFER_AUTOMATIC, float("inf")
        else:
            self.attached, self.capacity = buf, parse_buffer([buf, MPI.BYTE], writable=True).nbytes
        self.native.open(self.capacity)

    def detach(self) -> Any:
        self.drain("Detach_buffer")
        self.native.close()
        attached, self.attached = self.attached, None
        return attached

    def flush(self) -> None:
        self.drain("Flush_buffer")
        self.native.flush()

    def drain(self, operation: str, only: MPI.Comm | None = None) -> None:
        require_mpi(operation)
        copies = [copy for copy, comm in self.copies.copy().items() if only is None or comm == only]
        _core.wait_until(partial(self._have_left, copies), (operation, copies))

    def iflush(self) -> Request:
        require_mpi("Iflush_buffer")
        copies = list(self.copies)
        steps = each_of([partial(self._have_left, copies), self.native.iflush()])
        return Composite(steps, ("Iflush_buffer", copies))._launch()

    def _have_left(self, copies: list[NativeOperation]) -> bool:
        while copies:
            copies[-1]._advance()
            if copies[-1] in self.copies:
                return False
            copies.pop()
        return True

    def send(self, lease: Any, buffer: Buffer, dest: int, tag: int, place: str) -> None:
        size = buffer.nbytes + MPI.BSEND_OVERHEAD
        if self.used + size > self.capacity:
            for copy in list(self.copies):
                copy._advance()
        if self.used + size > self.capacity:
            raise Error(
                MPI.ERR_BUFFER,
                f"a buffered send needs {size} bytes, with MPI.BSEND_OVERHEAD, but "
                f"{self.capacity - self.used} of the attached {self.capacity} are free: {HOW_TO_ATTACH}",
            )
        with packed(buffer).portable() as spec:
            native = MPI.Comm.Isend(lease.comm, spec, dest, tag)
        if not native.Test():
            description = describe_message("a buffered send", dest, tag, place)
            # It holds the lease, as MPICH 3.4 crashes if the communicator is freed before it has left.
            copy = NativeOperation(native, description, lease, partial(self._give_back, size))
            copy.is_owed, self.copies[copy] = lease.is_local, lease.comm
            self.used += size
            copy.Free()

    def _give_back(self, size: int, copy: NativeOperation) -> None:
        self.used -= size
        del self.copies[copy]


def packed(buffer: Buffer) -> Buffer:
    """A copy on the host, which the same receives match."""
    datatype = buffer.datatype
    copy = np.empty(buffer.nbytes, np.uint8)
    if copy.size and buffer.on_host and datatype.is_predefined and datatype.size == datatype.extent:
        copy[:] = np.frombuffer(buffer.memory, np.uint8, copy.size)
        return Buffer(copy, buffer.count, datatype)
    # A message to oneself packs any type from any memory, also past the 2**31 bytes of MPI_Pack.
    flat = Buffer(copy, copy.size, MPI.PACKED)
    with buffer.portable() as source, flat.portable() as target, on_private_self() as alone:
        alone.Sendrecv(source, 0, 0, target, 0, 0)
    return flat


_process_pool = Pool()


def pool_of(comm: MPI.Comm) -> Pool:
    """The same for every wrapper of one communicator. A duplicate gets its own."""
    require_comm(comm)
    return attached(comm, Pool)


def bsend(lease: Any, pool: Pool, buffer: Buffer, dest: int, tag: int, place: str) -> None:
    """Use the communicator's buffer, else its session's, else the process's: ours, and then MPI's."""
    if dest == MPI.PROC_NULL:
        return
    if pool.attached is not None:
        return pool.send(lease, buffer, dest, tag, place)
    if _process_pool.attached is None:
        return native_bsend(lease.comm, buffer, dest, tag)
    if _SESSIONS_HAVE_BUFFERS and world.session:  # only a send can tell if this one has
        try:
            return native_bsend(lease.comm, buffer, dest, tag)
        except Error as error:
            if error.Get_error_class() != MPI.ERR_BUFFER:
                raise
    _process_pool.send(lease, buffer, dest, tag, place)


def deliver_copies(comm: MPI.Comm, operation: str) -> None:
    """Wait for the buffered messages of `comm` alone."""
    for pool in pool_of(comm), _process_pool:
        pool.drain(operation, only=comm)


def bsend_init(comm: Any, buffer: Buffer, dest: int, tag: int) -> Prequest:
    """Each start copies the data, and is then complete."""
    own = buffer.with_own_datatype()
    start = partial(bsend, comm._lend(), pool_of(comm), own, dest, tag, comm._place)
    request = PersistentMessage("Bsend_init", comm, dest, tag, start)
    request._frees.append(on_drop(request, partial(free, own.datatype)))
    return request


def Attach_buffer(buf: Any) -> None:
    """Give buffered sends room, on every communicator that has none of its own. Local.

    Parameters
    ----------
    buf : buffer
        A writable buffer, whose size is the limit, or `MPI.BUFFER_AUTOMATIC` for no limit.

    Examples
    --------
    >>> comm = mw.Comm(MPI.COMM_WORLD)
    >>> mw.Attach_buffer(bytearray(1000 + MPI.BSEND_OVERHEAD))
    >>> comm.bsend("hello", dest=comm.rank)
    >>> comm.recv(source=comm.rank)
    'hello'
    >>> room = mw.Detach_buffer()
    """
    _process_pool.attach(buf)


def Detach_buffer() -> Any:
    """Wait until the process's buffer is empty, and detach it. Local.

    Returns
    -------
    buffer or None
        What was attached; None if there is none.

    Examples
    --------
    >>> mw.Attach_buffer(room := bytearray(1000))
    >>> mw.Detach_buffer() is room
    True
    """
    return _process_pool.detach()


def Flush_buffer() -> None:
    """Wait until the messages now in the process's buffer have left it. Local.

    Examples
    --------
    >>> mw.Attach_buffer(MPI.BUFFER_AUTOMATIC)
    >>> mw.Flush_buffer()  # the buffer stays attached
    >>> room = mw.Detach_buffer()
    """
    _process_pool.flush()


def Iflush_buffer() -> Request:
    """`Flush_buffer` as a request. Local.

    Returns
    -------
    Request
        It is complete when the messages now in the buffer have left it.

    Examples
    --------
    >>> mw.Attach_buffer(MPI.BUFFER_AUTOMATIC)
    >>> mw.Iflush_buffer().Wait()
    True
    >>> room = mw.Detach_buffer()
    """
    return _process_pool.iflush()

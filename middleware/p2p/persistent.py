"""Persistent sends and receives. MPI's own persistent requests carry them, so any peer matches them."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from mpi4py import MPI

from ..kernels import _core
from ..runtime.errors import Error
from ..runtime.failures import is_pending
from ..runtime.lifetime import on_drop
from ..runtime.request import Prequest
from ..runtime.statuses import clear_status, copy_status
from ..runtime.vendor import IS_OPEN_MPI
from .buffers import Buffer
from .envelope import checked_message, describe_message

Init = Callable[[Any, Any, int, int], Any]

LARGEST_SILENT_CUT = 1024  # Open MPI's eager limit from a rank to itself


class PersistentMessage(Prequest):
    """What all modes share. By itself, a request to or from `PROC_NULL`, which MPICH gets wrong."""

    def __init__(self, operation: str, comm: Any, peer: int, tag: int) -> None:
        self._envelope = operation, peer, tag, comm._place
        self._open(persistent=True, driven=False)

    def _report(self, status: MPI.Status | None) -> None:
        if status is not None:
            clear_status(status)
            if self._envelope[1] == MPI.PROC_NULL:
                status.source = MPI.PROC_NULL

    def _cancel(self) -> None:
        if not self._advance():
            message = f"Cancel of a send ({self}): no MPI does that reliably; have the peer receive it"
            raise Error(MPI.ERR_UNSUPPORTED_OPERATION, message)

    def _describe(self) -> str:
        return describe_message(*self._envelope)


class NativeMessage(_core.Native, PersistentMessage):
    """A send in standard, synchronous or ready mode, and the base of a receive."""

    _status: MPI.Status | None = None

    def __init__(self, init: Init, comm: Any, buffer: Buffer, peer: int, tag: int) -> None:
        with buffer.portable() as spec:
            self._native = init(comm, spec, peer, tag)
        self._free_native = on_drop(self, self._native.free)
        self._attach(self._native.Start, self._native.Test, self._status)
        super().__init__(init.__name__, comm, peer, tag)

    def _release(self) -> None:
        self._free_native()
        self._attach(None, bool, None)
        del self._native


class Receive(NativeMessage):
    _status: MPI.Status

    def __init__(self, comm: Any, buffer: Buffer, source: int, tag: int) -> None:
        self._status = MPI.Status()
        super().__init__(MPI.Comm.Recv_init, comm, buffer, source, tag)

    def _report(self, status: MPI.Status | None) -> None:
        if status is not None:
            copy_status(self._status, status)

    def _cancel(self) -> None:
        try:
            if not self._advance():
                self._native.Cancel()
        except MPI.Exception:
            if not self._advance():  # else another thread's wait saw it arrive just now
                raise

    def _outlasts_error(self) -> bool:
        return is_pending(self._error)

    def _abandon(self) -> None:
        if self:  # a freed one may have a sender that counts on it
            with suppress(MPI.Exception):
                self._cancel()
                self._advance()


class GuardedReceive(Receive):
    """Open MPI cuts off a rank's overlong message to itself in silence, or writes it past the buffer.

    Neither happens to a receive with room for one more byte, elsewhere in memory.
    """

    def __init__(self, comm: Any, buffer: Buffer, source: int, tag: int) -> None:
        self._memory = buffer.memory, bytearray(2)
        data, spare = map(MPI.Get_address, self._memory)
        with buffer.portable() as (_, count, datatype):
            both = MPI.Datatype.Create_struct([count, 1], [data, spare + 1], [datatype, MPI.BYTE]).Commit()
        try:
            super().__init__(comm, Buffer(MPI.BOTTOM, 1, both), source, tag)
        finally:
            both.Free()
        self._attach(self._native.Start, partial(_test_fit, self._native.Test, buffer.nbytes), self._status)

    def _release(self) -> None:
        super()._release()
        del self._memory


def _test_fit(test: Callable[[MPI.Status], bool], capacity: int, status: MPI.Status) -> bool:
    over = test(status)
    if over and not status.Is_cancelled() and status.Get_elements(MPI.BYTE) > capacity:
        message = f"message truncated: rank {status.source} sent more than the {capacity} bytes of the buffer"
        raise Error(MPI.ERR_TRUNCATE, message)
    return over


def send_init(init: Init, comm: Any, buf: Any, dest: int, tag: int) -> Prequest:
    buffer, dest, tag = checked_message(comm, buf, dest, tag, receive=False)
    if dest == MPI.PROC_NULL:
        return PersistentMessage(init.__name__, comm, dest, tag)
    return NativeMessage(init, comm, buffer, dest, tag)


def recv_init(comm: Any, buf: Any, source: int, tag: int) -> Prequest:
    buffer, source, tag = checked_message(comm, buf, source, tag, receive=True)
    if source == MPI.PROC_NULL:
        return PersistentMessage("Recv_init", comm, source, tag)
    small = buffer.nbytes <= LARGEST_SILENT_CUT
    if IS_OPEN_MPI and buffer.on_host and (source == comm.rank or (source == MPI.ANY_SOURCE and small)):
        return GuardedReceive(comm, buffer, source, tag)
    return Receive(comm, buffer, source, tag)

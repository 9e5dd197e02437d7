"""Persistent sends and receives. MPI's own persistent requests carry them, so any peer matches them."""

import weakref
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from mpi4py import MPI

from ..binding import _core
from ..compat.vendor import IS_OPEN_MPI
from ..requests.errors import Error
from ..requests.failures import is_pending
from ..requests.lifetime import on_drop
from ..requests.polling import IDLE, Mode, attempt, test_native
from ..requests.request import Prequest
from ..requests.settings import settings
from ..requests.statuses import clear_status, copy_status
from .buffers import Buffer
from .envelope import checked_message, describe_message, refuse_to_cancel_send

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
            refuse_to_cancel_send(self)

    def _describe(self) -> str:
        return describe_message(*self._envelope)


class NativeMessage(_core.Native, PersistentMessage):
    """A send in standard, synchronous or ready mode, and the base of a receive."""

    _status: MPI.Status | None = None

    def __init__(self, init: Init, comm: Any, buffer: Buffer, peer: int, tag: int) -> None:
        with buffer.portable() as spec:
            self._native = init(comm, spec, peer, tag)
        self._free_native = on_drop(self, self._native.free)
        self._nbytes = buffer.nbytes
        self._attach_native()
        super().__init__(init.__name__, comm, peer, tag)

    def _attach_native(self) -> None:
        status = 0 if self._status is None else MPI._addressof(self._status)
        addresses = MPI._addressof(self._native), status
        self._attach(self._native.Start, self._native.Test, self._status, addresses)

    def _lend_native(self) -> MPI.Request:
        self._lend()
        native: MPI.Request = self._native
        return native

    def _join_round(self) -> None:
        """Become active if someone has started the request through its handle."""
        with suppress(MPI.Exception):  # the test raises it again
            if attempt(self._native, None, Mode.PEEK) is IDLE:
                return
        self._attach_test(start=None)
        self._start()
        self._attach_test(self._native.Start)
        self._advance()

    def _attach_test(self, start: Callable[[], object] | None) -> None:
        self._attach(start, partial(type(self)._test, weakref.proxy(self)), self._status)

    def _test(self, status: Any) -> bool:
        return test_native(self._native, status)

    def _release(self) -> None:
        self._free_native()
        self._attach(None, bool, None)
        del self._native


class Receive(NativeMessage):
    _status: MPI.Status

    def __init__(self, comm: Any, buffer: Buffer, source: int, tag: int) -> None:
        self._status = MPI.Status()
        self._arguments: tuple[Any, ...] = comm, buffer, source, tag
        super().__init__(MPI.Comm.Recv_init, comm, buffer, source, tag)

    def _renew(self, comm: Any, buffer: Buffer, source: int, tag: int) -> None:
        with buffer.portable() as spec:
            self._native = MPI.Comm.Recv_init(comm, spec, source, tag)
        self._free_native = on_drop(self, self._native.free)
        self._attach_native()

    def _release(self) -> None:
        self._arguments = ()
        super()._release()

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
        if not self._native:  # Open MPI 4 frees a persistent request that fails
            self._renew(*self._arguments)
        return is_pending(self._error)

    def _abandon(self) -> None:
        if self:  # a freed one may have a sender that counts on it
            with suppress(MPI.Exception):
                self._cancel()
                self._advance()


class GuardedReceive(Receive):
    """Open MPI writes an overlong message past a contiguous buffer, or cuts off one to itself in silence.

    Neither happens to a receive with room for two more bytes, elsewhere in memory. That is slower, so
    unless `always`, it serves only until a message has fitted: ranks that disagree usually do so at once.
    """

    def __init__(self, comm: Any, buffer: Buffer, source: int, tag: int, always: bool) -> None:
        super().__init__(comm, buffer, source, tag)
        self._plain, self._always = self._native, always
        self._spare = bytearray(4)
        self._renew(comm, buffer, source, tag)

    def _renew(self, comm: Any, buffer: Buffer, source: int, tag: int) -> None:
        if not self._plain:
            super()._renew(comm, buffer, source, tag)
            self._plain = self._native
        data, spare = MPI.Get_address(buffer.memory), MPI.Get_address(self._spare)
        with buffer.portable() as (_, count, datatype):
            places, types = [data, spare + 1, spare + 3], [datatype, MPI.BYTE, MPI.BYTE]
            gapped = MPI.Datatype.Create_struct([count, 1, 1], places, types).Commit()
        try:
            self._native = MPI.Comm.Recv_init(comm, (MPI.BOTTOM, 1, gapped), source, tag)
        finally:
            gapped.Free()
        self._free_guarded = on_drop(self, self._native.free)
        self._attach_test(self._native.Start)

    def _test(self, status: MPI.Status) -> bool:
        over = test_native(self._native, status)
        if not over or status.Is_cancelled():
            return over
        if status.Get_elements(MPI.BYTE) > self._nbytes:
            message = f"rank {status.source} sent more than the {self._nbytes} bytes of the buffer"
            raise Error(MPI.ERR_TRUNCATE, f"message truncated: {message}")
        if not self._always:
            self._native = self._plain
            self._attach_native()
        return True

    def _lend_native(self) -> MPI.Request:
        self._always = True  # or the handle would change
        return super()._lend_native()

    def _release(self) -> None:
        self._free_guarded()
        super()._release()
        del self._plain


def send_init(init: Init, comm: Any, buf: Any, dest: int, tag: int) -> Prequest:
    buffer, dest, tag = checked_message(comm, buf, dest, tag, receive=False)
    if dest == MPI.PROC_NULL:
        return PersistentMessage(init.__name__, comm, dest, tag)
    return NativeMessage(init, comm, buffer, dest, tag)


def recv_init(comm: Any, buf: Any, source: int, tag: int) -> Prequest:
    buffer, source, tag = checked_message(comm, buf, source, tag, receive=True)
    if source == MPI.PROC_NULL:
        return PersistentMessage("Recv_init", comm, source, tag)
    if not (IS_OPEN_MPI and buffer.on_host):
        return Receive(comm, buffer, source, tag)
    may_be_cut = source == comm.rank or (source == MPI.ANY_SOURCE and buffer.nbytes <= LARGEST_SILENT_CUT)
    return GuardedReceive(comm, buffer, source, tag, always=may_be_cut or settings().check)

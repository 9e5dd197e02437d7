"""Persistent sends and receives. MPI's own persistent requests carry them, so any peer matches them."""

import weakref
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from mpi4py import MPI

from ..binding import _core
from ..compat.handles import address_of
from ..compat.overlong_messages import LARGEST_SILENT_CUT, guarded_recv_init
from ..compat.vendor import IS_OPEN_MPI
from ..compat.world import free
from ..requests.failures import is_pending
from ..requests.polling import IDLE, Mode, attempt, test_native
from ..requests.request import Prequest
from ..requests.settings import settings
from ..requests.shutdown import on_drop
from ..requests.statuses import clear_status, copy_status
from .buffers import Buffer
from .envelope import checked_message, describe_message, refuse_to_cancel_send, require_fit

Init = Callable[[Any, Any, int, int], Any]


class PersistentMessage(_core.Native, Prequest):
    """A send in any mode, and the base of a receive.

    Unless it is given an MPI request to `_use`, a round is only a call of `start`. That serves a buffered
    send, and a request to or from `PROC_NULL`, which MPICH gets wrong.
    """

    _native: Any = None
    _status: MPI.Status | None = None
    _most_bytes = -1

    def __init__(
        self, operation: str, comm: Any, peer: int, tag: int, start: Callable[[], object] | None = None
    ) -> None:
        self._envelope = operation, peer, tag, comm._place
        self._frees: list[Callable[[], object]] = []
        self._attach(start, lambda _: True, None)
        self._open(persistent=True, driven=False)

    def _make(self, init: Init, comm: Any, buffer: Buffer, peer: int, tag: int) -> MPI.Prequest:
        with buffer.portable() as spec:
            native: MPI.Prequest = init(comm, spec, peer, tag)
        self._frees.append(on_drop(self, partial(free, native)))
        return native

    def _use(self, native: MPI.Prequest) -> None:
        self._native = native
        addresses = address_of(native), 0 if self._status is None else address_of(self._status)
        self._attach(native.Start, native.Test, self._status, addresses, self._most_bytes)

    def _lend_native(self) -> Any:
        if self._native is not None:
            self._lend()
        return self._native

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
        while self._frees:
            self._frees.pop()()
        self._attach(None, bool, None)
        self._native = None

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


class PersistentReceive(PersistentMessage):
    """On Open MPI, a slower request guards against overlong messages, but only until a message has fitted:
    ranks that disagree usually do so at once. Both are made now, as the communicator may be freed by then.
    """

    _status: MPI.Status

    def __init__(self, comm: Any, buffer: Buffer, source: int, tag: int) -> None:
        self._status, self._nbytes = MPI.Status(), buffer.nbytes
        self._most_bytes = self._nbytes if source == MPI.ANY_SOURCE else -1
        self._arguments: tuple[Any, ...] = comm, buffer, source, tag
        may_be_cut = source == comm.rank or (source == MPI.ANY_SOURCE and self._nbytes <= LARGEST_SILENT_CUT)
        self._keeps_guard = (may_be_cut and comm.Is_intra()) or settings().check
        super().__init__("Recv_init", comm, source, tag)
        self._plain = self._make(MPI.Comm.Recv_init, *self._arguments)
        self._use(self._plain)
        self._guard()

    def _guard(self) -> None:
        if IS_OPEN_MPI and self._arguments[1].on_host:
            self._native = self._make(guarded_recv_init, *self._arguments)
            self._attach_test(self._native.Start)

    def _test(self, status: MPI.Status) -> bool:
        if not test_native(self._native, status):
            return False
        self._require_fit()
        if not (self._keeps_guard or status.Is_cancelled() or self._native is self._plain):
            self._use(self._plain)
        return True

    def _require_fit(self) -> None:
        require_fit(self._status, self._nbytes)

    def _lend_native(self) -> Any:
        self._keeps_guard = True  # or the handle would change
        return super()._lend_native()

    def _release(self) -> None:
        super()._release()
        del self._arguments, self._plain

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
            self._plain = self._plain or self._make(MPI.Comm.Recv_init, *self._arguments)
            self._use(self._plain)
            self._guard()
        return is_pending(self._error)

    def _abandon(self) -> None:
        if self:  # a freed one may have a sender that counts on it
            with suppress(MPI.Exception):
                self._cancel()
                self._advance()


def send_init(init: Init, comm: Any, buf: Any, dest: int, tag: int) -> Prequest:
    buffer, dest, tag = checked_message(comm, buf, dest, tag, receive=False)
    request = PersistentMessage(init.__name__, comm, dest, tag)
    if dest != MPI.PROC_NULL:
        request._use(request._make(init, comm, buffer, dest, tag))
    return request


def recv_init(comm: Any, buf: Any, source: int, tag: int) -> Prequest:
    buffer, source, tag = checked_message(comm, buf, source, tag, receive=True)
    if source == MPI.PROC_NULL:
        return PersistentMessage("Recv_init", comm, source, tag)
    return PersistentReceive(comm, buffer, source, tag)

"""The request classes that every operation of ours derives from."""

from collections.abc import Callable, Generator, Iterable, Sequence
from functools import partial
from typing import Any, NoReturn, Self

from mpi4py import MPI

from ..binding import _core
from .errors import Error, callback_error
from .event_loop import until_complete
from .lifetime import require_mpi
from .list_calls import ListCalls
from .polling import Mode, test_one
from .statuses import clear_status


class Request(_core.Request, ListCalls):
    """An operation in flight, with the methods of `MPI.Request`. All are local.

    It is no subclass of `MPI.Request`, whose list calls would take it for complete.

    As in mpi4py's class, `Request()` is a null request, and `Request(request)` is a second name for one.

    Examples
    --------
    >>> comm = mw.Comm(MPI.COMM_WORLD)
    >>> mw.Request.Waitall([comm.Ibarrier(), MPI.COMM_WORLD.Ibarrier()])
    True
    """

    _native_class: type[MPI.Request] = MPI.Request
    _original: Any = None
    """The request that this one is a second name for, if `Request(other)` made it."""

    def Get_status(self, status: MPI.Status | None = None) -> bool:
        """Answer as `Test` does, but leave the request active. Local.

        The parameters are as in mpi4py's method.
        """
        return test_one(self, "Get_status", status, Mode.PEEK)[0]

    def Cancel(self) -> None:
        """Ask to cancel the current round. Still wait for it: its status tells the result. Local."""
        require_mpi("Cancel")
        if self._is_null:
            self._refuse("Cancel")
        if not self._is_active:
            raise Error(MPI.ERR_REQUEST, "Cancel on an inactive request: only a started one can be cancelled")
        self._cancel()

    def wait(self, status: MPI.Status | None = None) -> Any:
        """As `Wait`, and return the request's object, if it has one. Local.

        The parameters are as in mpi4py's method.
        """
        active = self._is_active
        self.Wait(status)
        return self._value if active else None

    def test(self, status: MPI.Status | None = None) -> tuple[bool, Any]:
        """As `Test`, and also return the request's object, or None. Local.

        The parameters are as in mpi4py's method.
        """
        active = self._is_active
        over = self.Test(status)
        return over, self._value if active and over else None

    def get_status(self, status: MPI.Status | None = None) -> bool:
        """The same as `Get_status`. Local.

        The parameters are as in mpi4py's method.
        """
        return self.Get_status(status)

    def cancel(self) -> None:
        """The same as `Cancel`. Local."""
        self.Cancel()

    def free(self) -> None:
        """Call `Free`, unless the request is null or MPI has ended. Local."""
        if self and not _core.engine.closed:
            self.Free()

    def add_done_callback(self, callback: Callable[[Self], object]) -> None:
        """Call `callback(request)` once, when this round is complete; if inactive, the next. Local.

        It runs inside some test or wait of ours, or at once if the request is complete or null.

        Parameters
        ----------
        callback : callable
            Takes the request. Its result is ignored.

        Examples
        --------
        >>> log = []
        >>> request = mw.when_all([MPI.COMM_WORLD.Ibarrier()])
        >>> request.add_done_callback(log.append)
        >>> request.Wait()
        True
        >>> len(log)
        1
        """
        if not callable(callback):
            raise TypeError(f"callback={callback!r}: pass a function that takes the request")
        require_mpi("add_done_callback")
        if isinstance(self._original, Request):
            self._original.add_done_callback(lambda _: callback(self))
        elif self._original:
            raise TypeError("add_done_callback on a request of mpi4py's: wrap it with when_all([request])")
        elif self:
            self._listen(partial(_call_back, callback))
        else:
            _call_back(callback, self)

    @property
    def handle(self) -> int:
        """The handle of the MPI request that carries this one, if there is such a request."""
        return self._as_native("handle").handle

    def py2f(self) -> int:
        """`handle`, for Fortran. Local."""
        require_mpi("py2f")
        return self._as_native("py2f").py2f()

    def toint(self) -> int:
        """`handle`, as MPI 5 serializes it. Local."""
        require_mpi("toint")
        return self._as_native("toint").toint()

    @classmethod
    def fromhandle(cls, handle: int) -> MPI.Request:
        """mpi4py's request for a `handle`. Local.

        The parameters are as in mpi4py's method.
        """
        return cls._native_class.fromhandle(handle)

    @classmethod
    def f2py(cls, arg: int) -> MPI.Request:
        """mpi4py's request for a result of `py2f`. Local.

        The parameters are as in mpi4py's method.
        """
        require_mpi("f2py")
        return cls._native_class.f2py(arg)

    @classmethod
    def fromint(cls, arg: int, /) -> MPI.Request:
        """mpi4py's request for a result of `toint`. Local.

        The parameters are as in mpi4py's method.
        """
        require_mpi("fromint")
        return cls._native_class.fromint(arg)

    def _as_native(self, action: str) -> MPI.Request:
        original = original_of(self)
        if isinstance(original, MPI.Request):
            return original
        if (native := original._lend_native() if original else MPI.REQUEST_NULL) is None:
            message = f"{action} of a request that MPI does not know ({self}): complete it from Python"
            raise NoHandleError(MPI.ERR_REQUEST, message)
        return native

    def __reduce__(self) -> tuple[type, tuple[()]]:
        if self:
            raise ValueError(f"cannot serialize a request that is not null ({self})")
        return self._native_class, ()

    def __await__(self) -> Generator[Any, None, Any]:
        return until_complete(self).__await__()

    def __str__(self) -> str:
        return self._describe()

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Request | MPI.Request):
            return NotImplemented
        return original_of(other) is original_of(self) or (not self and not other)

    __hash__ = object.__hash__

    # The state machine calls these hooks. An Exception from one between `_poll` and `_release` ends the
    # round and is raised by the wait; one from `_begin` leaves the request inactive.

    def _begin(self) -> None:
        """Start a round, without waiting for any other rank."""

    def _poll(self) -> bool:
        """Advance without blocking, and say whether the operation is over."""
        return True

    def _finish(self) -> None:
        """Work that must wait until this very request is tested or waited for."""

    def _report(self, status: MPI.Status | None) -> None:
        """Describe the finished operation; `Get_status` may ask many times.

        Only a request that is not persistent is given None.
        """
        if status is not None:
            clear_status(status)

    _consumed: Any = None
    """A subclass may define `_consumed(self, status)`, which runs once whichever call ends a round.

    The status is filled in even if the caller passed none, and `_error` is what the call will raise.
    """

    def _release(self) -> None:
        """Let go of buffers and handles: the request has become null, and its operation is over."""

    _is_a_step = False
    """Of another request, which speaks for it in lists of what is pending."""

    _value: Any = None
    """What `wait` returns. Set it no later than in `_finish`."""

    def _cancel(self) -> None:
        raise Error(MPI.ERR_REQUEST, f"Cancel on a request that cannot be cancelled ({self}): Wait for it")

    def _lend_native(self) -> MPI.Request | None:
        """The MPI request that carries every round from now on, if there is one."""
        return None

    def _check_stall(self, seconds: float) -> None:
        """Some wait has lasted `seconds` with this request in flight: raise if it is known to be doomed."""

    def _check_peers(self) -> None:
        """A wait that needs this request stands still: raise if a rank that it needs has exited."""

    def _outlasts_error(self) -> bool:
        """Whether the round goes on after its `_error` has been raised."""
        return False

    def _abandon(self) -> None:
        """MPI is about to end with this request in flight."""

    def _describe(self) -> str:
        """The operation and whom it awaits, such as "reflect of ... waiting for rank 1".

        Any thread may ask, so it must not call MPI.
        """
        return "request"

    def _parts(self) -> Iterable["Request"]:
        """The requests that a wait for this one comes to."""
        return (self,)

    def _report_nothing(self, status: MPI.Status) -> None:
        clear_status(status)

    def _refuse(self, action: str) -> NoReturn:
        require_mpi(action)
        if self._is_null:
            raise Error(MPI.ERR_REQUEST, f"{action} on a request that is null or freed: make a new one")
        raise Error(MPI.ERR_REQUEST, f"{action} on an active request ({self}): Wait for it first")


class NoHandleError(Error, AttributeError):
    """`hasattr(request, "handle")` must not raise."""


def original_of(request: Any) -> Any:
    original = request._original if isinstance(request, Request) else None
    return request if original is None else original


def _call_back(callback: Callable[[Any], object], request: Request) -> None:
    try:
        callback(request)
    except Exception as error:
        raise callback_error("a completion callback", error) from error


class Prequest(Request):
    """A persistent request, with the methods of `MPI.Prequest`. All are local.

    As in mpi4py's class, `Prequest()` is a null request, and `Prequest(request)` is a second name for one.
    The end of a `with` block frees it.

    Examples
    --------
    >>> comm, data = mw.Comm(MPI.COMM_WORLD), np.zeros(4)
    >>> with comm.Send_init(np.ones(4), comm.rank) as send, comm.Recv_init(data, comm.rank) as receive:
    ...     mw.Prequest.Startall([receive, send])
    ...     mw.Request.Waitall([receive, send])
    True
    """

    _native_class = MPI.Prequest

    Start = _core.Request._start
    """`Start()` begins one round. Local."""

    @staticmethod
    def Startall(requests: Iterable["Prequest | MPI.Prequest"]) -> None:
        """Start our requests and mpi4py's, in the order of the list. Local.

        The parameters are as in mpi4py's method.
        """
        if not _core.is_running():
            require_mpi("Startall")
        _core.start_all(requests)

    def Pready(self, partition: int) -> None:
        """Mark a partition of a started partitioned send as ready. Local.

        The parameters are as in mpi4py's method.
        """
        _refuse_partitions("Pready", "Psend_init")

    def Pready_range(self, partition_low: int, partition_high: int) -> None:
        """`Pready` for a range of partitions, both ends included. Local.

        The parameters are as in mpi4py's method.
        """
        _refuse_partitions("Pready_range", "Psend_init")

    def Pready_list(self, partitions: Sequence[int]) -> None:
        """`Pready` for each of `partitions`. Local.

        The parameters are as in mpi4py's method.
        """
        _refuse_partitions("Pready_list", "Psend_init")

    def Parrived(self, partition: int) -> bool:
        """Whether a partition of a partitioned receive may be read. True for a null request. Local.

        The parameters are as in mpi4py's method.
        """
        require_mpi("Parrived")
        if self:
            _refuse_partitions("Parrived", "Precv_init")
        return True

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.free()


def _refuse_partitions(action: str, maker: str) -> NoReturn:
    require_mpi(action)
    raise Error(MPI.ERR_REQUEST, f"{action} needs a request from {maker}")

"""Generalized requests: operations of the user's own that are waited for like messages."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from functools import lru_cache
from types import FunctionType
from typing import Any, Literal, Self

from mpi4py import MPI

from .errors import CallbackError, Error, callback_error
from .lifetime import require_mpi
from .request import Request
from .statuses import clear_status
from .wait_functions import sleep_through, sleepers

Callback = Callable[..., object]


class Grequest(Request):
    """A request that the program completes itself, with the methods of `MPI.Grequest`. All are local.

    A subclass is a request class: its methods `query_fn(self, status)`, `free_fn(self)`,
    `cancel_fn(self, completed)` and `poll_fn(self)`, and its class or static method
    `wait_fn(requests, timeout)`, stand in for those arguments of `Start`.

    As in mpi4py's class, `Grequest()` is a null request, and `Grequest(request)` is a second name for one.

    Examples
    --------
    >>> class Echo(mw.Grequest):
    ...     def __init__(self, word):
    ...         self.word = word
    ...     def poll_fn(self):
    ...         self.complete(self.word)
    >>> Echo.Start(word="hello").wait()
    'hello'
    """

    _native_class = MPI.Grequest
    _started = _completed = False
    _failure: CallbackError | None = None
    _query_failure: CallbackError | None = None
    _query_fn: Callback | None = None
    _free_fn: Callback | None = None
    _cancel_fn: Callback | None = None
    _poll_fn: Callback | None = None
    _wait_fn: Callback | None = None
    _batch_key: object = None
    _awaits: object = "a call of Complete"

    @classmethod
    def Start(
        cls,
        query_fn: Callback | None = None,
        free_fn: Callback | None = None,
        cancel_fn: Callback | None = None,
        args: Sequence[Any] | None = None,
        kwargs: Mapping[str, Any] | None = None,
        poll_fn: Callable[[Any], object] | None = None,
        wait_fn: Callable[[list[Any], float], object] | None = None,
        **state: Any,
    ) -> Self:
        """Make an active request. Local.

        Parameters
        ----------
        query_fn : callable, optional
            `query_fn(status)` fills in the status, in the wait, test or `Get_status` that succeeds.
        free_fn : callable, optional
            `free_fn()` runs once: after `query_fn`, or at the later of `Free` and `Complete`.
        cancel_fn : callable, optional
            `cancel_fn(completed)` runs in `Cancel`.
        args : sequence, optional
            Further arguments for those three, as in mpi4py.
        kwargs : mapping, optional
            Keywords for those three, as in mpi4py.
        poll_fn : callable, optional
            Every test and wait calls `poll_fn(request)`, which calls `Complete` if it is done.
        wait_fn : callable, optional
            A wait calls `wait_fn(requests, timeout)` with all its requests that share it. It may block for
            `timeout` seconds, and calls `Complete` on what is done.
        **state : Any
            Keywords for the constructor of a subclass.

        Returns
        -------
        Grequest
            The request, an instance of this class.

        Examples
        --------
        >>> request = mw.Grequest.Start(poll_fn=lambda request: request.complete(42))
        >>> request.wait()
        42
        """
        require_mpi("Grequest.Start")
        request = cls(**state)
        query = request._choose("query_fn", query_fn)
        free = request._choose("free_fn", free_fn)
        cancel = request._choose("cancel_fn", cancel_fn)
        if args is not None or kwargs is not None:
            query, free, cancel = [_with_extras(each, args, kwargs) for each in (query, free, cancel)]
        request._query_fn, request._free_fn, request._cancel_fn = query, free, cancel
        if poll := request._choose("poll_fn", poll_fn, takes=1):
            request._poll_fn = poll
        if wait := request._choose("wait_fn", wait_fn, takes=2):
            request._wait_fn, request._batch_key = wait, wait_fn or cls
            sleepers.add(request)
        request._started = True
        request._open(persistent=False, driven=poll is not None)
        request._start()
        return request

    @staticmethod
    def from_future(future: Future[Any]) -> "Grequest":
        """A request that is complete when `future` is done. Local.

        `wait` returns its result. `Cancel` tries to cancel it, and the status says whether that worked.

        Parameters
        ----------
        future : concurrent.futures.Future
            The work to wait for. Its exception reaches the waiter as the `__cause__` of an `MPI.Exception`.

        Returns
        -------
        Grequest
            An active request.

        Examples
        --------
        >>> from concurrent.futures import ThreadPoolExecutor
        >>> with ThreadPoolExecutor() as pool:
        ...     mw.Grequest.from_future(pool.submit(sum, range(10))).wait()
        45
        """
        if not isinstance(future, Future):
            raise TypeError(f"future={future!r}: pass a concurrent.futures.Future")
        request = Grequest.Start(
            lambda status: status.Set_cancelled(future.cancelled()), cancel_fn=lambda _: future.cancel()
        )
        request._awaits = future
        future.add_done_callback(request._take_result)
        return request

    def Complete(self) -> None:
        """Say that the operation is done. Any thread may call it, also after `Free`. Local."""
        self.complete(None)

    def complete(self, obj: Any = None) -> None:
        """As `Complete`, and make `obj` the result of `wait`. Local.

        The parameters are as in mpi4py's method.
        """
        require_mpi("Complete")
        if not self._started or self._completed:
            reason = "twice on one request" if self._started else "on a null request"
            raise Error(MPI.ERR_REQUEST, f"Complete {reason}: call it once for each Grequest.Start")
        self._value, self._completed = obj, True
        if sleepers:
            sleepers.discard(self)
        if self._is_null:
            self._call_free()

    def Wait(self, status: Any = None) -> Literal[True]:
        """Wait until the operation is complete. Local.

        The parameters are as in mpi4py's method.
        """
        if sleepers and self in sleepers and self:
            require_mpi("Wait")
            sleep_through("Wait", [self])
        return super().Wait(status)

    def _choose(self, name: str, given: Callback | None, takes: int = 0) -> Callback | None:
        """The argument, or else the class's method. A plain function may leave out `self`."""
        if callable(given):
            return given
        if given is None and takes and hasattr(type(self), name):  # the static look-up is slow
            function = inspect.getattr_static(type(self), name, None)
            if isinstance(function, FunctionType) and _parameter_count(function) == takes:
                return function
        chosen = getattr(self, name, None) if given is None else given
        if chosen is not None and not callable(chosen):
            raise TypeError(f"{name}={chosen!r}: pass a function or None")
        return chosen

    def _fail(self, failure: CallbackError) -> None:
        if self._failure is None:
            self._failure = failure
        sleepers.discard(self)

    def _sleep(self, batch: list["Grequest"], timeout: float) -> None:
        try:
            _call("wait_fn", self._wait_fn, list(batch), timeout)
        except CallbackError as failure:
            for request in [request for request in batch if not request._completed] or batch:
                request._fail(failure)

    def _poll(self) -> bool:
        if not self._completed and self._failure is None:
            try:
                _call("poll_fn", self._poll_fn, self)
            except CallbackError as failure:
                self._fail(failure)
        if self._failure is not None:
            raise self._failure
        return self._completed

    def _report(self, status: MPI.Status | None) -> None:
        if status is not None:
            clear_status(status)
        if self._query_fn is None or self._failure is not None:
            return
        status = MPI.Status() if status is None else status
        try:
            _call("query_fn", self._query_fn, status)
        except CallbackError as failure:
            if self._is_active:
                raise
            self._query_failure = failure  # the standard puts an error of free_fn first
        status.error = MPI.SUCCESS
        if self._cancel_fn is None:
            status.Set_cancelled(False)

    def _release(self) -> None:
        self._query_fn = self._cancel_fn = self._poll_fn = self._wait_fn = self._batch_key = None
        try:
            if self._query_failure is not None:
                raise self._query_failure
        finally:
            self._call_free()

    def _call_free(self) -> None:
        _call("free_fn", vars(self).pop("_free_fn", None))

    def _cancel(self) -> None:
        _call("cancel_fn", self._cancel_fn, self._completed)

    def _take_result(self, future: Future[Any]) -> None:
        if not future.cancelled():
            if (error := future.exception()) is not None:
                return self._fail(callback_error("the future", error))
            self._value = future.result()
        self._completed = True

    def _describe(self) -> str:
        return f"{type(self).__name__} waiting for {self._awaits}"


def _call(name: str, callback: Callback | None, *arguments: object) -> None:
    try:
        if callback is not None:
            callback(*arguments)
    except Exception as error:
        raise callback_error(name, error) from error


def _with_extras(
    callback: Callback | None, args: Sequence[Any] | None, kwargs: Mapping[str, Any] | None
) -> Callback | None:
    if callback is None:
        return None
    last, keywords = tuple(args or ()), {**(kwargs or {})}
    return lambda *first: callback(*first, *last, **keywords)


@lru_cache(maxsize=256)
def _parameter_count(function: Callback) -> int:
    parameters = inspect.signature(function).parameters.values()
    return sum(parameter.default is parameter.empty for parameter in parameters)

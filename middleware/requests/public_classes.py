"""`mw.Request`, `mw.Prequest` and `mw.Grequest`: the names that replace mpi4py's in a program.

That program applies them to every request, ours or mpi4py's: `isinstance(r, Request)`, `Request.Wait(r)`
and `Request(r)`. Our own requests do not derive from these classes, so that their calls stay compiled.
"""

from abc import ABCMeta
from collections.abc import Callable
from functools import partial, wraps
from typing import Any, Self

from mpi4py import MPI

from ..binding import _core
from . import generalized, request
from .diagnosis import describe
from .lifetime import require_mpi
from .tracked import Tracked, TrackedPersistent

_IN_OUR_LOOP = "Wait", "wait", "Test", "test", "Get_status", "get_status"


def _method_of(target: Any, name: str) -> Any:
    """As in mpi4py, an unbound call passes over the methods of a user's subclass, which may have made it."""
    if isinstance(target, MPI.Request):
        if name in _IN_OUR_LOOP or isinstance(target, Tracked):
            owner: type = TrackedPersistent if isinstance(target, TrackedPersistent) else Tracked
        else:
            owner = MPI.Grequest if isinstance(target, MPI.Grequest) else MPI.Prequest
        return partial(getattr(owner, name), target)
    return getattr(super(Request, target) if Request in type(target).__mro__ else target, name)


def _for_every_request(cls: type, name: str) -> Callable[..., Any]:
    derives = partial(type.__instancecheck__, cls)

    @wraps(getattr(cls, name))
    def method(self: Any, *args: Any, **kwargs: Any) -> Any:
        if derives(self) and self._original is None and _core.is_running():  # as every Grequest does
            return getattr(super(Request, self), name)(*args, **kwargs)
        if not isinstance(self, cls):
            raise TypeError(f"self={self!r}: {cls.__name__}.{name} takes a {cls.__name__}")
        if name != "free":
            require_mpi(name)
        return _method_of(request.original_of(self), name)(*args, **kwargs)

    return method


def _stands_for(native: type, ours: type) -> Callable[[Any], Any]:
    def decorate(cls: Any) -> Any:
        def covers(asked: type, other: type) -> Any:
            return (asked is cls and issubclass(other, (native, ours))) or NotImplemented

        cls.__subclasshook__ = classmethod(covers)
        cls.__doc__ = ours.__doc__
        for name, member in vars(native).items():
            if not name.startswith("_") and callable(member) and not isinstance(member, classmethod):
                setattr(cls, name, _for_every_request(cls, name))
        return cls

    return decorate


@_stands_for(MPI.Request, request.Request)
class Request(request.Request, metaclass=ABCMeta):
    def __new__(cls, *arguments: Any, **keywords: Any) -> Self:
        """As in mpi4py, a subclass copies the request that it is given without a call of `__init__`."""
        self = super().__new__(cls)
        if arguments and isinstance(arguments[0], Request):
            Request.__init__(self, arguments[0])
        return self

    def __init__(self, request: Any = None) -> None:
        """A null request, or a second name for `request`. Local."""
        if request is not None:
            self._copy(request)

    def _copy(self, other: Any) -> None:
        kind = next(kind for kind in (Prequest, Grequest, Request) if isinstance(self, kind))
        if not isinstance(other, Request) or (other and not isinstance(request.original_of(other), kind)):
            raise TypeError(f"request={other!r}: pass a {kind.__name__}, ours or mpi4py's, or None")
        self._original = request.original_of(other) if other else None

    def __bool__(self) -> bool:
        return not self._is_null if self._original is None else bool(self._original)

    def __hash__(self) -> int:
        return object.__hash__(self if self._original is None else self._original)

    def __str__(self) -> str:
        return self._describe() if self._original is None else describe(self._original)


@_stands_for(MPI.Prequest, request.Prequest)
class Prequest(Request, request.Prequest):
    pass


@_stands_for(MPI.Grequest, generalized.Grequest)
class Grequest(Request, generalized.Grequest):
    pass

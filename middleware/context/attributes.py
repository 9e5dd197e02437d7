"""Objects that last as long as a communicator, and are the same for all of its Python names.

No Python code may run while MPICH deletes a communicator. Unless that is a predefined one, mpi4py has MPICH
search its half-freed attributes before each `delete_fn`, which can crash. And the deletion may come inside
MPICH's lock, where a finalizer's MPI call aborts. So MPI holds only an anchor, and the objects are dropped at
a later call of ours.
"""

import threading
import weakref
from collections.abc import Callable
from functools import cache
from typing import Any, TypeVar

from mpi4py import MPI

from ..requests.engine import engine

T = TypeVar("T")

_anchoring = threading.RLock()


class _Attachments(weakref.ref["_Anchor"]):
    """A weak reference, so that its anchor's end can hand it on without running Python code."""

    objects: dict[object, Any]


class _Anchor:
    """The attribute on which all attachments of a communicator hang."""

    def __init__(self) -> None:
        self.attachments = _Attachments(self, engine.attachments_of_freed.append)
        self.attachments.objects = {}


def attached(comm: MPI.Comm, make: Callable[[MPI.Comm], T]) -> T:
    """`make(comm)`, made once. A duplicate gets its own. Local."""
    made: T | None = attachment(comm, make)
    return attach(comm, make, make(MPI.Comm(comm))) if made is None else made


def attach(comm: MPI.Comm, key: object, value: T) -> T:
    """Returns `value`, or what another thread has attached first. Local."""
    kept: T = _anchor(comm).attachments.objects.setdefault(key, value)
    return kept


def attachment(comm: MPI.Comm, key: object) -> Any:
    """None if nothing is attached under `key`. Local."""
    anchor = comm.Get_attr(_keyval())
    return anchor.attachments.objects.get(key) if isinstance(anchor, _Anchor) else None


def liveness(comm: MPI.Comm) -> Callable[[], object]:
    """A test that is true until MPI has deleted `comm`. Local."""
    return weakref.ref(_anchor(comm))


def _anchor(comm: MPI.Comm) -> _Anchor:
    engine.attachments_of_freed.clear()  # or they pile up in a program that never makes a context
    with _anchoring:
        if not isinstance(anchor := comm.Get_attr(_keyval()), _Anchor):
            comm.Set_attr(_keyval(), anchor := _Anchor())
    return anchor


@cache
def _keyval() -> int:
    return MPI.Comm.Create_keyval()

"""mpi4py's own requests, as a wrapped communicator returns them.

Other libraries can complete them. Their own methods wait in our loop, and their buffers outlive them.
"""

import sys
from functools import partial
from typing import Any, Literal

from mpi4py import MPI

from ..binding import _core
from ..compat.handles import held_by, overwrite_handle
from .engine import engine
from .errors import Error
from .lifetime import require_mpi
from .list_calls import ListCalls
from .native import NativeOperation
from .polling import Mode, is_over, test_native, test_one
from .request import Prequest
from .shutdown import Stage, at_shutdown

_ours: Any = Prequest
"""Some methods of our own requests serve these too."""


class Tracked(ListCalls, MPI.Request):
    """An `MPI.Request` that is safe to drop or free in flight. All methods are local.

    Its waits and tests also serve a plain `MPI.Request`, so they use nothing that such a one lacks.
    """

    _call: tuple[Any, ...] = (None, str, "request")
    """`cancel, describe, *arguments`, for `cancel(self, *arguments)` and `describe(*arguments)`.

    Most requests need neither, so a start only notes this tuple.
    """

    def Wait(self, status: MPI.Status | None = None) -> Literal[True]:
        """As mpi4py's, but all our requests advance, and Ctrl-C and the timeout apply. Local."""
        if not _core.is_running():
            require_mpi("Wait")
        _core.wait_until(partial(test_native, self, status), self)
        return True

    def wait(self, status: MPI.Status | None = None) -> Any:
        """As `Wait`, and return the request's object. Local."""
        require_mpi("wait")
        _core.wait_until(partial(is_over, self), self)
        return Tracked.test(self, status)[1]

    def Test(self, status: MPI.Status | None = None) -> bool:
        """As mpi4py's, but all our requests advance. Local."""
        require_mpi("Test")
        _core.progress()
        if not (over := test_native(self, status)):
            _core.give_way()
        return over

    def test(self, status: MPI.Status | None = None) -> tuple[bool, Any]:
        """As `Test`, and also return the request's object. Local."""
        return test_one(self, "test", status, Mode.OBJECTS)

    def Cancel(self) -> None:
        """Ask to cancel a receive. A pending send or a collective is refused, and goes on. Local."""
        require_mpi("Cancel")
        cancel, _, *arguments = self._call
        if not self or cancel is None:
            message = f"Cancel refused ({self}): only an active send or receive can be cancelled"
            raise Error(MPI.ERR_REQUEST, message)
        cancel(self, *arguments)

    def Free(self) -> None:
        """Make the request null. The operation still finishes, and its buffer lives until then. Local."""
        require_mpi("Free")
        if not self:
            return super().Free()
        orphan = Orphan(MPI.Request(self), str(self))
        overwrite_handle(self, MPI.REQUEST_NULL)
        super().Test()  # on a null request, this only lets go of the buffer
        orphan.Free()

    Get_status = get_status = _ours.Get_status
    cancel, free, __await__, __str__ = Cancel, _ours.free, _ours.__await__, _ours.__str__

    def __eq__(self, other: object) -> bool:
        if isinstance(other, Tracked) and self:  # an MPI may give all finished sends one handle
            return other is self
        return super().__eq__(other)

    def __ne__(self, other: object) -> bool:
        return not self == other

    __hash__ = object.__hash__

    def __del__(self, core: Any = _core.engine, keep_forever: Any = _core.keep_forever) -> None:
        if not self:
            return
        if core.closed:  # MPI's Finalize may yet move the data. Module globals may be gone by now
            keep_forever(self)
        elif self._needs_an_heir():
            Orphan(self, str(self))

    def _needs_an_heir(self) -> bool:
        """Not if `MPI.Request(self)` made a copy, which shares the buffer and will end the operation."""
        copy = MPI.Request(self)
        held, unshared = held_by(copy), [object()]
        return bool(held) and sys.getrefcount(held[0]) <= sys.getrefcount(unshared[0]) + 2

    @property
    def _is_active(self) -> bool:
        return bool(self)

    def _describe(self) -> str:
        return str(self._call[1](*self._call[2:]))


class TrackedPersistent(MPI.Prequest, Tracked):
    """A persistent collective. It is freed when it is dropped, or at exit."""

    Startall = staticmethod(Prequest.Startall)
    __enter__, __exit__ = _ours.__enter__, _ours.__exit__

    def __init__(self, request: MPI.Request | None = None) -> None:
        engine.persistent_collectives.add(self)

    def Start(self) -> None:
        """As mpi4py's. Collective over the request's communicator."""
        require_mpi("Start")
        try:
            return super().Start()
        except MPI.Exception as error:
            if error.Get_error_class() != MPI.ERR_REQUEST:
                raise
        if self:
            raise Error(MPI.ERR_REQUEST, f"Start on an active request ({self}): Wait for it first")
        raise Error(MPI.ERR_REQUEST, "Start on a freed request: make a new one")

    @property
    def _is_active(self) -> bool:
        return False  # only MPI could tell, and a report must not call it


class Orphan(NativeOperation):
    """Sees the operation of a dropped or freed request to its end."""

    def __init__(self, native: MPI.Request, description: str) -> None:
        self._native = native
        super().__init__(native, description)

    def __del__(self) -> None:
        if self._native and not _core.engine.closed:  # it is persistent
            MPI.Request.Free(self._native)


def _free_persistent() -> None:
    for request in list(engine.persistent_collectives):
        request.free()


at_shutdown(Stage.DELIVER, _free_persistent)

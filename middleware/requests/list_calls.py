"""The class methods of a request, which complete lists. They are mpi4py's, name for name."""

from collections.abc import Iterable
from typing import Any, Literal

from mpi4py import MPI

from ..binding import _core
from .completion import conclude, take_any, take_some, test_all, wait_all
from .polling import Mode
from .wait_functions import sleepers

Requests = Iterable[_core.Request | MPI.Request]
Status = MPI.Status | None
Statuses = list[MPI.Status] | None
IndicesAndObjects = tuple[list[int] | None, list[Any] | None]

_is_running, _wait_all = _core.is_running, _core.wait_all


class ListCalls:
    """Each takes our requests and mpi4py's, in any mix."""

    @staticmethod
    def Waitall(requests: Requests, statuses: Statuses = None) -> Literal[True]:
        """Wait for all requests, and finish them in the order of the list. Local.

        The parameters are as in mpi4py's method.
        """
        if statuses is not None or sleepers or not _is_running():
            wait_all("Waitall", requests, statuses, Mode.BUFFERS)
        elif left := _wait_all("Waitall", requests, None, False):
            conclude("Waitall", left, None, Mode.BUFFERS)
        return True

    @staticmethod
    def Testall(requests: Requests, statuses: Statuses = None) -> bool:
        """If all requests are over, act as `Waitall` and return True. Otherwise change none. Local.

        The parameters are as in mpi4py's method.
        """
        return test_all("Testall", requests, statuses, Mode.BUFFERS) is not None

    @staticmethod
    def Get_status_all(requests: Requests, statuses: Statuses = None) -> bool:
        """Answer as `Testall` does, but leave the requests active. Local.

        The parameters are as in mpi4py's method.
        """
        return test_all("Get_status_all", requests, statuses, Mode.PEEK) is not None

    @staticmethod
    def Waitany(requests: Requests, status: Status = None) -> int:
        """Wait for one request and return its index, or `MPI.UNDEFINED` if none is active. Local.

        Of several that are over, it takes the first, but prefers those that an earlier call passed over.

        The parameters are as in mpi4py's method.
        """
        return take_any("Waitany", requests, status, Mode.BUFFERS, block=True)[0]

    @staticmethod
    def Testany(requests: Requests, status: Status = None) -> tuple[int, bool]:
        """`Waitany`'s index and True if it would return now, else `MPI.UNDEFINED` and False. Local.

        The parameters are as in mpi4py's method.
        """
        return take_any("Testany", requests, status, Mode.BUFFERS, block=False)[:2]

    @staticmethod
    def Get_status_any(requests: Requests, status: Status = None) -> tuple[int, bool]:
        """Answer as `Testany` does, but leave the requests active. Local.

        The parameters are as in mpi4py's method.
        """
        return take_any("Get_status_any", requests, status, Mode.PEEK, block=False)[:2]

    @staticmethod
    def Waitsome(requests: Requests, statuses: Statuses = None) -> list[int] | None:
        """Wait for at least one request. The indices of all that are over; None if none is active. Local.

        The parameters are as in mpi4py's method.
        """
        return take_some("Waitsome", requests, statuses, Mode.BUFFERS, block=True)[0]

    @staticmethod
    def Testsome(requests: Requests, statuses: Statuses = None) -> list[int] | None:
        """As `Waitsome`, but it returns an empty list rather than wait. Local.

        The parameters are as in mpi4py's method.
        """
        return take_some("Testsome", requests, statuses, Mode.BUFFERS, block=False)[0]

    @staticmethod
    def Get_status_some(requests: Requests, statuses: Statuses = None) -> list[int] | None:
        """Answer as `Testsome` does, but leave the requests active. Local.

        The parameters are as in mpi4py's method.
        """
        return take_some("Get_status_some", requests, statuses, Mode.PEEK, block=False)[0]

    @staticmethod
    def waitall(requests: Requests, statuses: Statuses = None) -> list[Any]:
        """As `Waitall`, and return each request's object. Local.

        The parameters are as in mpi4py's method.
        """
        return wait_all("waitall", requests, statuses, Mode.OBJECTS)

    @staticmethod
    def testall(requests: Requests, statuses: Statuses = None) -> tuple[bool, list[Any] | None]:
        """As `Testall`, and also return the objects, or None. Local.

        The parameters are as in mpi4py's method.
        """
        values = test_all("testall", requests, statuses, Mode.OBJECTS)
        return values is not None, values

    @staticmethod
    def waitany(requests: Requests, status: Status = None) -> tuple[int, Any]:
        """As `Waitany`, and also return the request's object. Local.

        The parameters are as in mpi4py's method.
        """
        return take_any("waitany", requests, status, Mode.OBJECTS, block=True)[::2]

    @staticmethod
    def testany(requests: Requests, status: Status = None) -> tuple[int, bool, Any]:
        """As `Testany`, and also return the request's object. Local.

        The parameters are as in mpi4py's method.
        """
        return take_any("testany", requests, status, Mode.OBJECTS, block=False)

    @staticmethod
    def waitsome(requests: Requests, statuses: Statuses = None) -> IndicesAndObjects:
        """As `Waitsome`, and also return the objects. Local.

        The parameters are as in mpi4py's method.
        """
        return take_some("waitsome", requests, statuses, Mode.OBJECTS, block=True)

    @staticmethod
    def testsome(requests: Requests, statuses: Statuses = None) -> IndicesAndObjects:
        """As `Testsome`, and also return the objects. Local.

        The parameters are as in mpi4py's method.
        """
        return take_some("testsome", requests, statuses, Mode.OBJECTS, block=False)

    get_status_all, get_status_any, get_status_some = Get_status_all, Get_status_any, Get_status_some

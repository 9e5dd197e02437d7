"""Completion counters: a request that is complete when its children are."""

from typing import Any

from mpi4py import MPI

from .completion import conclude
from .composite import Composite, OwnWait, Steps
from .lifetime import require_mpi
from .list_calls import Requests
from .polling import Mode
from .request import Request
from .statuses import check_statuses


def when_all(requests: Requests, statuses: list[MPI.Status] | None = None) -> Request:
    """A request that is complete when all of `requests` are, or one of ours has failed. Local.

    Completing it ends them as `waitall(requests, statuses)` does.

    Parameters
    ----------
    requests : iterable of requests
        Ours or native ones, in any mix.
    statuses : list of MPI.Status, optional
        Gets the status of each.

    Returns
    -------
    Request
        An active request, whose `wait` returns their objects.

    Examples
    --------
    >>> comm = mw.Comm(MPI.COMM_WORLD)
    >>> mw.when_all([comm.irecv(source=comm.rank), comm.isend("hello", dest=comm.rank)]).wait()
    ['hello', None]
    """
    require_mpi("when_all")
    check_statuses(statuses)
    children = OwnWait(requests, "when_all")
    return Composite(ending(children, statuses), children, cancels=True)._launch()


def ending(children: OwnWait, statuses: list[MPI.Status] | None) -> Steps[list[Any]]:
    yield children
    requests, children.rounds = children.requests(), []
    return conclude("when_all", requests, statuses, Mode.OBJECTS)

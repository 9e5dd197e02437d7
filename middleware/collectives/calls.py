"""Barriers, and what all collective calls share."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeVar

import numpy as np
from mpi4py import MPI

from ..arrays.nodes import Nodes, open_tasks
from ..arrays.tasks import Target, nodes_of, require_members
from ..binding import _core
from ..binding.replay import shortcut
from ..context.agreement import agree
from ..context.interrupts import Offer, Turns
from ..context.tallies import Tallied
from ..geometry.arguments import position
from ..gpu.devices import require_host
from ..requests.async_ids import checked_async_id, join_async
from ..requests.composite import Steps
from ..requests.lifetime import require_mpi
from ..requests.settings import settings

T = TypeVar("T")


class Call:
    """One call of a collective operation `on` some nodes: by default, the executing ones.

    binding/collectives.c makes the usual calls by itself, once one has come this way.
    """

    def __init__(self, operation: str, on: Target | None, async_id: int | None) -> None:
        require_mpi(operation)
        self.operation, self._is_default = operation, on is None
        self.nodes = nodes_of(on) if on is not None else open_tasks[-1] if open_tasks else Nodes()
        self.async_id = None if async_id is None else checked_async_id(async_id)
        require_members(operation, self.nodes)

    @property
    def turns(self) -> Turns:
        return self.nodes._team_turns()

    @property
    def comm(self) -> MPI.Intracomm:
        return self.turns.comm

    def parsed(self, parse: Callable[[], T]) -> T:
        """`parse()`. In check mode, if it raises, the other nodes raise too."""
        try:
            return parse()
        except Exception as error:
            if settings().check:
                agree(self.comm, self.operation, {}, error)
            raise

    def run(
        self,
        arguments: Mapping[str, object],
        offer: Offer,
        read: Callable[[Any], object],
        by_mpi: Callable[[], Steps[Any]],
        deliver: Callable[[Any], object] | None = None,
        sent: Callable[[], object] = lambda: None,
    ) -> Any:
        """What `deliver` makes of the result; or None, if that is left for the async wait. See `Tallied`."""
        if self._is_default:
            _core.engine.executing = self.turns
        call = Tallied(self.turns, self.operation, arguments, offer, read, by_mpi)
        if self.async_id is None:
            return call.run(sent, deliver)
        return join_async(self.async_id, call.start(deliver))

    def require_array(self, name: str, value: object) -> None:
        require_host(f"an async {self.operation}", value)
        if self.async_id is not None and not isinstance(value, np.ndarray):
            raise TypeError(
                f"{name} is of type {type(value).__name__}, which an async {self.operation} cannot update; "
                f"pass np.array({name}), and read it after the wait"
            )


def all_of(calls: Iterable[MPI.Request]) -> Steps[None]:
    """One step for the MPI calls that a generator makes."""
    natives = list(calls)
    yield lambda: all(map(MPI.Request.Test, natives))  # Testall would hide the class of an error


@shortcut
def barrier(on: Target | None = None, async_id: int | None = None) -> None:
    """Return once all the nodes have called this. Collective over `on`; other ranks go on.

    Parameters
    ----------
    on : Nodes, Template or template section, optional
        The nodes that take part: by default, the executing ones.
    async_id : int, optional
        With one, the call returns at once, and it is `wait_async` that waits for the others.

    Examples
    --------
    >>> mw.barrier()
    """
    meet("barrier", on, async_id)


def meet(operation: str, on: Target | None, async_id: int | None) -> None:
    call = Call(operation, on, async_id)
    if call.nodes.is_member:  # through MPI, comparing the calls is the barrier
        call.run({}, Offer(), lambda _: None, lambda: all_of(()))


def node_number(name: str, node: object, nodes: Nodes) -> int:
    """The number among `nodes` of a node given by that number, as nodes, or as a template section."""
    if not isinstance(node, Target):
        return position(name, node, nodes.size)
    ranks = nodes_of(node)._ranks_in(nodes._context)
    if len(ranks) != 1 or ranks[0] not in nodes._grid.ranks:
        raise ValueError(f"{name}={node!r}: pass exactly one node, from among {nodes}")
    return nodes._grid.ranks.index(ranks[0])

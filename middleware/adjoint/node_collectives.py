"""`mw.reduction` and `mw.bcast` on a tape or a tangent."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from mpi4py import MPI

from ..arrays.nodes import Nodes, open_tasks
from ..arrays.tasks import Target
from ..collectives.broadcasts import bcast
from ..collectives.calls import Call, node_number
from ..collectives.operators import LOCATING, operator_name
from ..collectives.reductions import _checked_operator, _flips, reduction
from ..context.journal import once
from ..requests.async_ids import join_async
from ..requests.lifetime import require_mpi
from .active import Active, is_differentiable, value_of
from .collectives import ACTIVE, PASSIVE, Op, vote_on
from .folds import Operator, is_same
from .likeness import contents, place
from .nonblocking import NonblockingCollectives
from .patterns import OPERATORS, Packed, Patterns
from .rounds import Members
from .transfers import CollectiveTransfer, Planner
from .votes import largest_vote


class NodePatterns(Patterns):
    """Reduces and broadcasts as the plain calls do, with their speed and their bits."""

    def __init__(self, call: Call) -> None:
        super().__init__(call.comm, call.operation)
        self._nodes = call.nodes

    def reduce(self, op: MPI.Op, root: int | None, cells: Packed) -> Packed:
        result: Packed = once(reduction, cells.copy(), op, self._nodes)
        return result if root in (None, self.rank) else result[:0]

    def partials(self, op: Any, cells: Packed) -> tuple[Packed, Packed]:
        if isinstance(op, _Locating):
            return self._located(op, cells)
        if op == MPI.PROD:  # the nodes' communicator has no tag for messages of ours
            return self.reduce(op, None, cells), self._in_rank_order(op, cells)[1]
        return super().partials(op, cells)

    def _located(self, op: "_Locating", cells: Packed) -> tuple[Packed, Packed]:
        """The derivative goes to the cell at the location that wins, and not to those that tie in value."""
        mine = [index.reshape(-1) for index in op.indices]
        copies = tuple(index.copy() for index in mine)
        locate = partial(reduction, location=copies, descending=op.descending)
        result, found = once(locate, cells.copy(), op.name, self._nodes)
        wins = is_same(cells, result) & np.all([*map(np.equal, mine, found)], axis=0)
        shares = self._shared(wins.astype(cells.dtype))
        for index, winners in zip(op.indices, found, strict=True):
            index[...] = winners.reshape(index.shape)
        return result, shares

    def _bcast(self, count: int, root: int, cells: Packed) -> Packed:
        room = cells.copy() if self.rank == root else np.empty((count, *cells.shape[1:]), cells.dtype)
        return once(bcast, room, root, self._nodes)


class _Locating:
    def __init__(self, name: str, indices: list[Any], descending: Any) -> None:
        self.name, self.indices, self.descending = name, indices, descending


class NodeCollectives(NonblockingCollectives):
    _all_nodes: Nodes | None = None

    def reduction(
        self,
        value: Any,
        op: str | Op = "sum",
        on: Target | None = None,
        async_id: int | None = None,
        *,
        location: Any = None,
        descending: Any = False,
    ) -> Any:
        """`mw.reduction`, in place on an active ndarray. Collective over `on`.

        Parameters
        ----------
        value : active ndarray, or passive data
            Where one node's is active, another's passive ndarray is a constant.
        op : str, MPI.Op or Operator
            For active data "sum", "prod", "max", "min", an `Operator`, or with a `location` "firstmax" and
            its kin.
        on : Nodes, Template or template section, optional
            By default the innermost task's nodes, or with no task all ranks of the communicator.
        async_id, location, descending : optional
            As in `mw.reduction`. Active data takes a location only in a blocking call.

        Returns
        -------
        active ndarray, or passive data
            As from `mw.reduction`.

        Examples
        --------
        >>> tape = mw.Tape()
        >>> x = tape.reduction(tape.active(np.ones(2)), "sum")
        >>> x.adjoint = 1 if tape.comm.rank == 0 else 0
        >>> tape.reverse()
        >>> x.adjoint
        array([1., 1.])
        """
        call = self._call_on("reduction", on, async_id)
        given = value if location is None else (value, location)
        plain = partial(reduction, value, op, call.nodes, async_id, location=location, descending=descending)
        plan = partial(_plan_reduction, call, value, op, location, descending)
        if not call.nodes.is_member:
            return given
        if async_id is not None and vote_on([value, op]) == PASSIVE and _never_active(value, op):
            return plain()
        return self._among_nodes(call, (value, op), plan, plain, given, lambda: contents([given, op]))

    def bcast(
        self, value: Any, root: int | Target = 0, on: Target | None = None, async_id: int | None = None
    ) -> Any:
        """`mw.bcast`, in place on an active ndarray. Collective over `on`.

        Parameters
        ----------
        value : active ndarray, or passive data
            Where one node's is active, all pass an ndarray. A passive one is a constant.
        root, async_id : optional
            As in `mw.bcast`.
        on : Nodes, Template or template section, optional
            By default the innermost task's nodes, or with no task all ranks of the communicator.

        Returns
        -------
        active ndarray, or passive data
            As from `mw.bcast`.

        Examples
        --------
        >>> tape = mw.Tape()
        >>> x = tape.bcast(tape.active(np.ones(1)))
        >>> x.adjoint = 1
        >>> tape.reverse()
        >>> assert x.adjoint == (tape.comm.size if tape.comm.rank == 0 else 0)
        """
        call = self._call_on("bcast", on, async_id)
        plain = partial(bcast, value, root, call.nodes, async_id)
        if not call.nodes.is_member:
            return value
        if async_id is not None and _never_active(value, "sum"):
            return plain()

        def arguments() -> object:
            is_root = node_number("root", root, call.nodes) == call.nodes.rank
            return contents(value) if is_root else place(value), root

        return self._among_nodes(
            call, (value,), partial(_plan_bcast, call, value, root), plain, value, arguments
        )

    def _call_on(self, name: str, on: Target | None, async_id: int | None) -> Call:
        require_mpi(name)
        if on is None and not open_tasks:
            on = self._all_nodes = self._all_nodes or Nodes(comm=self._comm)
        return Call(name, open_tasks[-1] if on is None else on, async_id)

    def _among_nodes(
        self,
        call: Call,
        given: tuple[Any, ...],
        plan: Callable[[Planner], CollectiveTransfer],
        plain: Callable[[], Any],
        result: Any,
        arguments: Callable[[], object],
    ) -> Any:
        name, nodes, turns = call.operation, call.nodes, call.turns
        own_vote = vote_on([*given, *given[0]] if isinstance(given[0], tuple) else given)
        if call.async_id is not None:
            members = Members(nodes._context, turns, nodes._grid.ranks)
            join_async(call.async_id, self._start_round(name, members, plan, own_vote))
            return result

        def stages() -> Any:
            if not (vote := once(largest_vote, turns, name, {}, None, own_vote)):
                return plain()
            patterns = NodePatterns(call)
            self._active_collective(partial(plan, Planner(self._owner, patterns)), patterns, vote == ACTIVE)
            return result

        return self._journal.run(name, lambda: (nodes, arguments()), stages)


def _never_active(value: object, op: object) -> bool:
    """Whether this is a right call that no rank can make with active data, so that it can pass through."""
    if not isinstance(value, np.ndarray):
        return False
    try:
        return operator_name(op) not in OPERATORS or not is_differentiable(value.dtype)
    except ValueError:
        return False


def _plan_reduction(
    call: Call, value: Any, op: Any, location: Any, descending: Any, planner: Planner
) -> CollectiveTransfer:
    cells = _one_array(value)
    name = "" if isinstance(op, Operator) else operator_name(op)
    if location is not None or descending is not False or name in LOCATING:
        return _plan_locating(call, value, op, location, descending, planner)
    if name and name not in OPERATORS:
        raise ValueError(
            f"op={op!r} has no derivative; pass one of {(*OPERATORS, *LOCATING)}, or an mw.Operator"
        )
    transfer = planner.reduce(MPI.IN_PLACE, value, OPERATORS.get(name, op), name="value")
    return _of_shape(transfer, cells)


def _plan_locating(
    call: Call, value: Any, op: Any, location: Any, descending: Any, planner: Planner
) -> CollectiveTransfer:
    indices = [] if location is None else list(location) if isinstance(location, tuple) else [location]
    flips = tuple(_flips(descending, indices))
    name = _checked_operator(call, value_of(value), op, indices)
    if call.async_id is not None:
        raise ValueError(f"op={op!r} has a derivative only in a blocking call; leave async_id out")
    transfer = planner.reduce(MPI.IN_PLACE, value, OPERATORS[name[-3:]], name="value")
    transfer.agreed.update(op=name, descending=flips)
    return _of_shape(transfer, value_of(value))._replace(op=_Locating(name, indices, descending))


def _plan_bcast(call: Call, value: Any, root: object, planner: Planner) -> CollectiveTransfer:
    cells = _one_array(value)
    return _of_shape(planner.bcast(value, node_number("root", root, call.nodes), "value"), cells)


def _of_shape(transfer: CollectiveTransfer, cells: Packed) -> CollectiveTransfer:
    """The nodes must agree on it, as for the plain calls."""
    transfer.agreed["shape"] = cells.shape
    return transfer


def _one_array(value: Any) -> Any:
    if not isinstance(cells := value_of(value), np.ndarray):
        kind = f"{'an active' if isinstance(value, Active) else 'a'} {type(cells).__name__}"
        raise TypeError(
            f"value is {kind}; where derivatives travel, pass one NumPy array, active or not "
            "(of an mw.Array, its .local)"
        )
    return cells

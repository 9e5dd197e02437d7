"""Tasks: blocks in which a subset of the nodes is executing."""

from collections.abc import Iterator
from contextlib import contextmanager

from ..binding import _core
from ..context.agreement import digest
from ..geometry.grid import Grid, Ranks
from ..requests.lifetime import require_mpi
from .nodes import Nodes, open_tasks
from .template import Template, TemplateSection

Target = Nodes | Template | TemplateSection
_MAY_REACH_SIBLINGS = "barrier", "sync_all"  # they carry no data, so two tasks may meet in one


@contextmanager
def task(on: Target) -> Iterator[bool]:
    """Make some nodes, or the owners of a template section, the executing nodes of a `with` block.

    Every rank may enter. Local: there is no barrier at either end.

    Parameters
    ----------
    on : Nodes, Template or template section
        The nodes, which must lie within those that are executing already.

    Yields
    ------
    bool
        Whether this rank is one of them.

    Examples
    --------
    >>> with mw.task(mw.Nodes()[0]) as member:
    ...     if member:
    ...         assert mw.zeros(8).local_shape == (8,)
    """
    nodes = nodes_of(on)
    _require_within("task", nodes)
    outer_turns = _core.engine.executing
    open_tasks.append(nodes)
    _update_scope(nodes._turns)
    try:
        yield nodes.is_member
    finally:
        open_tasks.pop()
        _update_scope(outer_turns)


def _update_scope(turns: _core.Turns | None) -> None:
    """A call that was checked and remembered under some executing nodes must be checked anew under others."""
    inner = open_tasks[-1] if open_tasks else None
    _core.engine.replay_scope = 0 if inner is None else digest((inner._context.number, inner._grid.ranks))
    _core.engine.executing = turns


def nodes_of(on: object) -> Nodes:
    if isinstance(on, Template):
        return on[...].nodes
    if isinstance(on, TemplateSection):
        return on.nodes
    if not isinstance(on, Nodes):
        raise TypeError(f"on={on!r}: pass nodes or a template section, such as nodes[0, :] or template[:8]")
    return on


def executing(nodes: Nodes) -> Nodes:
    """The executing nodes, among the ranks of the communicator that `nodes` were made from."""
    ranks = executing_ranks(nodes)
    return nodes._on(Grid((len(ranks),), ranks))


def executing_ranks(nodes: Nodes) -> Ranks:
    return open_tasks[-1]._ranks_in(nodes._context) if open_tasks else range(nodes._context.size)


def require_members(operation: str, nodes: Nodes) -> None:
    """Refuse a collective call on `nodes` that they would not all make, or that this rank should skip."""
    require_mpi(operation)
    if not open_tasks:
        return
    if not open_tasks[-1].is_member:
        raise ValueError(
            f"{operation}: rank {open_tasks[-1]._context.rank} is outside the task on {open_tasks[-1]}; "
            "write `with mw.task(...) as member:` and put the block under `if member:`"
        )
    if operation not in _MAY_REACH_SIBLINGS:
        _require_within(operation, nodes)


def _require_within(operation: str, nodes: Nodes) -> None:
    if open_tasks and not executing(nodes)._grid.covers(nodes._grid):
        raise ValueError(
            f"{operation} needs {nodes}, but only {open_tasks[-1]} are executing; "
            "move it out of the task, or use nodes within the task's"
        )

"""`save` and `load` of a whole state, and what every call on files makes of its arrays."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from ..context.agreement import agreeing
from ..files import states
from ..files.background import await_writes
from ..files.disk import checked_name
from ..files.fields import Field
from ..files.jobs import Job, Path, checked_path, ctrl_c_held_back
from ..geometry.arguments import require_writable
from ..geometry.selection import Selection
from ..requests.async_ids import checked_async_id
from .assignment import PlacedSide
from .nodes import Nodes
from .sections import Subscriptable
from .share import Share
from .tasks import executing, require_members


def save(path: Path, state: Mapping[str, Any], *, async_id: int | None = None) -> None:
    """Write arrays and values to a folder, all or nothing. Collective over the executing nodes.

    Parameters
    ----------
    path : str, bytes or Path
        The folder, the same on all ranks. A state that was saved there is replaced, but no other folder.
    state : dict
        By name: arrays, sections, and values that are equal on all ranks. A value is None, a number, a str,
        bytes, a NumPy array or scalar, or a list, tuple or dict of values.
    async_id : int, optional
        With one, the call returns once it has a snapshot. `wait_async` completes it, and raises its error.

    Examples
    --------
    >>> mw.save("restart", {"u": mw.zeros((6, 8)), "step": 100})
    >>> np.load("restart/u.npy").shape
    (6, 8)
    """
    nodes = _parties("save", state)
    job = job_of("save", nodes)
    with agreeing_on(job, path) as shown:
        shown["in_background"] = async_id is not None
        async_id = None if async_id is None else checked_async_id(async_id)
        fields = fields_in(_checked_names("state", state), nodes, shown)
        values = {name: value for name, value in state.items() if name not in fields}
        for name in sorted(values):
            subject = f"the value {name!r} (only an mw.Array, such as one by from_local, may differ)"
            shown[subject] = states.fingerprint(name, values[name])
    with ctrl_c_held_back():
        states.save(job, checked_path(path), known_to_all(job, fields), values, async_id)


def load(path: Path, arrays: Mapping[str, Any] | None = None) -> dict[str, Any]:
    """Fill arrays from a saved state, and return its values. Collective over the executing nodes.

    Parameters
    ----------
    path : str, bytes or Path
        A folder from `save`, at any rank count and in any distribution.
    arrays : dict, optional
        Arrays or sections by name, with the shapes and dtypes that were saved. Their shadows are not set.
        Saved arrays that are left out are not read.

    Returns
    -------
    dict
        The values that are not distributed, as they were, on every rank.

    Examples
    --------
    >>> mw.save("restart", {"u": mw.zeros(8), "step": 100})
    >>> mw.load("restart", {"u": mw.zeros(mw.Template(8, ["cyclic"]))})
    {'step': 100}
    """
    arrays = {} if arrays is None else arrays
    nodes = _parties("load", arrays)
    job = job_of("load", nodes)
    with agreeing_on(job, path) as shown:
        fields = fields_in(_checked_names("arrays", arrays), nodes, shown)
        for name in arrays.keys() - fields.keys():
            raise TypeError(
                f"arrays[{name!r}] is of type {type(arrays[name]).__name__}; pass only mw.Arrays and "
                "sections, and take the other values from what load returns"
            )
        for name, field in fields.items():
            require_writable(f"arrays[{name!r}]", field.padded)
    with ctrl_c_held_back():
        return states.load(job, checked_path(path), known_to_all(job, fields))


@contextmanager
def agreeing_on(job: Job, path: Path) -> Iterator[dict[str, object]]:
    await_writes(path)
    with agreeing(job.comm, job.operation) as shown:
        shown["path"] = name = checked_path(path)
        if not name:
            raise ValueError("path='': pass the name of a folder")
        yield shown


def _checked_names(argument: str, named: object) -> Mapping[str, Any]:
    if not isinstance(named, Mapping):
        raise TypeError(f"{argument} is of type {type(named).__name__}; pass a dict, such as {{'u': u}}")
    return {checked_name(name): value for name, value in named.items()}


def _parties(operation: str, named: object) -> Nodes:
    """The executing nodes of the arrays' largest communicator. Bad arguments are left to the agreement."""
    items = sorted(named.items(), key=lambda item: str(item[0])) if isinstance(named, Mapping) else []
    node_sets = [value._share.nodes for _, value in items if isinstance(value, Subscriptable)]
    for nodes in node_sets or [Nodes()]:
        require_members(operation, nodes)
    return executing(max(node_sets or [Nodes()], key=lambda nodes: nodes._context.size))


def job_of(operation: str, nodes: Nodes) -> Job:
    return Job(operation, nodes._context, nodes._grid.ranks, nodes._private_comm())


def fields_in(named: Mapping[str, Any], nodes: Nodes, shown: dict[str, object]) -> dict[str, Field]:
    """The arrays and sections among the values, in one order on all ranks, which must agree on `shown`."""
    fields = {}
    for name in sorted(name for name, value in named.items() if isinstance(value, Subscriptable)):
        share, selection = named[name]._share, named[name]._selection
        ranks = share.nodes._ranks_in(nodes._context)
        if len(ranks) < share.nodes.size or not all(rank in nodes._grid.ranks for rank in ranks):
            raise ValueError(
                f"{name!r} is on {share.nodes}, which are not all among the {nodes} that make this call; "
                "use nodes that are subsets of one communicator's, or make the call in a mw.task"
            )
        fields[name] = field = _field_of(share, selection, nodes)
        shown[f"the array {name!r}"] = f"{field.layout.shape}{selection}", field.layout.grid, share.identity
    return fields


def _field_of(share: Share, selection: Selection, nodes: Nodes) -> Field:
    placed = PlacedSide.distributed(share, selection, nodes)
    axes = [axis for axis in selection.axes if axis is not None]
    order = "F" if len(axes) > 1 and (share.order == "F") == (axes[0] < axes[-1]) else "C"
    layout, padded = placed.side.layout, share.padded
    return Field(
        nodes._context, layout, selection, padded, padded.dtype, order, placed.identity, share.subject
    )


def known_to_all(job: Job, fields: Mapping[str, Field]) -> dict[str, Field]:
    """A rank that is none of an array's nodes may not know its dtype and order, and is told. Collective."""
    known = dict(fields)
    for name, field in fields.items():
        if (grid := field.layout.grid).size < len(job.ranks):
            dtype, order = job.shared((field.dtype, field.order), job.ranks.index(grid.ranks[0]))
            known[name] = field._replace(dtype=dtype, order=order)
    return known


def with_file(
    operation: Callable[[Job, Field, Path], None], share: Share, selection: Selection, path: Path
) -> None:
    """Save or load one array, or a section. Collective over its nodes."""
    nodes = share.nodes
    require_members(operation.__name__, nodes)
    if nodes.is_member:
        operation(job_of(operation.__name__, nodes), _field_of(share, selection, nodes), path)

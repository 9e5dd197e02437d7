"""migrate: each row of some columns goes to the rank that it names."""

from functools import cache, lru_cache
from typing import Any, NamedTuple

import numpy as np
from mpi4py import MPI
from numpy.typing import NDArray

from ..binding import _core
from ..gpu.devices import placed_like
from ..transfer.sparse_exchange import Agreed, Form, Packets, SparseExchange
from .index_arrays import Indices, integers, refuse_entry
from .memory import host_array
from .nodes import Nodes, open_tasks
from .tasks import Target, nodes_of, require_members

Columns = list[NDArray[Any]]


def migrate(ranks: Any, *columns: Any, on: Target | None = None) -> tuple[NDArray[Any], ...]:
    """Send row k of each column to the node `ranks[k]`, as particles that have left a block need.

    Collective over `on`. Other ranks get copies of their own columns.

    Parameters
    ----------
    ranks : array_like of int
        For each row, its node's number among `on`, as from `owner`. -1 or `MPI.PROC_NULL` drops the row.
    *columns : array
        One or more arrays with a row for each of `ranks` along their first axis. They are left as they are.
        Their dtypes and other axes must be the same on all nodes, even where they have no rows.
    on : Nodes, Template or template section, optional
        The nodes that take part: by default, the executing ones.

    Returns
    -------
    tuple of array
        A new array per column, on its device, with the rows that came to this rank or stayed: by the node
        that they came from, and then in the order that they had there.

    Examples
    --------
    >>> cells = mw.Template(8)
    >>> x = np.arange(0.5, 8)
    >>> (x,) = mw.migrate(cells.owner((x.astype(int),)), x)
    >>> set(x.astype(int)) == set(cells.indices()[0])
    True
    """
    nodes = nodes_of(on) if on is not None else open_tasks[-1] if open_tasks else _world()
    require_members("migrate", nodes)
    if nodes._coords is None:
        return tuple(placed_like(each, host_array("a column", each).copy()) for each in columns)
    exchange = nodes._sparse_exchange()
    try:
        targets, on_host = _checked(ranks, columns)
        call = _call_with(*[(each.dtype, each.shape[1:]) for each in on_host])
        departure = depart(exchange, targets, on_host)
    except Exception as error:
        exchange.refuse("migrate", error)
        raise
    arrived = departure.joined(exchange.run(call, departure.packets), call.width)
    return tuple(map(placed_like, columns, arrived))


@cache
def _world() -> Nodes:
    return Nodes()


def _checked(ranks: Any, columns: tuple[Any, ...]) -> tuple[Indices, Columns]:
    ranks = integers("ranks", ranks)
    if ranks.ndim != 1:
        raise ValueError(f"ranks has shape {ranks.shape}; pass one axis, with an entry for each row")
    checked = []
    for k, column in enumerate(columns):
        if type(column) is not np.ndarray or column.base is not None:
            column = host_array(f"column {k}", column)
        if column.shape[:1] != ranks.shape:
            raise ValueError(
                f"column {k} has shape {column.shape}, but ranks has {len(ranks)} entries; "
                "give every column a row for each"
            )
        checked.append(np.ascontiguousarray(column))
    return np.ascontiguousarray(ranks), checked


@lru_cache(64)
def _call_with(*forms: Form) -> Agreed:
    arguments: dict[str, object] = {"the number of columns": len(forms)}
    for k, (dtype, shape) in enumerate(forms):
        if dtype.hasobject:
            raise TypeError(
                f"column {k} has dtype {dtype}, whose references cannot travel; use a fixed-size dtype"
            )
        arguments[f"column {k}"] = f"{_spelled(dtype)}, in rows of shape {shape}"
    if not (call := Agreed.on("migrate", arguments, forms)).width:
        raise ValueError("migrate has no column with any cells in a row; pass the columns after ranks")
    return call


def _spelled(dtype: np.dtype[Any]) -> str:
    """Equal structures share a place in the cache above, but may print differently."""
    fields = [f"{name}: {_spelled(each[0])} at {each[1]}" for name, each in (dtype.fields or {}).items()]
    if dtype.subdtype:
        return f"{dtype.shape} {_spelled(dtype.base)}"
    return f"{dtype.itemsize} bytes of ({', '.join(fields)})" if fields else str(dtype)


class Departure(NamedTuple):
    """Contiguous `columns`, whose rows at `leavers[:count_leaving]` are in `packets` or dropped."""

    rank: int
    columns: Columns
    leavers: NDArray[np.int64]
    count_leaving: int
    packets: Packets

    def joined(self, packets: Packets, width: int) -> Columns:
        """The rows that stay, amid those of the `packets` that have come, which are `width` bytes each."""
        rank, columns, leavers, count, _ = self
        rows = len(leavers) - count + sum(map(len, packets.values())) // width
        new = [np.empty((rows, *each.shape[1:]), each.dtype) for each in columns]
        _core.join_rows(leavers, count, rank, columns, packets, new)
        return new


def depart(exchange: SparseExchange, ranks: Indices, columns: Columns) -> Departure:
    """`ranks` and the `columns` are contiguous, and equally long. Local."""
    leavers = np.empty(len(ranks), np.int64)
    count, packets = _core.split_rows(ranks, leavers, exchange.rank, exchange.size, MPI.PROC_NULL, columns)
    if packets is None:
        fix = f"pass 0 to {exchange.size - 1}, or -1 to drop the row"
        raise refuse_entry("ranks", ranks, count, f"which is none of the nodes; {fix}")
    return Departure(exchange.rank, columns, leavers, count, packets)

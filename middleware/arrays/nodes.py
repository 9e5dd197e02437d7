"""Node arrays, and which of them is executing."""

from math import prod
from typing import Any

import numpy as np
from mpi4py import MPI
from numpy.typing import NDArray

from ..context.context import Context, context_of, duplicate
from ..context.interrupts import Turns, turns_of
from ..context.subsets import subcomm
from ..geometry.arguments import is_sequence
from ..geometry.grid import Grid, Ranks, as_ranks
from ..geometry.selection import subscripts
from ..requests.lifetime import require_mpi, require_mpi_for
from ..transfer.hosts import Host, connect
from ..transfer.sparse_exchange import SparseExchange

# The nodes of the tasks that this rank is inside, outermost first.
open_tasks: list["Nodes"] = []


class Nodes:
    """The ranks of a communicator as a grid, in C order.

    Collective over the communicator the first time that it is used, and local afterwards.

    Parameters
    ----------
    shape : int or sequence of int
        The grid's extents. Those of -1 are filled in, as nearly equal as can be.
    comm : MPI.Comm, optional
        Without it they are the executing nodes: the innermost task's, or else all of `MPI.COMM_WORLD`.

    Examples
    --------
    >>> nodes = mw.Nodes((-1, -1))
    >>> my_row = nodes["*", :]
    >>> my_row.size == nodes.shape[1]
    True
    """

    _turns: Turns | None = None  # binding/collectives.c reads it
    _parent: "Nodes | None" = None
    _sparse: SparseExchange | None = None

    def __init__(self, shape: Any = -1, comm: MPI.Comm | None = None) -> None:
        if comm is None and open_tasks:
            task = open_tasks[-1]
            self._place(task._base, task._context, task._grid.reshaped(shape))
            self._parent = task
            return
        base = MPI.COMM_WORLD if comm is None else comm
        context = context_of(base)
        if not context.existing_service(Host):
            require_mpi("first use of a communicator")
        connect(context)
        self._place(base, context, Grid.of(context.size).reshaped(shape))

    def _place(self, base: MPI.Comm, context: Context, grid: Grid) -> None:
        self._base, self._context, self._grid = base, context, grid
        self._coords = grid.coords_of(context.rank)

    def _on(self, grid: Grid) -> "Nodes":
        nodes = Nodes.__new__(Nodes)
        nodes._place(self._base, self._context, grid)
        nodes._parent = self
        return nodes

    @property
    def shape(self) -> tuple[int, ...]:
        """The grid's extents. Local."""
        return self._grid.shape

    @property
    def size(self) -> int:
        """How many nodes there are. Local."""
        return prod(self.shape)

    @property
    def is_member(self) -> bool:
        """Whether this rank is one of the nodes. Local."""
        return self._coords is not None

    @property
    def rank(self) -> int | None:
        """This rank's number among the nodes, in C order; None if it is no member. Local."""
        return self._grid.ranks.index(self._context.rank) if self.is_member else None

    @property
    def coords(self) -> tuple[int, ...] | None:
        """This rank's place in the grid; None if it is no member. Local."""
        return self._coords

    @property
    def comm(self) -> MPI.Comm:
        """A communicator of the nodes, in their order; `MPI.COMM_NULL` if this rank is no member.

        It is the one they were made from, if they are all of its ranks. That of a subset is not yours
        to free, and asking for it is collective over the subset the first time.
        """
        if not self.is_member:
            return MPI.COMM_NULL
        if self.size == self._context.size:
            return self._base
        require_mpi("asking for the communicator of some nodes")
        comms = self._context.service(_public_comms)
        if self._grid.ranks not in comms:
            comms[self._grid.ranks] = self._context.own(duplicate(self._private_comm()))
        return comms[self._grid.ranks]

    @property
    def parent(self) -> "Nodes | None":
        """The nodes that these were cut or reshaped from; None if they came from a communicator. Local."""
        return self._parent

    def ranks_in(self, others: "Nodes | None" = None) -> NDArray[np.intp]:
        """Each node's number among some other nodes. Local.

        Parameters
        ----------
        others : Nodes, optional
            By default the `parent`, or with none these nodes themselves. They may be of another communicator.

        Returns
        -------
        ndarray
            In the shape of these nodes, with `MPI.UNDEFINED` for one that is none of the others.

        Examples
        --------
        >>> mw.Nodes()[::2].ranks_in().tolist() == list(range(0, MPI.COMM_WORLD.size, 2))
        True
        """
        others = (self._parent or self) if others is None else others
        if not isinstance(others, Nodes):
            raise TypeError(f"others={others!r}: pass mw.Nodes, such as mw.Nodes(comm=comm)")
        ranks = self._grid.ranks if others._context is self._context else self._translated(others._context)
        numbers = {rank: number for number, rank in enumerate(others._grid.ranks)}
        return np.array([numbers.get(rank, MPI.UNDEFINED) for rank in ranks], np.intp).reshape(self.shape)

    def _private_comm(self) -> MPI.Intracomm:
        """Collective over the members the first time."""
        return subcomm(self._context, self._grid.ranks)

    def _team_turns(self) -> Turns:
        """Those of the nodes' collective calls. Collective over the members the first time."""
        if self._turns is None:
            self._turns = turns_of(self._private_comm())
            self._turns.name = repr(self)
        return self._turns

    def _sparse_exchange(self) -> SparseExchange:
        """For a member. Collective over the members the first time."""
        if self._sparse is None:
            known, ranks = self._context.service(_sparse_exchanges), self._grid.ranks
            if ranks not in known:
                known[ranks] = SparseExchange(self._context, self._team_turns(), ranks)
            self._sparse = known[ranks]
        return self._sparse

    def _ranks_in(self, context: Context) -> Ranks:
        """Those of the nodes that another communicator has, as its ranks."""
        if context is self._context:
            return self._grid.ranks
        return as_ranks(sorted(rank for rank in self._translated(context) if rank != MPI.UNDEFINED))

    def _translated(self, context: Context) -> list[int]:
        """Each node's rank in another communicator, or `MPI.UNDEFINED`."""
        require_mpi("comparing the nodes of two communicators")
        ours, theirs = self._context.comm.Get_group(), context.comm.Get_group()
        ranks = ours.Translate_ranks(list(self._grid.ranks), theirs)
        ours.Free()
        theirs.Free()
        return ranks

    def reshape(self, *shape: Any) -> "Nodes":
        """The same nodes in another shape. Local.

        Parameters
        ----------
        *shape : int or sequence of int
            The new extents, one by one or as a sequence. Those of -1 are filled in.

        Returns
        -------
        Nodes
            The new grid.

        Examples
        --------
        >>> mw.Nodes().reshape(1, -1).shape == (1, MPI.COMM_WORLD.size)
        True
        """
        return self._on(self._grid.reshaped(shape[0] if len(shape) == 1 and is_sequence(shape[0]) else shape))

    def __getitem__(self, key: Any) -> "Nodes":
        """A subset, in rank order whatever the steps. `"*"` stands for this rank's own coordinate. Local."""
        picks, own = starred_subscripts(key, self.shape)
        mine = self._coords or (0,) * len(picks)
        return self._on(self._grid.subset([mine[k] if k in own else pick for k, pick in enumerate(picks)]))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Nodes) and (self._context, self._grid) == (other._context, other._grid)

    def __hash__(self) -> int:
        return hash(self._grid)

    def __repr__(self) -> str:
        subset = "" if self.size == self._context.size else f", ranks={self._grid.ranks}"
        return f"Nodes({self.shape}{subset})"


def _public_comms(context: Context) -> dict[Ranks, MPI.Intracomm]:
    return {}


def _sparse_exchanges(context: Context) -> dict[Ranks, SparseExchange]:
    return {}


def starred_subscripts(key: Any, shape: tuple[int, ...]) -> tuple[tuple[int | range, ...], set[int]]:
    """What a key selects, taking each "*" for the whole axis, and the axes that have one."""
    entries = key if isinstance(key, tuple) else (key,)
    stars = {k for k, entry in enumerate(entries) if isinstance(entry, str) and entry == "*"}
    picks = subscripts(tuple(slice(None) if k in stars else entry for k, entry in enumerate(entries)), shape)
    dots = next((k for k, entry in enumerate(entries) if entry is Ellipsis), len(entries))
    return picks, {k if k < dots else k + len(shape) - len(entries) for k in stars}


def as_nodes(name: str, value: object) -> Nodes:
    """Nodes as they are, a Cartcomm's ranks in its shape, or another communicator's in a line."""
    if isinstance(value, Nodes):
        return value
    if not isinstance(value, MPI.Comm):
        raise TypeError(f"{name}={value!r}: pass mw.Nodes or an mpi4py communicator")
    require_mpi_for(value, "use of a communicator", in_child_too=True)
    cartesian = value and value.Get_topology() == MPI.CART
    return Nodes((cartesian and MPI.Cartcomm(value).dims) or -1, value)

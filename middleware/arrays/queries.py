"""Who owns which index: the questions that templates and arrays both answer."""

from typing import Any

import numpy as np
from mpi4py import MPI
from numpy.typing import NDArray

from ..geometry.arguments import flag, flags, is_sequence, position
from ..geometry.distributions import Distribution
from ..geometry.layout import Layout
from ..geometry.loops import Iterations
from .ghost_lists import needed_rows
from .index_arrays import has_arrays, located, node_numbers
from .nodes import Nodes


class Distributed:
    """An index space spread over nodes. Ranks are numbered among those nodes, as in `nodes.comm`."""

    _layout: Layout
    _nodes: Nodes
    _periodic: object = False

    @property
    def _coords(self) -> tuple[int, ...] | None:
        return self._nodes.coords

    @property
    def nodes(self) -> Nodes:
        """The nodes that it is spread over. Local."""
        return self._nodes

    @property
    def shape(self) -> tuple[int, ...]:
        """The global shape. Local."""
        return self._layout.shape

    @property
    def ndim(self) -> int:
        """The number of axes. Local."""
        return self._layout.ndim

    @property
    def dist(self) -> tuple[Distribution, ...]:
        """The distribution of each axis. Local."""
        return tuple(axis.distribution for axis in self._layout.axes)

    @property
    def node_axes(self) -> tuple[int | None, ...]:
        """For each axis, the axis of the nodes that splits it, or None. Local."""
        return tuple(axis.grid_axis for axis in self._layout.axes)

    @property
    def local_shape(self) -> tuple[int, ...]:
        """How many indices this rank owns along each axis. Local."""
        return self._layout.local_shape(self._coords)

    def indices(self, *, padded: bool = False, rank: int | None = None) -> tuple[NDArray[np.intp], ...]:
        """This rank's global indices along each axis, shaped to broadcast as by `np.ix_`. Local.

        Parameters
        ----------
        padded : bool
            Gives those of `padded`, which run past the ends or end with its ghosts, not those of `local`.
        rank : int, optional
            Gives those of the node with this number, with no communication.

        Returns
        -------
        tuple of ndarray
            An array of indices per axis.

        Examples
        --------
        >>> mw.zeros(mw.Template(3, "*"), shadow=1).indices(padded=True)
        (array([-1,  0,  1,  2,  3]),)
        """
        coords, axes, padded = self._coords, self._layout.axes, flag("padded", padded)
        if rank is not None:
            coords = self._layout.grid.coords_of(
                self._layout.grid.ranks[position("rank", rank, self._nodes.size)]
            )
        if padded and coords != self._coords and self._layout.has_ghosts:
            raise ValueError(f"rank={rank} with padded=True: only that rank knows its ghosts; leave one out")
        if coords is None:
            return np.ix_(*(np.arange(-axis.lo * padded, axis.hi * padded) for axis in axes))
        indices = [(axis.padded_indices if padded else axis.indices)(axis.coord(coords)) for axis in axes]
        if padded and self._layout.has_ghosts:
            indices[0] = np.concatenate([indices[0], needed_rows(axes[0], axes[0].ghost_lists)])
        return np.ix_(*indices)

    def owner(self, index: Any) -> Any:
        """The rank that owns a global index; of several replicas, the one in line with this rank. Local.

        Parameters
        ----------
        index : int, sequence of int, or tuple of arrays
            A global index: an integer per axis. Negative ones count from the end. In a tuple, some or all may
            be integer arrays, which are broadcast together.

        Returns
        -------
        int or ndarray
            The owner's number among the nodes, for each cell.

        Examples
        --------
        >>> mw.Template((8, 6)).owner((0, 5))
        0
        """
        if has_arrays(index):
            return node_numbers(self._layout, located(self._layout, index)[0], self._coords)
        return self._number(self._layout.owner(_cell("index", index, self.shape), self._coords))

    def local_index(self, index: Any) -> tuple[Any, ...]:
        """Where a global index lies among its owner's cells, as an index into `local`. Local.

        Parameters
        ----------
        index : int, sequence of int, or tuple of arrays
            A global index, or many, as for `owner`. Any rank may own them.

        Returns
        -------
        tuple of int, or of ndarray
            The index into the owner's `local`.

        Examples
        --------
        >>> mw.Template((8, 6), [mw.Cyclic(2), "*"]).local_index((1, -1))
        (1, 5)
        """
        if has_arrays(index):
            return tuple(located(self._layout, index)[1])
        pairs = zip(self._layout.axes, _cell("index", index, self.shape), strict=True)
        return tuple(axis.below(axis.owner(i), i) for axis, i in pairs)

    def global_index(self, index: Any) -> tuple[int, ...]:
        """The global index of one of this rank's cells, given as an index into `local`. Local.

        Parameters
        ----------
        index : int or sequence of int
            An integer per axis of `local`. Negative ones count from the end.

        Returns
        -------
        tuple of int
            The global index.

        Examples
        --------
        >>> template = mw.Template(8, ["cyclic"])
        >>> template.global_index(0) == (template.nodes.rank,)
        True
        """
        pairs = zip(self._layout.axes, _cell("local index", index, self.local_shape), strict=True)
        return tuple(axis.global_index(axis.coord(self._coords or ()), i) for axis, i in pairs)

    def neighbors(self, axis: int, periodic: Any = ...) -> tuple[int, int]:
        """The owners of the cells just before and just after this rank's along an axis. Local.

        Ranks that own nothing are passed over.

        Parameters
        ----------
        axis : int
            The axis of the index space to look along.
        periodic : bool or sequence of bool
            Wraps all axes, or each. By default an array wraps as its halo calls do, and a template does not.

        Returns
        -------
        tuple of int
            The ranks before and after. Where there is no such cell, the rank is `MPI.PROC_NULL`.

        Examples
        --------
        >>> template = mw.Template(8)
        >>> before, after = template.neighbors(0, periodic=True)
        >>> after == (template.nodes.rank + 1) % template.nodes.size
        True
        """
        axis = position("axis", axis, self.ndim)
        wraps = flags("periodic", self._periodic if periodic is ... else periodic, self.ndim)[axis]
        if not all(self.local_shape):
            return MPI.PROC_NULL, MPI.PROC_NULL
        first, last = (self.global_index((end,) * self.ndim) for end in (0, -1))
        size, period = self.shape[axis], self._layout.axes[axis].period
        before, after = (
            self.owner((*first[:axis], i if 0 <= i < size else i % period, *first[axis + 1 :]))
            if wraps or 0 <= i < size
            else MPI.PROC_NULL
            for i in (first[axis] - 1, last[axis] + 1)
        )
        return before, after

    def loop(
        self, *ranges: Any, expand: Any = 0, margin: Any = None, unbound: Any = False, offset: Any = 0
    ) -> Iterations:
        """The iterations of a global loop nest whose element, at index + `offset`, this rank owns. Local.

        Parameters
        ----------
        *ranges : range, slice, int or None
            For each axis, a range or a slice (a loop), an integer (fixed) or None (no loop variable). No
            entry at all loops over every axis.
        expand : int or sequence
            Widens this rank's part by a width or `(lo, hi)`, for all loops or each. Negative widths shrink
            it.
        margin : int or sequence, optional
            In place of `expand`: gives just what that `expand` would add or remove.
        unbound : bool or sequence of bool
            Lets the widened part reach beyond the global loop, for all axes or each.
        offset : int or sequence of int
            Iteration i runs on the owner of element `i + offset`, for all loops or each.

        Returns
        -------
        Iterations
            It yields global indices in the serial order. Its `boxes` hold the same iterations as slices.

        Examples
        --------
        >>> u = mw.zeros(6, int)
        >>> for i in u.loop(range(1, 6, 2)):
        ...     u.local[u.local_index(i)] = i
        >>> u.gather(root=None)
        array([0, 1, 0, 3, 0, 5])
        """
        return Iterations(self._layout, self._coords, ranges, expand, margin, unbound, offset)

    def _number(self, rank: int) -> int:
        return self._layout.grid.ranks.index(rank)

    def _placement(self) -> str:
        """The part of a repr that says where the cells are."""
        text = f"dist={self.dist}, onto={self._nodes}"
        used = [axis for axis in self.node_axes if axis is not None]
        if used != list(range(len(self._nodes.shape))):
            text += f", node_axes={self.node_axes}"
        if any(axis.size != axis.split.size for axis in self._layout.axes):
            text += f", offset={tuple(axis.offset for axis in self._layout.axes)}"
            text += f", within={tuple(axis.split.size for axis in self._layout.axes)}"
        if staggered := tuple(k for k, axis in enumerate(self._layout.axes) if axis.staggered):
            text += f", staggered={staggered}"
        return text


def _cell(name: str, index: Any, shape: tuple[int, ...]) -> tuple[int, ...]:
    entries = tuple(index) if is_sequence(index) else (index,)
    many = ", or a tuple with an array per axis" * (name == "index")
    if any(map(is_sequence, entries)):
        raise TypeError(f"{name} has the entry {next(filter(is_sequence, entries))!r}; give an integer{many}")
    if len(entries) != len(shape):
        raise IndexError(f"{name} {index!r} does not fit the shape {shape}; give one integer per axis{many}")
    return tuple(position(name, entry, size) for entry, size in zip(entries, shape, strict=True))

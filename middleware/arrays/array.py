"""Distributed arrays."""

from dataclasses import replace
from functools import cached_property
from typing import Any, NoReturn

import numpy as np
from mpi4py import MPI
from numpy.typing import ArrayLike, DTypeLike, NDArray

from ..binding.replay import Action, replayed
from ..files.checkpoints import load, save
from ..files.jobs import Path
from ..geometry.halo_options import selected_widths
from ..geometry.overlap import Slices, boundary_boxes, inner_box
from ..gpu.devices import assign, device_name, device_of
from .adoption import template_of_blocks
from .creation import Blueprint, Shadow, create
from .gathering import gather, scatter
from .halo import REDUCE_SHADOW, REFLECT
from .halo_patterns import halo_call
from .memory import as_array, is_array, refuse_wrapped_gpu_memory
from .mistaken_attributes import MistakenForOption
from .nodes import Nodes
from .onesided_gmove import expose
from .queries import Distributed
from .scattered import put, take
from .seams import Outside, beyond
from .sections import ArraySection, Subscriptable
from .share import Share
from .storage import with_file
from .tasks import task
from .template import Alignment, Template, as_template
from .totals import Number, Totals


class Array(Distributed, Subscriptable):
    """An array spread over nodes, with shadow cells around each block.

    Collective over the template's nodes; other executing nodes get an empty array.

    Parameters
    ----------
    template : Template or shape
        How the cells are spread. A shape is spread evenly over the executing nodes.
    shadow : int, sequence or Ghosts
        The shadow's width, or an entry per axis: an integer, `(lo, hi)` or "full". Or else an `mw.Ghosts`.
    data : array, optional
        This rank's block with its shadows, which is used in place, whatever its strides: a NumPy array, a
        CuPy array or a PyTorch tensor. Without it, zeros are allocated.
    dtype : dtype, optional
        The type of a cell: float64 by default. With `data`, it must be that of `data`.
    order : str
        The memory order of the zeros: "C" or "F".
    device : str, int or device, optional
        Where the zeros are: "cpu" (the default), "cuda" or "cuda:N". With `data`, it must be where that is.
    periodic, wall : optional
        The array's defaults for every halo call; see `reflect`.

    Examples
    --------
    >>> template = mw.Template(8)
    >>> block = np.ones(template.local_shape[0] + 2)
    >>> mw.Array(template, shadow=1, data=block).padded is block
    True
    """

    # Sections call these two, whose modules they cannot import.
    _gather, _with_file = staticmethod(gather), staticmethod(with_file)
    periodic, wall = MistakenForOption(), MistakenForOption()

    def __init__(
        self,
        template: Any,
        shadow: Any = 0,
        data: Any = None,
        *,
        dtype: DTypeLike | None = None,
        order: str = "C",
        device: Any = None,
        periodic: Any = False,
        wall: Any = None,
    ) -> None:
        self._template = as_template(template)
        self._take(*create(self._template, shadow, data, dtype, order, device, (periodic, wall)))

    def _twin(self, role: str, padded: NDArray[Any]) -> "Array":
        """An array like this one in other memory. Local, as every rank gives it the same `role`."""
        twin = Array.__new__(Array)
        twin._template = self._template
        identity, subject = (self._share.identity, role), f"the {role} of {self._share.subject}"
        twin._take(self._blueprint, replace(self._share, padded=padded, identity=identity, subject=subject))
        return twin

    def _take(self, blueprint: Blueprint, share: Share) -> None:
        self._blueprint, self._share, self._layout, self._nodes = blueprint, share, share.layout, share.nodes
        (self._selection, self._code), self._periodic = blueprint.whole, share.periodic
        self._local = None if blueprint.owned is None else share.padded[blueprint.owned]

    @classmethod
    def from_local(
        cls,
        padded: Any,
        shadow: Any,
        nodes: Nodes | MPI.Comm | None = None,
        *,
        periodic: Any = False,
        wall: Any = None,
        outer_shadow: Any = True,
    ) -> "Array":
        """Adopt each rank's block, shadows included, and work out the template from their sizes.

        Collective over the nodes, and for them only.

        Parameters
        ----------
        padded : array
            This rank's block with its shadows, which is used in place.
        shadow : int or sequence
            The widths that `padded` includes, as for `Array`, but not "full".
        nodes : Nodes or MPI.Comm, optional
            Their axes, which may be those of a `Cartcomm`, split the leading axes. By default the executing
            nodes split the first.
        periodic, wall : optional
            The array's defaults for every halo call; see `reflect`.
        outer_shadow : bool or sequence of bool
            With False, for all axes or each, `padded` stops at the global ends. No wall or wrap fits there.

        Returns
        -------
        Array
            An array whose `padded` is that memory.

        Examples
        --------
        >>> u = mw.Array.from_local(np.zeros((3 + 2, 5 + 2)), shadow=1)
        >>> u.shape == (3 * u.nodes.size, 5)
        True
        """
        template, outer = template_of_blocks(padded, shadow, nodes, outer_shadow)
        with task(template.nodes):
            return cls(template, Shadow(shadow, outer), padded, periodic=periodic, wall=wall)

    @property
    def template(self) -> Template:
        """The template, to make more arrays like this one. Local."""
        return self._template

    @property
    def alignment(self) -> Alignment:
        """That of its template. Local."""
        return self._template.alignment

    @property
    def dtype(self) -> np.dtype[Any]:
        """The type of a cell. Local."""
        return self.padded.dtype

    @property
    def device(self) -> str:
        """Where this rank's cells are: "cpu" or "cuda:N". Local."""
        return device_name(device_of(self.padded))

    @property
    def shadow(self) -> Any:
        """For each axis, `(lo, hi)` or "full"; or else the array's `Ghosts`. Local."""
        return self._share.ghosts or self._layout.shadow

    @property
    def padded(self) -> NDArray[Any]:
        """This rank's cells with their shadows, as a NumPy or CuPy array. Assigning writes into it. Local."""
        return self._share.padded

    @padded.setter
    def padded(self, values: ArrayLike) -> None:
        if values is not self.padded:
            _store(self.padded, values)

    @property
    def local(self) -> NDArray[Any]:
        """The cells that this rank owns, as a view of `padded`. Assigning writes into it. Local."""
        if self._local is None:
            raise ValueError(
                f"{self} has no view of its own cells, which lie in runs within the full shadow; "
                "index `padded` with the array's indices()"
            )
        return self._local

    @local.setter
    def local(self, values: ArrayLike) -> None:
        if values is not self.local:
            _store(self.local, values)

    @replayed
    def reflect(
        self,
        width: Any = None,
        periodic: Any = ...,
        orthogonal: bool = False,
        async_id: int | None = None,
        wall: Any = ...,
        *,
        seams: Any = None,
    ) -> Action:
        """Set each shadow cell to the owned cell with the same global index. Collective over the nodes.

        Parameters
        ----------
        width : int or sequence, optional
            Selects the innermost layers. It is spelled like `shadow`, and is the whole shadow by default.
        periodic : bool or sequence of bool, optional
            Wraps all axes, or each. By default, as the array was made: none, unless it was told to.
        orthogonal : bool
            Skips edges and corners.
        async_id : int, optional
            With one, the call returns at once, and `wait_async` completes it.
        wall : scalar, str or sequence, optional
            Fills beyond the ends that do not wrap: a `Dirichlet`, a `Neumann`, or as `np.pad` does, a value,
            "edge", "symmetric" or "reflect". Give one for all, or per axis and side. None leaves those cells
            alone. By default, as the array was made.
        seams : list of Seam, optional
            They fill cells beyond the ends from other places. Walls fill what they leave.

        Examples
        --------
        >>> u = mw.zeros(8, shadow=1)
        >>> u.local = 5
        >>> u.reflect(periodic=True)
        >>> assert (u.padded == 5).all()
        """
        return halo_call(REFLECT, self._share, async_id, (width, periodic, orthogonal, wall, seams))

    @replayed
    def reduce_shadow(
        self,
        width: Any = None,
        periodic: Any = ...,
        orthogonal: bool = False,
        async_id: int | None = None,
        wall: Any = ...,
        *,
        seams: Any = None,
    ) -> Action:
        """Add each shadow cell to the cell that `reflect` would fill it from. Collective over the nodes.

        Shadows keep their values, and those with no source cell are ignored.

        Parameters
        ----------
        width : int or sequence, optional
            Selects the innermost layers. It is spelled like `shadow`, and is the whole shadow by default.
        periodic : bool or sequence of bool, optional
            Wraps all axes, or each. By default, as the array was made: none, unless it was told to.
        orthogonal : bool
            Skips edges and corners.
        async_id : int, optional
            With one, the call returns at once, and `wait_async` completes it.
        wall : scalar, str or sequence, optional
            As in `reflect`. Mirrored and repeated cells are added to their sources; constant ones are
            ignored. Those of a `Dirichlet` wall are subtracted.
        seams : list of Seam, optional
            As in `reflect`. Their cells are added to their sources, times their sign.

        Examples
        --------
        >>> u = mw.zeros(8, shadow=1)
        >>> u.padded = 1
        >>> u.reduce_shadow(periodic=True)
        >>> assert u.local[0] == u.local[-1] == 2
        """
        return halo_call(REDUCE_SHADOW, self._share, async_id, (width, periodic, orthogonal, wall, seams))

    def beyond(self, axis: int, side: str) -> Outside:
        """The global cells past one end, as deep as the shadow and in ascending order, for a `Seam`. Local.

        Parameters
        ----------
        axis : int
            The axis that ends there. The section is whole along the others.
        side : str
            "lo" or "hi".

        Returns
        -------
        section
            It may be subscripted and transposed.

        Examples
        --------
        >>> mw.zeros((8, 6), shadow=2).beyond(0, "hi").shape
        (2, 6)
        """
        return beyond(self._share, axis, side)

    def inner(self, width: Any = None) -> Slices:
        """Slices of `local` for the cells whose stencil, reaching `width`, touches no shadow. Local.

        Parameters
        ----------
        width : int or sequence, optional
            The stencil's reach. It is spelled as in `reflect`, and is the whole shadow by default.

        Returns
        -------
        tuple of slice
            A slice per axis.

        Examples
        --------
        >>> u = mw.zeros(16, shadow=1)
        >>> u.local[u.inner()].size == u.local.size - 2
        True
        """
        if self._share.ghosts:
            raise ValueError(
                f"{self} has ghosts, so only its mesh tells which rows need none: those whose neighbours' "
                "local_index is below len(local)"
            )
        widths = zip(selected_widths(self._layout, width), self.shape, strict=True)
        return inner_box(
            self.local_shape, [(size, size) if each == "full" else each for each, size in widths]
        )

    def boundary(self, width: Any = None) -> list[Slices]:
        """Disjoint boxes, each a tuple of slices of `local`, with all cells outside `inner(width)`. Local.

        Parameters
        ----------
        width : int or sequence, optional
            The stencil's reach, as in `inner`.

        Returns
        -------
        list of tuple of slice
            The boxes.

        Examples
        --------
        >>> u = mw.zeros(16, shadow=1)
        >>> [u.local[box].size for box in u.boundary()]
        [1, 1]
        """
        return boundary_boxes(self.local_shape, self.inner(width))

    @cached_property
    def _totals(self) -> Totals:
        return Totals(self._share, self._local)

    def sum(self) -> Number | None:
        """The sum of all cells, with the same bits for any layout and rank count. Collective over the nodes.

        Returns
        -------
        int, float or complex
            For floats, the exact sum rounded once, as by `math.fsum`. Integers are summed exactly. Ranks
            that are none of the nodes get None.

        Examples
        --------
        >>> u = mw.zeros(10)
        >>> u.local = 0.1
        >>> u.sum()
        1.0
        """
        return self._totals.sum()

    def dot(self, other: "Array") -> Number | None:
        """The `sum` of the products of two arrays' cells, each rounded to float64. Collective over the nodes.

        Parameters
        ----------
        other : Array
            One with an equal template. It may have other shadows and another dtype.

        Returns
        -------
        int, float or complex
            As `sum` does. This array is conjugated, as by `np.vdot`.

        Examples
        --------
        >>> u = mw.zeros(8, int)
        >>> u.local = 3
        >>> u.dot(u)
        72
        """
        if not isinstance(other, Array):
            raise TypeError(
                f"other is of type {type(other).__name__}; pass an mw.Array with the same template"
            )
        if other._template is not self._template and other._template != self._template:
            raise ValueError(
                f"other has {other._template}, not {self._template}; gmove it into an array of that"
            )
        return self._totals.dot(other._totals)

    def min(self) -> Number | None:
        """The smallest cell, or NaN if there is one. Collective over the nodes; other ranks get None."""
        return self._totals.extreme("min")

    def max(self) -> Number | None:
        """The largest cell, or NaN if there is one. Collective over the nodes; other ranks get None."""
        return self._totals.extreme("max")

    def gather(self, root: int | None = 0) -> NDArray[Any] | None:
        """Collect the whole array on one node, or on all. Collective over the nodes.

        Parameters
        ----------
        root : int or None
            The number of the node that gets it, or None for every node.

        Returns
        -------
        ndarray or None
            A new NumPy array, without shadows. Other ranks get None.

        Examples
        --------
        >>> u = mw.zeros(4, int)
        >>> u.local = u.indices()[0]
        >>> u.gather(root=None)
        array([0, 1, 2, 3])
        """
        return gather(self._share, self._selection, root)

    def scatter(self, whole: ArrayLike | None, root: int | None = 0) -> None:
        """Set the owned cells from a whole array. Collective over the nodes.

        Parameters
        ----------
        whole : array_like or None
            The values, in the global shape. Only the root needs them.
        root : int or None
            The number of the node that has `whole`, or None if each has it.

        Examples
        --------
        >>> u = mw.zeros(4)
        >>> u.scatter(np.arange(4.0) if u.nodes.rank == 0 else None)
        >>> assert (u.local == u.indices()[0]).all()
        """
        scatter(self._share, whole, root)

    def take(self, index: Any) -> NDArray[Any] | None:
        """Read any cells, wherever they are. Collective over the nodes, each with an index of its own.

        Parameters
        ----------
        index : tuple of array_like
            Global indices, in an integer array per axis. They are broadcast together, and may be empty.
            Negative ones count from the end.

        Returns
        -------
        array or None
            Those cells, in the shape of the index and on this array's device. Other ranks get None.

        Examples
        --------
        >>> u = mw.zeros(8, int)
        >>> u.local = 10 * u.indices()[0]
        >>> u.take(([7, 0, 7],))
        array([70,  0, 70])
        """
        return take(self._share, index)

    def put(self, index: Any, values: Any, op: str = "set") -> None:
        """Write any cells, wherever they are. Collective over the nodes, each with an index of its own.

        Entries take effect in the order of the nodes, then in each node's own. Shadows are left alone.

        Parameters
        ----------
        index : tuple of array_like
            As in `take`.
        values : array_like
            They are broadcast to the shape of the index.
        op : str
            "set", so that a cell keeps its last entry; or "sum", which adds them all to it.

        Examples
        --------
        >>> u = mw.zeros(4, int)
        >>> u.put(([0, 3, 3],), 1, op="sum")
        >>> assert u.gather(root=None).tolist() == [u.nodes.size, 0, 0, 2 * u.nodes.size]
        """
        put(self._share, index, values, op)

    def save(self, path: Path) -> None:
        """Write a `.npy` file, which replaces `path` only once it is whole. Collective over the nodes.

        Parameters
        ----------
        path : str, bytes or Path
            The same on all nodes, on a file system that they share. No `.npy` is appended.

        Examples
        --------
        >>> mw.zeros((6, 8), shadow=1).save("u.npy")
        >>> np.load("u.npy").shape
        (6, 8)
        """
        with_file(save, self._share, self._selection, path)

    def load(self, path: Path) -> None:
        """Set the owned cells from a `.npy` file of this shape and dtype. Collective over the nodes.

        Parameters
        ----------
        path : str, bytes or Path
            The same on all nodes, on a file system that they share. Any distribution may have saved it.

        Examples
        --------
        >>> mw.zeros(8).save("u.npy")
        >>> v = mw.zeros(mw.Template(8, ["cyclic"]))
        >>> v.load("u.npy")
        """
        with_file(load, self._share, self._selection, path)

    def expose(self) -> None:
        """Let tasks reach this array with `gmove(..., mode="in")` or "out", while its owners make no call.

        It takes an MPI window for as long as the array lives. Collective over the executing nodes.

        Examples
        --------
        >>> u = mw.zeros(8)
        >>> u.expose()
        >>> with mw.task(u.nodes[0]) as member:
        ...     if member:
        ...         mw.gmove(u[7], 1, mode="out")
        >>> mw.sync_all()
        """
        expose(self._share)

    def _as_section(self) -> ArraySection:
        return ArraySection(self, self._selection)

    def __array__(self, *_: object, **__: object) -> NoReturn:
        raise TypeError(f"{self} is spread over ranks; pass its .local or .padded, or gather() it")

    def __reduce__(self) -> NoReturn:
        raise TypeError(f"{self} cannot be copied or pickled; make another from its .template, or save() it")

    def __repr__(self) -> str:
        return f"Array({self.shape}, dtype={self.dtype}, shadow={self.shadow}, {self._placement()})"


def _store(cells: NDArray[Any], values: object) -> None:
    refuse_wrapped_gpu_memory("the value", values)
    is_plain = isinstance(values, np.ndarray) or not is_array(values)
    try:
        assign(cells, values if is_plain else as_array("the value", values))
    except ValueError as error:
        if getattr(values, "shape", cells.shape) != cells.shape:
            error.add_note("These are one rank's cells. Take whole[u.indices()], or use u.scatter(whole).")
        raise


def zeros(
    template_or_shape: Any,
    dtype: DTypeLike = float,
    shadow: Any = 0,
    order: str = "C",
    device: Any = None,
    *,
    periodic: Any = False,
    wall: Any = None,
) -> Array:
    """An `Array` of zeros. Collective over the nodes.

    Parameters
    ----------
    template_or_shape : Template or shape
        How the cells are spread. A shape is spread evenly over the executing nodes.
    dtype : dtype
        The type of a cell.
    shadow : int, sequence or Ghosts
        The shadow's width, or an entry per axis: an integer, `(lo, hi)` or "full". Or else an `mw.Ghosts`.
    order : str
        The memory order: "C" or "F".
    device : str, int or device, optional
        Where the cells are: "cpu" (the default), "cuda" or "cuda:N".
    periodic, wall : optional
        The array's defaults for every halo call; see `Array.reflect`.

    Returns
    -------
    Array
        The new array, whose shadows are zero too.

    Examples
    --------
    >>> u = mw.zeros((8, 6), np.float32, shadow=[1, (0, 2)])
    >>> u.shadow
    ((1, 1), (0, 2))
    """
    return Array(
        template_or_shape, shadow, dtype=dtype, order=order, device=device, periodic=periodic, wall=wall
    )

"""Coarrays: an array of one shape on every node, which any node reads and writes on any other."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Literal, NoReturn

import numpy as np
from mpi4py import MPI
from numpy.typing import ArrayLike, DTypeLike, NDArray

from ..arrays.memory import checked_dtype, refuse_wrapped_gpu_memory
from ..arrays.nodes import Nodes, as_nodes
from ..arrays.tasks import require_members
from ..binding import _core
from ..collectives.calls import node_number
from ..context.agreement import agreeing
from ..context.window import Window
from ..context.window_pool import sync_windows
from ..geometry.arguments import extents, flag, integer, is_sequence, position
from ..geometry.plan import Loop, Section
from ..geometry.selection import Selection
from ..requests.errors import Error
from ..requests.lifetime import require_mpi


class Coarray:
    """Zeros of one shape on each of some nodes, its images.

    `a.local` is this image's array, and `a[k][key]` reads or writes image k's while k makes no call.
    Collective over the nodes, and for them only.

    Parameters
    ----------
    shape : int or sequence of int
        The shape on each image: by default, a single cell.
    dtype : dtype
        The type of a cell.
    nodes : Nodes or MPI.Comm, optional
        The images: by default, the executing nodes.

    Examples
    --------
    >>> a = mw.Coarray(3, int)
    >>> right = (a.nodes.rank + 1) % a.nodes.size
    >>> a[right][1] = 7
    >>> mw.sync_all()
    >>> a.local
    array([0, 7, 0])
    """

    def __init__(
        self, shape: Any = (), dtype: DTypeLike = float, nodes: Nodes | MPI.Comm | None = None
    ) -> None:
        require_mpi("making a coarray")
        self._nodes = nodes = Nodes() if nodes is None else as_nodes("nodes", nodes)
        require_members("making a coarray", nodes)
        if not nodes.is_member:
            raise ValueError(f"nodes={nodes} lacks this rank; make the coarray under `if nodes.is_member:`")
        context, ranks = nodes._context, nodes._grid.ranks
        with agreeing(nodes._private_comm(), "making a coarray") as shown:
            shown["shape"] = sizes = () if is_sequence(shape) and not len(shape) else extents("shape", shape)
            shown["dtype"] = cell = checked_dtype(dtype)
        subject = (
            f"coarray {context.next_serial(('coarray', ranks))} ({' x '.join(map(str, sizes)) or 1} {cell})"
        )
        self._window = Window(context, ranks, subject).allocate(sizes, cell)
        self._held: set[tuple[int, int]] = set()

    @property
    def local(self) -> NDArray[Any]:
        """This image's cells, as a plain ndarray. Assigning writes into it. Local."""
        return self._window.local

    @local.setter
    def local(self, values: ArrayLike) -> None:
        if values is not self.local:
            refuse_wrapped_gpu_memory("the value", values)
            self.local[...] = values

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape on each image. Local."""
        return self.local.shape

    @property
    def dtype(self) -> np.dtype[Any]:
        """The type of a cell. Local."""
        return self.local.dtype

    @property
    def nodes(self) -> Nodes:
        """The images, which are numbered as `nodes.rank` says. Local."""
        return self._nodes

    def __getitem__(self, image: Any) -> "Image":
        """The array on one image: by its number, its coordinates in the nodes, or as one node. Local."""
        shape = self._nodes.shape
        if isinstance(image, tuple) and len(image) == len(shape):
            coords = [position("a coordinate of image", *each) for each in zip(image, shape, strict=True)]
            return Image(self, int(np.ravel_multi_index(coords, shape)))
        if isinstance(image, tuple | slice):
            raise TypeError(
                f"image={image!r}: name one image and then the cells, as in a[image][key]; "
                f"its coordinates need an integer for each axis of the nodes' shape, {shape}"
            )
        return Image(self, node_number("image", image, self._nodes))

    def __setitem__(self, image: object, values: object) -> NoReturn:
        raise TypeError(
            "name the image and then the cells, as in a[image][...] = values, or assign to a.local"
        )

    def __array__(self, *_: object, **__: object) -> NoReturn:
        raise TypeError(f"{self} is on several images; pass its .local, or one image's cells a[image][...]")

    def __reduce__(self) -> NoReturn:
        raise TypeError(f"{self} cannot be copied or pickled; make another, and assign to its .local")

    def free(self) -> None:
        """End access by other images; `local` stays usable. It is optional. Collective over the nodes."""
        require_mpi("freeing a coarray")
        require_members("freeing a coarray", self._nodes)
        self._window.free()

    def __repr__(self) -> str:
        return f"Coarray({self.shape}, dtype={self.dtype}, nodes={self._nodes})"


class Image:
    """What `coarray[k]` gives. Every method is local, and is complete when it returns.

    The `index` of an atomic or a lock names one cell of an integer coarray; one of a single cell needs none.
    """

    def __init__(self, coarray: Coarray, number: int) -> None:
        self._coarray, self._number, self._window = coarray, number, coarray._window
        self._rank = self._window.ranks[number]

    def __getitem__(self, key: Any) -> Any:
        """A copy of the cells that NumPy's basic indexing selects. Local."""
        selection, array = self._select(key), self._window.direct(self._rank)
        cells = np.empty(selection.shape, self._coarray.dtype)
        if array is not None:
            cells[...] = array[key]
        elif cells.size:
            section = _section(selection)
            self._window.get(self._rank, section, cells.reshape(section.shape)).Wait()
        return cells if cells.ndim else cells[()]

    def __setitem__(self, key: Any, values: ArrayLike) -> None:
        """Assign as NumPy does. The image may rely on the values once it has synchronised with us. Local."""
        refuse_wrapped_gpu_memory("the value", values)
        selection, array = self._select(key), self._window.direct(self._rank)
        if array is not None:
            array[key] = values
            return
        cells = np.empty(selection.shape, self._coarray.dtype)
        cells[...] = values
        if cells.size:
            section = _section(selection)
            self._window.put(self._rank, section, cells.reshape(section.shape)).Wait()

    def atomic_define(self, value: int, index: Any = None) -> None:
        """Store an integer at one stroke. Local.

        Parameters
        ----------
        value : int
            What to store. It must fit the dtype.
        index : int or tuple of int, optional
            The cell. A coarray of one cell needs none.

        Examples
        --------
        >>> flags = mw.Coarray(mw.Nodes().size, int)
        >>> flags[0].atomic_define(1, index=flags.nodes.rank)
        >>> mw.sync_all()
        """
        self._atomic("atomic_define", index, "r", value)

    def atomic_ref(self, index: Any = None) -> int:
        """Load an integer at one stroke. It advances pending requests, so a loop may poll with it. Local.

        Parameters
        ----------
        index : int or tuple of int, optional
            The cell. A coarray of one cell needs none.

        Returns
        -------
        int
            Its value.

        Examples
        --------
        >>> flags = mw.Coarray(4, int)
        >>> flags[0].atomic_ref(2)
        0
        >>> mw.sync_all()
        """
        value = self._atomic("atomic_ref", index, "=", 0)
        _let_others_run()
        return value

    def atomic_add(self, value: int, index: Any = None) -> int:
        """Add to an integer at one stroke, and return what it was before. Local.

        Parameters
        ----------
        value : int
            What to add. It must fit the dtype.
        index : int or tuple of int, optional
            The cell. A coarray of one cell needs none.

        Returns
        -------
        int
            The earlier value.

        Examples
        --------
        >>> tickets = mw.Coarray(dtype=int)
        >>> mine = tickets[0].atomic_add(1)  # another number on each image
        >>> mw.sync_all()
        """
        return self._atomic("atomic_add", index, "+", value)

    def lock(self, index: Any = None, blocking: bool = True) -> bool:
        """Take the lock, a cell that is 0 while free. Local.

        Parameters
        ----------
        index : int or tuple of int, optional
            The cell. A coarray of one cell needs none.
        blocking : bool
            Whether to wait while another image holds it.

        Returns
        -------
        bool
            Whether it was taken: always, if `blocking`.

        Examples
        --------
        >>> locks = mw.Coarray(4, int)
        >>> if locks[0].lock(2, blocking=False):
        ...     locks[0].unlock(2)
        >>> mw.sync_all()
        """
        cell, blocking = self._cell("lock", index), flag("blocking", blocking)
        if (self._number, cell) in self._coarray._held:
            raise Error(
                MPI.ERR_RMA_CONFLICT, f"{self._name(index)} is already held by this image: unlock it first"
            )

        def acquired() -> bool:
            return not self._window.atomic(self._rank, cell, "r", 1)

        if blocking:
            _core.wait_until(acquired, f"{self._name(index)} waiting for its holder to unlock it")
        elif not acquired():
            _let_others_run()
            return False
        self._coarray._held.add((self._number, cell))
        sync_windows()
        return True

    def unlock(self, index: Any = None) -> None:
        """Give back a lock that this image holds. Its next holder sees what we wrote under it. Local.

        Parameters
        ----------
        index : int or tuple of int, optional
            The cell. A coarray of one cell needs none.

        Examples
        --------
        >>> locks = mw.Coarray(4, int)
        >>> locks[0].lock(2)
        True
        >>> locks[0].unlock(2)
        >>> mw.sync_all()
        """
        cell = self._cell("unlock", index)
        if (self._number, cell) not in self._coarray._held:
            if self._window.atomic(self._rank, cell, "="):
                raise Error(
                    MPI.ERR_ACCESS, f"{self._name(index)} is held by another image, which must unlock it"
                )
            raise Error(MPI.ERR_RMA_SYNC, f"{self._name(index)} is not locked: lock it before unlocking it")
        sync_windows()
        self._window.atomic(self._rank, cell, "r", 0)
        self._coarray._held.remove((self._number, cell))
        _let_others_run()

    @contextmanager
    def locked(self, index: Any = None) -> Iterator[None]:
        """Hold the lock for a `with` block. Local.

        Parameters
        ----------
        index : int or tuple of int, optional
            The cell. A coarray of one cell needs none.

        Examples
        --------
        >>> lock, total = mw.Coarray(dtype=int), mw.Coarray()
        >>> with lock[0].locked():
        ...     total[0][...] += 0.5
        >>> mw.sync_all()
        """
        self.lock(index)
        try:
            yield
        finally:
            self.unlock(index)

    def _select(self, key: object) -> Selection:
        return Selection.whole(self._coarray.shape).narrowed(key)

    def _cell(self, operation: str, index: object) -> int:
        dtype, shape = self._coarray.dtype, self._coarray.shape
        if dtype.kind not in "iu" or dtype.itemsize < 4 or not dtype.isnative:
            raise TypeError(
                f"{operation} on dtype={dtype}: use a coarray of native 32-bit or 64-bit integers"
            )
        indices = self._select(... if index is None else index).indices
        if any(len(chosen) != 1 for chosen in indices):
            raise IndexError(f"{operation}: index={index!r} is not one cell of the shape {shape}")
        cell = 0
        for chosen, size in zip(indices, shape, strict=True):
            cell = cell * size + chosen.start
        return cell

    def _atomic(self, name: str, index: object, operation: Literal["r", "+", "="], value: object) -> int:
        cell, number = self._cell(name, index), integer("value", value)
        limits = np.iinfo(self._coarray.dtype)
        if not limits.min <= number <= limits.max:
            raise ValueError(f"{name}: value={number} does not fit in {limits.dtype}")
        before = self._window.atomic(self._rank, cell, operation, number % (1 << limits.bits))
        return before if before <= limits.max else before - (1 << limits.bits)

    def _name(self, index: object) -> str:
        return f"lock{'' if index is None else f' {index}'} on image {self._number} of {self._window.subject}"

    def __array__(self, *_: object, **__: object) -> NoReturn:
        raise TypeError(f"{self} holds no values; get them with [...]")

    def __repr__(self) -> str:
        return f"{self._coarray}[{self._number}]"


def _section(selection: Selection) -> Section:
    loops = tuple(Loop(axis, chosen.step, len(chosen)) for axis, chosen in enumerate(selection.indices))
    return Section(0, tuple(chosen.start for chosen in selection.indices), loops)


def _let_others_run() -> None:
    _core.progress()
    _core.give_way()

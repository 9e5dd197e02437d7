"""What subscripting a distributed array gives: a name for some of its cells."""

from functools import lru_cache
from hashlib import blake2b
from typing import Any, NoReturn

import numpy as np
from numpy.typing import NDArray

from ..binding import _core
from ..files.checkpoints import load, save
from ..files.jobs import Path
from ..geometry.selection import Selection
from .share import Share


@lru_cache(256)
def coded(selection: Selection) -> tuple[Selection, bytes]:
    """With the bytes that stand for it in the keys of binding/sections.c."""
    return selection, blake2b(repr(selection).encode(), digest_size=16).digest()


class Subscriptable(_core.Subscriptable):
    """An array, or a section of one. No operator communicates, so none reads or writes cells.

    A subscript gives the section, for `gmove`, that NumPy's basic indexing selects by global indices.
    """

    __slots__ = ()
    _share: Share
    _selection: Selection

    def _as_section(self) -> "ArraySection":
        raise NotImplementedError

    @property
    def T(self) -> "ArraySection":
        """The section of the same cells, with the axes reversed. Local."""
        return self.transpose()

    def transpose(self, *axes: Any) -> "ArraySection":
        """The section of the same cells, with the axes in another order. Local.

        Parameters
        ----------
        *axes : int
            As for `ndarray.transpose`. With none, the axes are reversed.

        Returns
        -------
        section
            A side of a `gmove`, or the source of a `Seam`.

        Examples
        --------
        >>> mw.zeros((4, 5, 6)).transpose(1, 0, 2).shape
        (5, 4, 6)
        """
        return ArraySection(self._as_section()._array, self._selection.transposed(axes))

    def _narrowed(self, key: object) -> tuple[Selection, bytes]:
        return coded(self._selection.narrowed(key))

    def __setitem__(self, key: Any, value: object) -> NoReturn:
        raise TypeError(
            "assigning to a section would communicate; write mw.gmove(u[key], value), or assign to u.local"
        )

    def __iter__(self) -> NoReturn:
        raise TypeError(f"{self} is spread over ranks; iterate over .local or .loop() of the array")


class ArraySection(Subscriptable):
    """Cells of a distributed array, for `gmove`, `gather` and files. It holds no values. Local."""

    __slots__ = ()

    def __init__(self, array: Any, selection: Selection) -> None:
        self._array, self._share = array, array._share
        self._selection, self._code = coded(selection)

    def _as_section(self) -> "ArraySection":
        return self

    @property
    def shape(self) -> tuple[int, ...]:
        """The global shape, without the axes that an integer dropped. Local."""
        return self._selection.shape

    @property
    def ndim(self) -> int:
        """The number of axes left. Local."""
        return len(self._selection.axes)

    @property
    def dtype(self) -> np.dtype[Any]:
        """The type of a cell. Local."""
        return self._share.padded.dtype

    def gather(self, root: int | None = 0) -> NDArray[Any] | None:
        """Collect the section on one node, or on all. Collective over the array's nodes.

        Parameters
        ----------
        root : int or None
            The number of the node that gets it, or None for every node.

        Returns
        -------
        ndarray or None
            A new NumPy array, of the section's shape. Other ranks get None.

        Examples
        --------
        >>> mw.zeros((4, 6, 8))[::2, :, -1].gather(root=None).shape
        (2, 6)
        """
        whole: NDArray[Any] | None = self._array._gather(self._share, self._selection, root)
        return whole

    def save(self, path: Path) -> None:
        """Write a `.npy` file of the section's shape, as `Array.save` does. Collective over its nodes.

        Parameters
        ----------
        path : str, bytes or Path
            The same on all nodes, on a file system that they share.

        Examples
        --------
        >>> mw.zeros((4, 6, 8))[:, :, -1].save("plane.npy")
        >>> np.load("plane.npy").shape
        (4, 6)
        """
        self._array._with_file(save, self._share, self._selection, path)

    def load(self, path: Path) -> None:
        """Set the section's cells from a `.npy` file, as `Array.load` does. Collective over its nodes.

        Parameters
        ----------
        path : str, bytes or Path
            A file of the section's shape and dtype, the same on all nodes.

        Examples
        --------
        >>> u = mw.zeros((4, 6))
        >>> u[0].save("row.npy")
        >>> u[-1].load("row.npy")
        """
        self._array._with_file(load, self._share, self._selection, path)

    def _refuse_values(self, *_: object, **__: object) -> NoReturn:
        raise TypeError(f"{self} holds no values; gather() it, or copy them with mw.gmove(ndarray, section)")

    __array__ = __bool__ = __float__ = __eq__ = __ne__ = _refuse_values

    def __repr__(self) -> str:
        return f"{self._array}{self._selection}"


_core.engine.section_type = ArraySection

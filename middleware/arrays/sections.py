"""What subscripting a distributed array gives: a name for some of its cells."""

from typing import Any, NoReturn

import numpy as np

from ..geometry.selection import Selection
from .share import Share


class Subscriptable:
    """An array, or a section of one. No operator communicates, so none reads or writes cells."""

    def _as_section(self) -> "ArraySection":
        raise NotImplementedError

    def __getitem__(self, key: Any) -> "ArraySection":
        """The section, for `gmove`, that NumPy's basic indexing selects by global indices. Local."""
        section = self._as_section()
        return ArraySection(section._array, section._selection.narrowed(key))

    def __setitem__(self, key: Any, value: object) -> NoReturn:
        raise TypeError(
            "assigning to a section would communicate; write mw.gmove(u[key], value), or assign to u.local"
        )

    def __iter__(self) -> NoReturn:
        raise TypeError(f"{self} is spread over ranks; iterate over .local or .loop() of the array")


class ArraySection(Subscriptable):
    """Cells of a distributed array, as a side of `gmove`. It holds no values. Local."""

    def __init__(self, array: Any, selection: Selection) -> None:
        self._array, self._selection = array, selection
        self._share: Share = array._share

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

    def _refuse_values(self, *_: object, **__: object) -> NoReturn:
        raise TypeError(f"{self} holds no values; copy them into an ndarray with mw.gmove(ndarray, section)")

    __array__ = __bool__ = __float__ = __eq__ = __ne__ = _refuse_values

    def __repr__(self) -> str:
        return f"{self._array}{self._selection}"

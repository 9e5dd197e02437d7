"""Where a section lies in memory. Programs, kernels, views and datatypes all start from this."""

from math import prod
from operator import ge, mul
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .plan import Section
from .row_lists import RowList


class Cells(NamedTuple):
    """Cell (i, j, ...) lies `offset + i * strides[0] + j * strides[1] + ...` bytes into array number `slot`.

    They hold no address, so they serve every array of the same shape and strides.
    If they are `listed`, `listed.rows[i]` stands for i.
    """

    slot: int
    dtype: np.dtype[Any]
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    section: Section | None = None

    @classmethod
    def of(cls, section: Section, array: Any, first_slot: int = 0) -> "Cells":
        """Only the shape, strides and dtype of `array` count. A section that leaves it is refused."""
        shape, strides = array.shape, array.strides
        low, high, steps = list(section.origin), list(section.origin), list[int]()
        for axis, step, length in section.loops:
            if length < 1 or (step and axis >= len(low)):
                raise ValueError(f"{section} is empty, or lacks one of its own axes")
            if section.listed and not steps:
                length = section.listed.stop
            if step:
                (low if step < 0 else high)[axis] += step * (length - 1)
            steps.append(step and step * strides[axis])
        if len(low) != len(shape) or min(low, default=0) < 0 or any(map(ge, high, shape)):
            raise IndexError(f"{section} reaches outside its array, of shape {shape}")
        offset = sum(map(mul, section.origin, strides))
        return cls(first_slot + section.slot, array.dtype, offset, section.shape, tuple(steps), section)

    @classmethod
    def packed(cls, slot: int, dtype: np.dtype[Any], offset: int, shape: tuple[int, ...]) -> "Cells":
        """Cells that follow one another. An axis of length 1 has no stride, so it can be broadcast."""
        strides = tuple(dtype.itemsize * prod(shape[k + 1 :]) * (n > 1) for k, n in enumerate(shape))
        return cls(slot, dtype, offset, shape, strides)

    @property
    def nbytes(self) -> int:
        return prod(self.shape) * self.dtype.itemsize

    @property
    def listed(self) -> RowList | None:
        return self.section.listed if self.section else None

    @property
    def view_shape(self) -> tuple[int, ...]:
        """An axis of length 1 comes first, which keeps a single cell an array."""
        return (1, self.listed.stop, *self.shape[1:]) if self.listed else (1, *self.shape)

    @property
    def picks(self) -> Any:
        """The index that finds these cells in their `view`."""
        return (slice(None), self.listed.rows) if self.listed else ...

    def view(self, array: NDArray[Any]) -> NDArray[Any]:
        """These cells of an ndarray; if they are listed, with all rows up to the highest."""
        address, is_read_only = array.__array_interface__["data"]
        interface = {
            "version": 3,
            "data": (address + self.offset, is_read_only),
            "typestr": f"|V{self.dtype.itemsize}",
            "shape": self.view_shape,
            "strides": (0, *self.strides),
        }
        return np.asarray(SimpleNamespace(__array_interface__=interface, base=array)).view(self.dtype)

"""Programs: functions of a buffer that pack sections into it, unpack them, or move them directly."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..geometry.plan import Section
from . import _core

Program = Callable[[Any], None]


class Cells(NamedTuple):
    array: NDArray[Any]
    section: Section

    @property
    def nbytes(self) -> int:
        return self.section.size * self.array.itemsize

    @property
    def offset(self) -> int:
        """Of the first cell from the array's own first, in bytes."""
        steps = zip(self.section.origin, self.array.strides, strict=True)
        return sum(index * stride for index, stride in steps)

    @property
    def strides(self) -> list[int]:
        """Of each loop, in bytes."""
        return [step and step * self.array.strides[axis] for axis, step, _ in self.section.loops]


class Step(NamedTuple):
    """An end that is None is the next place in the buffer."""

    target: Cells | None
    source: Cells | None


def build_program(steps: Sequence[Step], add: bool = False) -> Program:
    """No step's target may be another's source. With `add`, a target may repeat."""
    adds_in_core = all(_core_can_add(target.array.dtype) for target, _ in steps if add and target)
    compiled = compiled_program(steps, add and adds_in_core)  # checks the bounds for NumPy, too
    return compiled if adds_in_core else numpy_program(steps, add)


def can_drain(dtype: np.dtype[Any]) -> bool:
    return dtype.char in "fdFD" and dtype.isnative


def draining_program(steps: Sequence[tuple[Cells | None, Cells]]) -> Program:
    """Packs each source, or adds it to its target, and zeroes it in the same pass. None may repeat."""
    return _core.Program(
        tuple(
            (*target, *source, f"{target.array.dtype.kind}0") if target else (None, None, *source, "0")
            for target, source in steps
        )
    )


def _core_can_add(dtype: np.dtype[Any]) -> bool:
    return dtype.kind in "iufc" and dtype.isnative and dtype != np.float16


def compiled_program(steps: Sequence[Step], add: bool) -> Program:
    absent = (None, None)
    return _core.Program(
        tuple(
            (*(target or absent), *(source or absent), target.array.dtype.kind if add and target else "")
            for target, source in steps
        )
    )


def numpy_program(steps: Sequence[Step], add: bool) -> Program:
    """Serves the types that the core cannot add, and is the oracle for those it can."""

    def run(buffer: Any) -> None:
        offset = 0
        for target, source in steps:
            if target and source:
                _store(target, source.array[_indices(source.section)], add)
            elif cells := target or source:
                packed = np.ndarray(cells.section.shape, cells.array.dtype, buffer, offset)
                offset += packed.nbytes
                if target:
                    _store(target, packed, add)
                else:
                    packed[...] = cells.array[_indices(cells.section)]

    return run


def _indices(section: Section) -> tuple[NDArray[np.intp], ...]:
    indices = [np.full(section.shape, start, np.intp) for start in section.origin]
    for loop, counter in zip(section.loops, np.indices(section.shape, sparse=True), strict=True):
        if loop.step:
            indices[loop.axis] += loop.step * counter
    return tuple(indices)


def _store(target: Cells, values: NDArray[Any], add: bool) -> None:
    if add:
        np.add.at(target.array, _indices(target.section), values)
    else:
        target.array[_indices(target.section)] = values

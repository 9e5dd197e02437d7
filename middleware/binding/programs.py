"""Programs: lists of steps that copy or add cells, built once and run on any memory of the same layout."""

from collections.abc import Callable, Sequence
from enum import Flag, auto
from typing import Any, NamedTuple

import numpy as np

from ..geometry.cells import Cells
from . import _core

BUFFER = -1
"""The slot of the message buffer. The others are those of the work's arrays."""

Program = Callable[[Any, _core.Work], None]
"""Takes the buffer and the work that has the arrays."""


class Operation(Flag):
    COPY = 0
    ADD = auto()
    DRAIN = auto()
    """Also zero the source."""


class Step(NamedTuple):
    """`target[...] = source`, which may cast; or with ADD, `target[...] += source`."""

    target: Cells
    source: Cells
    operation: Operation = Operation.COPY


_INTEGER_SUMS = {1: _core.ADD_8, 2: _core.ADD_16, 4: _core.ADD_32, 8: _core.ADD_64}
_FLOAT_SUMS = {"f": _core.ADD_FLOAT, "d": _core.ADD_DOUBLE, "g": _core.ADD_LONG_DOUBLE}
_DRAINING_SUMS = {"f": _core.DRAIN_FLOAT, "d": _core.DRAIN_DOUBLE}


def can_drain(dtype: np.dtype[Any]) -> bool:
    return dtype.isnative and dtype.char.lower() in _DRAINING_SUMS


def build_program(steps: Sequence[Step], in_order: bool = False) -> Program | None:
    """Unless `in_order`, steps of one operation may run in any order. A sum's target may repeat."""
    moves = []
    for target, source, operation in steps:
        dtype = target.dtype
        if Operation.ADD not in operation:
            kernel: int | None = _core.TAKE if operation else _core.COPY
        elif dtype.kind in "iu":
            kernel = _INTEGER_SUMS[dtype.itemsize]
        else:
            sums = _DRAINING_SUMS if Operation.DRAIN in operation else _FLOAT_SUMS
            kernel = sums.get(dtype.char.lower()) if dtype.kind in "fc" else None
        if kernel is None or dtype != source.dtype or (Operation.ADD in operation and not dtype.isnative):
            return numpy_program(steps)
        loops = tuple(zip(target.shape, target.strides, source.strides, strict=True))
        moves.append((kernel, dtype.itemsize, target.slot, target.offset, source.slot, source.offset, loops))
    return _core.Program(tuple(moves), in_order) if moves else None


def numpy_program(steps: Sequence[Step]) -> Program:
    """Serves casts and the types that the core cannot add, and is the oracle for the rest."""

    def run(buffer: Any, work: _core.Work) -> None:
        arrays = *work.arrays, np.frombuffer(buffer, np.uint8)
        # An error for an overflow would come on this rank alone, and leave the others waiting.
        with np.errstate(all="ignore"):
            for to, of, operation in steps:
                target, source = to.view(arrays[to.slot]), of.view(arrays[of.slot])
                if Operation.ADD in operation:
                    np.add.at(target, np.indices(target.shape, sparse=True), source.copy())
                else:
                    target[...] = source
                if Operation.DRAIN in operation:
                    source[...] = 0

    return run

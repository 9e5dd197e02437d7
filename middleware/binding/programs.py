"""Programs: lists of steps that copy or add cells, built once and run on any memory of the same layout."""

from collections.abc import Callable, Sequence
from enum import Flag, auto
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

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
    """`target[...] = source`, which may cast; or with ADD, `target[...] += source`.

    At most one side is listed, and then the step has no weights or terms.
    """

    target: Cells
    source: Cells
    operation: Operation = Operation.COPY
    weights: tuple[int, int] = (1, 1)
    """With ADD, the factors of the source and of the target."""
    terms: tuple["Step", ...] = ()
    """Sums that follow a copy, into the same target."""


_INTEGER_SUMS = {1: _core.ADD_8, 2: _core.ADD_16, 4: _core.ADD_32, 8: _core.ADD_64}
_FLOAT_SUMS = {"f": _core.ADD_FLOAT, "d": _core.ADD_DOUBLE, "g": _core.ADD_LONG_DOUBLE}
_WEIGHTED_INTEGERS = {1: _core.WEIGH_8, 2: _core.WEIGH_16, 4: _core.WEIGH_32, 8: _core.WEIGH_64}
_WEIGHTED_FLOATS = {"f": _core.WEIGH_FLOAT, "d": _core.WEIGH_DOUBLE, "g": _core.WEIGH_LONG_DOUBLE}
_NARROW_SUMS = {"e": (_core.ADD_HALF, _core.WEIGH_HALF), "E": (_core.ADD_BFLOAT, _core.WEIGH_BFLOAT)}
_DRAINING_SUMS = {"f": _core.DRAIN_FLOAT, "d": _core.DRAIN_DOUBLE}


def can_drain(dtype: np.dtype[Any]) -> bool:
    return dtype.isnative and dtype.char.lower() in _DRAINING_SUMS


def build_program(steps: Sequence[Step], in_order: bool = False) -> Program | None:
    """Unless `in_order`, steps of one operation may run in any order. A sum's target may repeat."""
    moves = []
    for step in steps:
        target, source, operation, weights, terms = step
        dtype, is_weighted = target.dtype, bool(terms) or weights != (1, 1)
        if not is_weighted and Operation.ADD not in operation:
            kernel: int | None = _core.TAKE if operation else _core.COPY
        elif dtype.isnative and dtype.name in ("float16", "bfloat16") and Operation.DRAIN not in operation:
            kernel = _NARROW_SUMS[dtype.char][is_weighted]
        elif not dtype.isnative or dtype.kind not in "iufc":
            kernel = None
        elif dtype.kind in "iu":
            kernel = (_WEIGHTED_INTEGERS if is_weighted else _INTEGER_SUMS)[dtype.itemsize]
        else:
            plain = _DRAINING_SUMS if Operation.DRAIN in operation else _FLOAT_SUMS
            kernel = (_WEIGHTED_FLOATS if is_weighted else plain).get(dtype.char.lower())
        nothing = Cells(0, dtype, 0, target.shape, (0,) * len(target.shape))
        for first, weight, second, other_weight in _sums(step) if is_weighted else [(source, 1, nothing, 0)]:
            if kernel is None or not dtype == first.dtype == second.dtype:
                return numpy_program(steps)
            loops = tuple(zip(target.shape, target.strides, first.strides, second.strides, strict=True))
            sources = first.slot, first.offset, weight, second.slot, second.offset, other_weight
            listed = target.listed or first.listed
            rows = listed and (listed.rows, listed.runs, listed is target.listed)
            moves.append((kernel, dtype.itemsize, target.slot, target.offset, *sources, loops, rows))
    return _core.Program(tuple(moves), in_order) if moves else None


def _sums(step: Step) -> list[tuple[Cells, int, Cells, int]]:
    """Two sources and their weights, for each pass over the target. A copy shares one with its first term."""
    passes = [(each.source, each.weights[0], step.target, each.weights[1]) for each in step.terms or [step]]
    if step.terms:
        value, factor, _, sign = passes[0]
        passes[0] = step.source, sign, value, factor
    return passes


def numpy_program(steps: Sequence[Step]) -> Program:
    """Serves casts and the types that the core cannot add, and is the oracle for the rest."""
    in_turn = [each for step in steps for each in (step, *step.terms)]

    def run(buffer: Any, work: _core.Work) -> None:
        arrays = *work.arrays, np.frombuffer(buffer, np.uint8)
        # An error for an overflow would come on this rank alone, and leave the others waiting.
        with np.errstate(all="ignore"):
            for to, of, operation, (weight, own_weight), _ in in_turn:
                target, source = to.view(arrays[to.slot]), of.view(arrays[of.slot])
                if own_weight != 1:
                    target[...] = _scaled(target, own_weight, to.dtype)
                if Operation.ADD in operation:
                    places = to.picks if to.listed else np.indices(target.shape, sparse=True)
                    np.add.at(target, places, _scaled(source[of.picks], weight, to.dtype))
                else:
                    target[to.picks] = source[of.picks]
                if Operation.DRAIN in operation:
                    source[of.picks] = 0

    return run


def _scaled(cells: NDArray[Any], weight: int, dtype: np.dtype[Any]) -> NDArray[Any]:
    """A copy. The parts of a complex cell are scaled one by one, so an infinite one spoils no other."""
    scaled = cells.astype(dtype)
    for part in () if weight == 1 else (scaled.real, scaled.imag) if dtype.kind == "c" else (scaled,):
        part *= np.array(weight).astype(part.dtype)
    return scaled

"""Plans and views for tensors that have batch axes in front of an array's own.

A view has them behind, so a plan's own axes keep their numbers. Its loops run over them first.
"""

from collections.abc import Container, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..geometry.cells import Cells
from ..geometry.plan import Loop, Move, Plan, Section, Term
from ..gpu.devices import view_of
from .maps import Shape


class View(NamedTuple):
    """Of a contiguous buffer, from its first cell on. The strides count cells."""

    shape: Shape
    strides: Shape

    @classmethod
    def of_block(cls, batch: Shape, block: Shape) -> "View":
        strides = _strides((*batch, *block))
        return cls((*block, *batch), (*strides[len(batch) :], *strides[: len(batch)]))

    @classmethod
    def of_wall(cls, stacked: Shape, shape: Shape, batch: Shape, block: Shape, axis: int) -> "View":
        """A value of `shape`, after its `stacked` axes, broadcast against a tensor without `axis`."""
        rest = len(batch) + len(block) - 1
        whole = *stacked, *(1,) * (rest - len(shape)), *shape
        strides = [stride * (n > 1) for n, stride in zip(whole, _strides(whole), strict=True)]
        ahead = len(stacked) + len(batch)
        lengths, steps = list(block), strides[ahead:]
        lengths[axis] = 1
        steps.insert(axis, 0)
        return cls((*lengths, *stacked, *batch), (*steps, *strides[:ahead]))

    def __call__(self, buffer: NDArray[Any]) -> NDArray[Any]:
        strides = tuple(stride * buffer.itemsize for stride in self.strides)
        view: NDArray[Any] = view_of(buffer, Cells(0, buffer.dtype, 0, self.shape, strides))[0]
        return view


def repeated(array: NDArray[Any], batch: Shape) -> NDArray[Any]:
    """The same values for each cell of a batch."""
    cells = Cells(0, array.dtype, 0, (*array.shape, *batch), (*array.strides, *(0,) * len(batch)))
    view: NDArray[Any] = view_of(array, cells)[0]
    return view


def _strides(shape: Shape) -> list[int]:
    return np.cumprod((1, *shape[:0:-1]))[::-1].tolist() if shape else []


def batched(plan: Plan, batches: Sequence[Shape], listed: Container[int] = ()) -> Plan:
    """For each cell of a batch. `batches` has a shape for each slot; an empty batch leaves its moves out.

    The `listed` slots have ghosts, whose rows must stay the first loop.
    """

    def section(old: Section) -> Section:
        batch, first, place = batches[old.slot], len(old.origin), int(old.slot in listed)
        added = (Loop(first + k, 1, length) for k, length in enumerate(batch) if length > 1)
        loops = *old.loops[:place], *added, *old.loops[place:]
        return old._replace(origin=old.origin + (0,) * len(batch), loops=loops)

    def terms(old: tuple[Term, ...]) -> tuple[Term, ...]:
        return tuple(term._replace(cells=section(term.cells)) for term in old)

    def moves(old: tuple[Move, ...]) -> tuple[Move, ...]:
        return tuple(
            move._replace(source=section(move.source), target=section(move.target), terms=terms(move.terms))
            for move in old
            if 0 not in batches[move.target.slot]
        )

    fills = tuple(
        fill._replace(target=section(fill.target), terms=terms(fill.terms))
        for fill in plan.fills
        if 0 not in batches[fill.target.slot]
    )
    return Plan(moves(plan.sends), moves(plan.receives), moves(plan.copies), fills)

"""Any number of moves as one launch of the kernel in moves.cu."""

from collections.abc import Iterator, Sequence
from functools import cache
from importlib.resources import files
from itertools import chain, groupby
from math import prod
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..binding.programs import Step
from .boxes import Arrays, DeviceBox, boxes_of, rivals_of
from .devices import load_cupy, uploaded

KERNEL_NAME = "run_boxes"
OPTIONS = ("--std=c++17",)
THREADS = 256
_FIELDS_OF_A_BOX = 19


def kernel_source() -> str:
    return files(__package__).joinpath("moves.cu").read_text()


@cache
def _kernel() -> Any:
    return load_cupy().RawKernel(kernel_source(), KERNEL_NAME, OPTIONS)


class DeviceProgram:
    """Steps between arrays on the current GPU or in pinned memory. No target may be a source.

    With `add`, a target may repeat, and gets its terms in the order of the steps; in a list, its repeats must
    follow one another. It leaves out the steps within a step.
    """

    def __init__(self, steps: Sequence[Step], arrays: Arrays, add: bool) -> None:
        self._arrays = arrays  # the tables hold only their addresses
        self._kernel = _kernel()
        self._kernel.compile()  # so that a failure comes before any rank waits for this one's message
        self._launches = []
        for group in _sharing_a_launch(steps) if add else [steps]:
            boxes = [
                box._replace(weights=step.weights)
                for step in group
                for box in boxes_of(step.target, step.source, arrays, add)
            ]
            has_rivals = add and not boxes[0].listed
            table, blocks = _table(boxes, rivals_of(boxes, arrays) if has_rivals else [[]] * len(boxes))
            self._launches.append(((blocks,), (THREADS,), (uploaded(table), np.int64(len(boxes)))))

    def __call__(self) -> None:
        """Queue the steps on the current stream."""
        for launch in self._launches:
            self._kernel(*launch)


def _sharing_a_launch(sums: Sequence[Step]) -> Iterator[list[Step]]:
    """A thread cannot tell from an address whether a list has its cell, so a listed sum goes alone."""
    for is_listed, group in groupby(sums, lambda step: bool(step.target.listed or step.source.listed)):
        steps = list(group)
        yield from ([step] for step in steps) if is_listed else [steps]


def _table(boxes: Sequence[DeviceBox], rivals: Sequence[Sequence[int]]) -> tuple[NDArray[np.int64], int]:
    """The `struct Box` of each box, then their loops, rivals and rows; and how many blocks they need."""
    heads: list[int] = []
    tails: list[Any] = []
    blocks, place = 0, len(boxes) * _FIELDS_OF_A_BOX
    for box, others in zip(boxes, rivals, strict=True):
        loops, rows = list(chain(*box.spread, *box.repeat)), box.listed.rows if box.listed else ()
        heads += blocks, box.to, box.source, box.operation, box.cell_bytes, place
        heads += len(box.spread), box.cells, len(box.repeat), prod(loop.length for loop in box.repeat)
        heads += place + len(loops), len(others), *box.weights
        place += len(loops) + len(others)
        heads += place if box.listed else 0, box.target.listed is not None, *box.along
        place += len(rows)
        tails += loops, others, rows
        blocks += -(-box.cells * box.along.length // THREADS)
    return np.concatenate([np.asarray(each, np.int64) for each in (heads, *tails)]), blocks

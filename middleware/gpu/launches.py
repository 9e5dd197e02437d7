"""Any number of moves as one launch of the kernel in moves.cu."""

from collections.abc import Sequence
from functools import cache
from importlib.resources import files
from itertools import chain
from math import prod
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..binding.programs import Step
from .boxes import Arrays, Box, boxes_of, rivals_of
from .devices import load_cupy, uploaded

KERNEL_NAME = "run_boxes"
OPTIONS = ("--std=c++17",)
THREADS = 256
_FIELDS_OF_A_BOX = 14


def kernel_source() -> str:
    return files(__package__).joinpath("moves.cu").read_text()


@cache
def _kernel() -> Any:
    return load_cupy().RawKernel(kernel_source(), KERNEL_NAME, OPTIONS)


class DeviceProgram:
    """Steps between arrays on the current GPU or in pinned memory. No target may be a source.

    With `add`, a target may repeat, and gets its terms in the order of the steps. It leaves out
    the steps within a step.
    """

    def __init__(self, steps: Sequence[Step], arrays: Arrays, add: bool) -> None:
        boxes = [
            box._replace(weights=step.weights)
            for step in steps
            for box in boxes_of(step.target, step.source, arrays, add)
        ]
        table, blocks = _table(boxes, rivals_of(boxes, arrays) if add else [[]] * len(boxes))
        self._arrays = arrays  # the table holds only their addresses
        self._kernel = _kernel()
        self._kernel.compile()  # so that a failure comes before any rank waits for this one's message
        self._launch = (blocks,), (THREADS,), (uploaded(table), np.int64(len(boxes)))

    def __call__(self) -> None:
        """Queue the steps on the current stream."""
        self._kernel(*self._launch)


def _table(boxes: Sequence[Box], rivals: Sequence[Sequence[int]]) -> tuple[NDArray[np.int64], int]:
    """The `struct Box` of each box, then their loops and rivals; and the blocks of threads that they need."""
    heads: list[int] = []
    tails: list[int] = []
    blocks = 0
    for box, others in zip(boxes, rivals, strict=True):
        place = len(boxes) * _FIELDS_OF_A_BOX + len(tails)
        loops = list(chain(*box.spread, *box.repeat))
        heads += blocks, box.to, box.source, box.operation, box.cell_bytes, place
        heads += len(box.spread), box.cells, len(box.repeat), prod(loop.length for loop in box.repeat)
        heads += place + len(loops), len(others), *box.weights
        tails += *loops, *others
        blocks += -(-box.cells // THREADS)
    return np.array(heads + tails, np.int64), blocks

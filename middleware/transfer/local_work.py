"""The part of an exchange that stays on this rank: its copies and its fills."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..binding.programs import Cells, Program, Step, build_program
from ..geometry.cutting import shift_stages
from ..geometry.plan import Loop, Move, Section
from .device_staging import DeviceStaging

_LONGEST_FILL_ROW = 1 << 14
_STAGE_BYTES = 1 << 18


class LocalWork(NamedTuple):
    before: Program | None = None
    at_start: Program | None = None
    before_unpacking: Program | None = None
    at_end: tuple[Program, ...] = ()
    staging: NDArray[Any] = np.empty(0, np.uint8)


def device_work(
    gpu: DeviceStaging, steps: Sequence[Step], fills: Sequence[Step], disjoint: bool
) -> LocalWork:
    before, after = gpu.programs(steps, fills, disjoint)
    return LocalWork(before, at_end=(after,))


def host_work(steps: Sequence[Step], fills: Sequence[Step], add: bool, disjoint: bool) -> LocalWork:
    filling = (build_program(fills),) if fills else ()
    if not steps:
        return LocalWork(at_end=filling)
    if disjoint and add:
        return LocalWork(at_end=(build_program(steps, add), *filling))
    if disjoint:
        return LocalWork(at_start=build_program(steps), at_end=filling)
    if not add and len(stages := _shift_stages(steps)) > 1:
        return _shift_work(stages, filling)
    pack = build_program([Step(None, source) for _, source in steps])
    unpack = build_program([Step(target, None) for target, _ in steps], add)
    staging = np.empty(sum(source.nbytes for _, source in steps if source), np.uint8)
    return LocalWork(at_start=pack, at_end=(unpack, *filling), staging=staging)


def _shift_stages(steps: Sequence[Step]) -> list[tuple[Cells, Cells]]:
    (target, source), *others = steps
    if others or not target or not source or target.array is not source.array:
        return []
    array = target.array
    moves = shift_stages(Move(0, source.section, target.section), _STAGE_BYTES // array.itemsize)
    return [(Cells(array, move.target), Cells(array, move.source)) for move in moves]


def _shift_work(stages: Sequence[tuple[Cells, Cells]], at_end: tuple[Program, ...]) -> LocalWork:
    """One small buffer serves all stages."""
    steps = [step for target, source in stages for step in (Step(None, source), Step(target, None))]
    programs = [build_program([step]) for step in steps]

    def shift(buffer: Any) -> None:
        for program in programs:
            program(buffer)

    staging = np.empty(max(source.nbytes for _, source in stages), np.uint8)
    return LocalWork(before_unpacking=shift, at_end=at_end, staging=staging)


def fill_step(target: Cells, value: object) -> Step:
    loops = [Loop(0, 0, length) for length in target.section.shape]
    # Copying a row of the value beats storing it cell by cell.
    if loops and target.strides[-1] == target.array.itemsize and loops[-1].length <= _LONGEST_FILL_ROW:
        loops[-1] = loops[-1]._replace(step=1)
    constant = np.empty(loops[-1].length if loops and loops[-1].step else 1, target.array.dtype)
    constant[:] = value
    return Step(target, Cells(constant, Section(0, (0,), tuple(loops))))

"""Zeroes cells in the pass that reads them: a strided face is beyond the cache before a second pass."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from numpy.typing import NDArray

from ..binding.programs import Cells, Program, can_drain, draining_program
from ..geometry.plan import Drain, Plan, Section


class Drains:
    """Takes over those `Drain` fills of a plan that a program can do as it reads their cells."""

    def __init__(self, plan: Plan, sources: Sequence[NDArray[Any]], targets: Sequence[NDArray[Any]]) -> None:
        self._sources, self._targets = sources, targets
        self._wanted = {
            fill.target
            for fill in plan.fills
            if isinstance(fill, Drain)
            and (array := targets[fill.target.slot]) is sources[fill.target.slot]
            and can_drain(array.dtype)
        }
        self._done: set[Section] = set()

    def packing(self, pieces: Sequence[Cells]) -> Program | None:
        """A program that packs `pieces` and zeroes them, if all are to be zeroed."""
        if not all(cells.section in self._wanted for cells in pieces):
            return None
        self._done.update(cells.section for cells in pieces)
        return draining_program([(None, cells) for cells in pieces])

    def split_off(self, plan: Plan) -> tuple[Plan, tuple[Program, ...]]:
        """What is left of the plan after all `packing`, and programs for the local sums that zero too."""
        moves = [move for move in plan.copies if move.source in self._wanted]
        self._done.update(move.source for move in moves)
        rest = replace(
            plan,
            copies=tuple(move for move in plan.copies if move.source not in self._wanted),
            fills=tuple(fill for fill in plan.fills if fill.target not in self._done),
        )
        steps = [
            (Cells(self._targets[target.slot], target), Cells(self._sources[source.slot], source))
            for _, source, target in moves
        ]
        return rest, (draining_program(steps),) if steps else ()

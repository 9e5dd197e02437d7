"""A halo call that differs from an earlier one only in the numbers of its wall keeps that one's work."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..binding.replay import Action
from ..geometry.halo_options import HaloOptions, halo_options
from ..geometry.layout import Layout
from ..geometry.walls import Dirichlet, Neumann
from ..transfer.work import Work

_FLOATS, _INTEGERS = {float, np.float64, np.float32}, {int, np.int64, np.int32}
_EXACT_IN_A_FLOAT = 1 << 24


class MovingWall:
    """The `varied` of a replayed action. It gives None for whatever needs the full checks."""

    def __init__(self, layout: Layout, options: HaloOptions) -> None:
        self._layout, self._dtype, self._options = layout, options.dtype, options
        self._zero = options.operands[options.negative_zero]
        self._known: tuple[object, Sequence[NDArray[np.intp]] | None, float] = (), None, 0.0

    def __call__(self, action: Any, wall: object) -> Action | None:
        numbers: list[Any] = [0]
        numbered = _numbered(wall, numbers)
        if numbered != self._known[0]:
            self._known = numbered, self._picks(numbered), _largest(self._dtype)
        _, picks, largest = self._known
        if picks is None:
            return None
        for number in numbers:
            is_float = type(number) in _FLOATS
            if (is_float and self._dtype.kind == "i") or not abs(float(number)) <= (
                largest if is_float else _EXACT_IN_A_FLOAT
            ):
                return None
        cells = np.array([*numbers, self._zero], self._dtype)
        operands = signed = cells[picks[0]]
        if len(picks) > 1:
            signed = cells[picks[1]]
        if isinstance(action, Work):
            return action.with_operands(operands, signed)
        return partial(action.func.__self__.with_operands(operands, signed).start, *action.args)

    def _picks(self, numbered: object) -> Sequence[NDArray[np.intp]] | None:
        """For each operand, which of the numbers it is; and the same for the signed ones, if they differ."""
        width, periodic, orthogonal, *_ = self._options.arguments.values()
        if self._dtype.char not in "fdFDil" or not self._dtype.isnative:
            return None
        try:
            options = halo_options(self._layout, self._dtype, width, periodic, orthogonal, numbered)
        except (TypeError, ValueError):
            return None
        options, earlier = replace(options, seams=self._options.seams), self._options
        kinds = [options.operands, options.signed] if options.boundary_sides else [options.operands]
        picks = [np.append(each[:-1].real, -1).astype(np.intp) for each in kinds]
        return picks if (options.zeroed, options.profiles) == (earlier.zeroed, earlier.profiles) else None


def _largest(dtype: np.dtype[Any]) -> float:
    return float(np.finfo(dtype).max) if dtype.kind in "fc" else 0.0


def _numbered(wall: Any, numbers: list[Any]) -> object:
    """`wall` with 1, 2, 3, ... for its numbers, which go to the list. What is no literal is made invalid."""
    kind = type(wall)
    if kind in _FLOATS or (kind in _INTEGERS and abs(int(wall)) < _EXACT_IN_A_FLOAT):
        numbers.append(wall)
        return len(numbers) - 1
    if kind is Dirichlet or kind is Neumann:
        if wall._is_profile:
            return wall
        number = _numbered(wall._value, numbers)
        return object if number is object else kind(number, on_point=wall._on_point)
    if kind is list or kind is tuple:
        return [_numbered(each, numbers) for each in wall]
    return wall if wall is None or kind is str else object

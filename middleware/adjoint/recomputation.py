"""Keeps what the calls within a PyTorch checkpoint have received, so that its recomputation sends nothing.

A rank recomputes a checkpoint when it first needs a tensor of it, and only as far as it needs. Both depend on
the rank's own loss, so calls that communicated again could meet in different orders, or not at all.
"""

from collections.abc import Callable, Sequence
from inspect import currentframe
from types import CodeType
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary, WeakSet

from .maps import Map

Outcome = tuple[list[Any], int]
"""A call's results, and its number."""


class Checkpoints(NamedTuple):
    """Those that a call lies in."""

    running: list[object]
    recomputed: object
    """The innermost that is being recomputed, or None. `running` has only those within it."""
    recomputation: object
    """Stands for this one time."""


class _Received(NamedTuple):
    call: object
    number: int
    cells: list[tuple[int, tuple[Any, ...], Any]]
    """Which result, where in it, and the values."""


_received: WeakKeyDictionary[object, list[_Received]] = WeakKeyDictionary()
_answered: WeakKeyDictionary[object, int] = WeakKeyDictionary()
"""How far each recomputation has got in those."""
_repeating: WeakSet[object] = WeakSet()


def run_once(
    checkpoints: Checkpoints, map: Map, run: Callable[[], Outcome], unfilled: Callable[[], list[Any]]
) -> Outcome:
    """`unfilled` gives new results, of which those that the map makes in place are copies of the inputs."""
    call = str(map), map.takes, map.gives, _programs_lines()
    if received := _earlier(checkpoints, call):
        results = unfilled()
        for k, place, values in received.cells:
            results[k][place] = values
    else:
        results, number = run()
        received = _Received(call, number, [(k, at, results[k][at].clone()) for k, at in _changed(map)])
    for checkpoint in checkpoints.running:
        _received.setdefault(checkpoint, []).append(received)
    return results, received.number


def repeat_all_calls(checkpoints: Checkpoints) -> None:
    """For those around a traced call, which a recomputation may make in another way, or not at all."""
    _repeating.update(filter(None, [*checkpoints.running, checkpoints.recomputed]))


def _earlier(checkpoints: Checkpoints, call: object) -> _Received | None:
    """A function may leave out a call whose result it has cached. One that is new has no earlier."""
    if checkpoints.recomputed is None or checkpoints.recomputed in _repeating:
        return None
    received = _received.get(checkpoints.recomputed, [])
    for k in range(_answered.get(checkpoints.recomputation, 0), len(received)):
        if received[k].call == call:
            _answered[checkpoints.recomputation] = k + 1
            return received[k]
    return None


def _programs_lines() -> list[tuple[CodeType, int]]:
    """Those that lead from the innermost checkpoint to this call."""
    lines, frame = [], currentframe()
    while frame and (module := str(frame.f_globals.get("__name__"))) != "torch.utils.checkpoint":
        if module.partition(".")[0] not in ("middleware", "torch"):
            lines.append((frame.f_code, frame.f_lineno))
        frame = frame.f_back
    return lines


def _changed(map: Map) -> Sequence[tuple[int, tuple[Any, ...]]]:
    """Of a reflect, only the shadows."""
    if map.is_derivative or (changed := map.communication.changed()) is None:
        return [(k, (...,)) for k in range(len(map.gives))]
    return [(k, (..., *box)) for k, boxes in enumerate(changed) for box in boxes]

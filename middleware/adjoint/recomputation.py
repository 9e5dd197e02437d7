"""Keeps what the calls within a PyTorch checkpoint have received, so that its recomputation sends nothing.

A rank recomputes a checkpoint when it first needs a tensor of it, and only as far as it needs. Both depend on
the rank's own loss, so calls that communicated again could meet in different orders, or not at all.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from .maps import Map

Outcome = tuple[list[Any], int]
"""A call's results, and its number."""


class Checkpoints(NamedTuple):
    """Those that a call lies in."""

    running: list[object]
    recomputed: object = None
    """The innermost that is being recomputed. `running` has only those within it."""
    recomputation: object = None
    """Stands for this one time."""


class _Received(NamedTuple):
    call: object
    number: int
    cells: list[tuple[int, tuple[Any, ...], Any]]
    """Which result, where in it, and the values."""


_received: WeakKeyDictionary[object, list[_Received]] = WeakKeyDictionary()
_to_come: WeakKeyDictionary[object, Iterator[_Received]] = WeakKeyDictionary()


def run_once(
    checkpoints: Checkpoints, map: Map, run: Callable[[], Outcome], unfilled: Callable[[], list[Any]]
) -> Outcome:
    """`unfilled` gives new results, of which those that the map makes in place are copies of the inputs."""
    call = str(map), map.takes, map.gives
    if checkpoints.recomputed is not None and checkpoints.recomputed in _received:
        earlier = _to_come.setdefault(checkpoints.recomputation, iter(_received[checkpoints.recomputed]))
        if (received := next(earlier, None)) is None or received.call != call:
            raise ValueError(
                f"{map}: a checkpoint's function made other calls when it was recomputed; make the same ones"
            )
        results = unfilled()
        for k, place, values in received.cells:
            results[k][place] = values
    else:
        results, number = run()
        received = _Received(call, number, [(k, at, results[k][at].clone()) for k, at in _changed(map)])
    for checkpoint in checkpoints.running:
        _received.setdefault(checkpoint, []).append(received)
    return results, received.number


def _changed(map: Map) -> Sequence[tuple[int, tuple[Any, ...]]]:
    """Of a reflect, only the shadows."""
    if map.is_derivative or (changed := map.communication.changed()) is None:
        return [(k, (...,)) for k in range(len(map.gives))]
    return [(k, (..., *box)) for k, boxes in enumerate(changed) for box in boxes]

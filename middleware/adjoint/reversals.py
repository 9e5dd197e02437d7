"""What a tape keeps of operations on distributed arrays, and of nonblocking collectives."""

from collections.abc import Callable, Iterable

import numpy as np

from ..requests.request import Request
from ..transfer.work import Work
from .nonblocking import Weights
from .rounds import Members, Round
from .transfers import CollectiveTransfer


class Reversal:
    """The reverse of one call, however often it was recorded. Its work is made when it is needed."""

    __slots__ = "_keeps", "_make", "_started", "kept"

    def __init__(self, make: Callable[[], Work], keeps: bool = True) -> None:
        self._make, self._keeps = make, keeps
        self.kept: Work | None = None
        self._started: tuple[Request, ...] = ()

    @property
    def is_started(self) -> bool:
        return bool(self._started)

    def run(self) -> None:
        """If it is interrupted, its round is held until it runs again."""
        self._work()()

    def start(self) -> None:
        (request := self._work().claim()).Start()
        self._started += (request,)

    def finish(self) -> None:
        self._started[0].Wait()
        self._started = self._started[1:]

    def _work(self) -> Work:
        work = self.kept or self._make()
        self.kept = work if self._keeps else None
        return work


class RoundReversal:
    """The reverse of a nonblocking collective: it starts at the place of the wait, and ends at the start's.

    `reverses()` counts those of the tape, so that one that failed leaves no message for the next.
    """

    def __init__(
        self,
        name: str,
        transfer: CollectiveTransfer,
        members: Members,
        label: int,
        reverses: Callable[[], int],
    ):
        self._source, self._target = transfer.source.adjoint_only(), transfer.target.adjoint_only()
        self._name, self._spread, self._members, self._label = name, transfer.pattern, members, label
        self._reverses, self._reverses_before = reverses, reverses()
        self._round: Round | None = None
        self.weights: Weights = None

    def start(self) -> None:
        parts = self._spread.received.split(self._target.take_derivative())
        if self.weights is not None:
            parts = [part * weights.conj() for part, weights in zip(parts, self.weights, strict=True)]
        label = hash((self._label, self._reverses() - self._reverses_before))
        # The unused word keeps the cells aligned.
        self._round = Round(
            self._members, label, f"reverse of {self._name}", (0,), [[part] for part in parts]
        )

    def finish(self) -> None:
        if self._round is not None:  # else the call failed, or had no active data
            self._round.wait()
            parts = [np.frombuffer(each.payload, self._source.value.dtype) for each in self._round.messages()]
            self._round = None
            if len(adjoint := self._spread.sent.joined(parts)):  # an Exscan reads nothing of the last rank
                self._source.write(self._source.derivative, adjoint, add=True)


def started_among(steps: Iterable[object]) -> list[Reversal]:
    """The reversals that a sweep over `steps` left between their start and their finish."""
    owners = dict.fromkeys(
        owner for step in steps if isinstance(owner := getattr(step, "__self__", None), Reversal)
    )
    return [reversal for reversal in owners if reversal.is_started]

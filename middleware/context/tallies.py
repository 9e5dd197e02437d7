"""Collective calls that begin with a tally, and go on through MPI's own collectives if that has no result."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
from mpi4py import MPI
from numpy.typing import NDArray

from ..binding import _core
from ..binding.replay import shortcut
from ..requests.composite import Composite, Steps
from ..requests.settings import settings
from .agreement import agree, agreement, another_call, ballot, comparison, show, tallied
from .interrupts import Offer, Turns


class Tallied(NamedTuple):
    """A call among the ranks of some `turns`, who all raise if they differ in its `arguments`."""

    turns: Turns
    operation: str
    arguments: Mapping[str, object]
    offer: Offer
    """Its value must be the call's own, since the call may outlast an interrupt."""
    read: Callable[[Any], object]
    """Makes of the tally's result what the other steps would return."""
    by_mpi: Callable[[], Steps[Any]]
    """For an async call, the first step must make all the MPI calls."""

    def run(self, sent: Callable[[], object], deliver: Callable[[Any], object] | None) -> Any:
        """As `Turns.run`."""
        steps = self._blocking(self.turns.take_handed())
        return self.turns.run((self.operation, self.arguments), steps, self, sent, deliver)

    def start(self, deliver: Callable[[Any], object] | None) -> Composite:
        if settings().check:
            agree(self.turns.comm, self.operation, {**self.arguments, "asynchronous": True})
        return self.turns.start(self._nonblocking(), self, deliver)

    def _blocking(self, tally: _core.Tally | None) -> Steps[Any]:
        turns, comm = self.turns, self.turns.comm
        if settings().check:
            yield from agreement(comm, self.operation, {**self.arguments, "asynchronous": False})
        result = yield from self._tallied(tally or turns.tally(self.offer)[0])
        if result is not None:
            return self.read(result)
        yield from comparison(comm, self.operation, self._shown())
        return (yield from self.by_mpi())

    def _nonblocking(self) -> Steps[Any]:
        """It never waits at its start, so its data is on the way before the ranks know that they agree."""
        tally, carries = self.turns.tally(self.offer, is_async=True)
        if carries:
            return self.read((yield from self._tallied(tally)))
        vote = self.turns.comm.Iallreduce(MPI.IN_PLACE, largest := ballot(self._shown()), MPI.MAX)
        first = next(steps := self.by_mpi())
        try:
            yield from self._tallied(tally)
            yield vote
            if largest[0] != -largest[1]:
                raise another_call(self._shown())
        except Exception:
            _core.keep_forever((steps, largest))  # MPI may never end these calls, nor let go of their buffers
            raise
        yield first
        return (yield from steps)

    def _tallied(self, tally: _core.Tally) -> Steps[Any]:
        return tallied(self.turns, tally, self._shown)

    def _shown(self) -> dict[str, str]:
        return show(self.operation, self.arguments)

    def __str__(self) -> str:
        return f"{self.operation} waiting for all of {self.turns.name} to call it"


@shortcut
def combine(
    turns: Turns,
    operation: str,
    arguments: Mapping[str, object],
    signature: int,
    value: NDArray[Any],
    op: str,
) -> None:
    """Reduce a contiguous array of the caller's own in place. `signature` is a digest of the call."""

    def deliver(result: bytearray) -> None:
        value[...] = np.frombuffer(result, value.dtype).reshape(value.shape)

    def by_mpi() -> Steps[Any]:
        raise another_call(show(operation, arguments))

    call = Tallied(
        turns, operation, arguments, Offer(value.copy(), op, signature=signature), bytearray, by_mpi
    )
    call.run(value.tobytes, deliver)

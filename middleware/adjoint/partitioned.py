"""Partitioned requests for active data, made of plain ones."""

from collections.abc import Callable, Iterable, Iterator, MutableSet, Sequence
from functools import partial
from types import SimpleNamespace
from typing import Any

from mpi4py import MPI

from ..binding import _core
from ..p2p.partitioned import base
from ..requests.composite import PersistentComposite
from ..requests.errors import Error
from ..requests.request import Request
from .operations import Steps

Notice = Callable[[Sequence[int]], None]
"""Is told of partitions when the user hands them over, or first learns that they have arrived."""

Round = Callable[[], tuple[Notice, Callable[[], None]]]
"""Runs at each start, and returns the round's notice and what to call at its end."""


def unobserved() -> tuple[Notice, Callable[[], None]]:
    return lambda _: None, lambda: None


class PartitionedComposite(PersistentComposite, base.Partitioned):
    """Passes each call on to all its `parts`. It has their methods, which are all local."""

    def __init__(self, parts: Sequence[Any], partitions: int, round: Round, unfinished: MutableSet[Request]):
        self._inner, self._partitions = parts, partitions
        # Kept apart from the request, so that no reference cycle delays its release.
        self._state = state = SimpleNamespace(notice=unobserved()[0])
        steps = partial(_run, parts, round, state)
        super().__init__(steps, str(parts[0]), partial(free_all, parts), statuses=True, unfinished=unfinished)

    def Pready(self, partition: int) -> None:
        for part in self._inner:
            part.Pready(partition)
        self._state.notice([partition])

    def Pready_range(self, partition_low: int, partition_high: int) -> None:
        for part in self._inner:
            part.Pready_range(partition_low, partition_high)
        self._state.notice(range(partition_low, partition_high + 1))

    def Pready_list(self, partitions: Iterable[int]) -> None:
        listed: Any = list(partitions) if isinstance(partitions, Iterable) else partitions
        for part in self._inner:
            part.Pready_list(listed)
        self._state.notice(listed)

    def Parrived(self, partition: int) -> bool:
        if not all(part.Parrived(partition) for part in self._inner):
            return False
        self._state.notice([partition])
        return True

    def arrivals(self) -> Iterator[int]:
        """Yield each partition of this round once, as it arrives, waiting in between. Local."""
        if self._is_active and not self._inner[0]._is_active:
            return iter(range(self._partitions))
        arrivals, partition = self._inner[0].arrivals(), None

        def following() -> int | None:  # it keeps its place if a wait is interrupted
            nonlocal partition
            partition = next(arrivals, None) if partition is None else partition
            if partition is not None:
                _core.wait_until(partial(self.Parrived, partition), self)
            found, partition = partition, None
            return found

        return iter(following, None)

    def _cancel(self) -> None:
        raise Error(MPI.ERR_REQUEST, "Cancel on a partitioned request: complete its round, then Free it")

    def _describe(self) -> str:
        return str(self._inner[0]) if self else super()._describe()


def free_all(parts: Sequence[Any]) -> None:
    for part in parts:
        part.Free()


def _run(parts: Sequence[Any], round: Round, state: SimpleNamespace) -> Steps:
    for part in parts:
        part.Start()
    state.notice, end = round()
    status = None
    try:
        for part in parts:
            status = yield part
    finally:
        state.notice = unobserved()[0]
    end()
    return status

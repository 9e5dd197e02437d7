"""Requests whose parts are released by `Pready`."""

import inspect
import threading
from collections.abc import Iterable
from typing import Any

from mpi4py import MPI

from ...binding import _core
from ...compat.world import world
from ...requests.errors import Error
from ...requests.lifetime import require_mpi
from .base import Partitioned


class Marking(_core.Psend, Partitioned):
    """`Pready` and its relatives. They never block, and any thread may call them while another waits."""

    _ended_early = False

    def __init_subclass__(cls) -> None:
        """Python takes its fast path to a compiled method only if the object's very class defines it."""
        super().__init_subclass__()
        if inspect.ismethoddescriptor(cls.Pready):
            setattr(cls, "Pready", _core.own_method(cls, "Pready"))  # noqa: B010

    def _open_with(self, data: memoryview, per_group: int, aggregates: bool) -> None:
        only_thread = threading.get_ident() if world.thread_level() < MPI.THREAD_SERIALIZED else 0
        self._divide(data, self._partitions, per_group, aggregates, only_thread)
        self._open(persistent=True, driven=True)

    def Pready_range(self, partition_low: int, partition_high: int) -> None:
        """Mark the partitions from `partition_low` to `partition_high` ready, both included. Local."""
        low, high = self._index(partition_low), self._index(partition_high)
        if low > high:
            raise ValueError(f"partition_low={low} is above partition_high={high}: swap them")
        self._ready_all(tuple(range(low, high + 1)))

    def Pready_list(self, partitions: Iterable[int]) -> None:
        """Mark each of `partitions` ready; if one is refused, none is marked. Local."""
        if not isinstance(partitions, Iterable):
            raise TypeError(f"partitions={partitions!r}: pass a list of integers")
        self._require_round()
        self._ready_all(tuple(partitions))

    def _require_round(self) -> None:
        require_mpi("Pready")
        if self._is_null:
            self._refuse("Pready")
        if not (self._is_active or self._ended_early):
            raise Error(MPI.ERR_REQUEST, "Pready on a request that is not active: Start it first")

    def _refuse_ready(self, partition: int) -> None:
        index = self._index(partition)
        self._require_round()
        if not self._ended_early:
            raise Error(MPI.ERR_REQUEST, f"Pready of partition {index} twice in one round: mark each once")

    def _describe_unready(self) -> str:
        return f", with {self._unready} of {self._partitions} partitions not ready" * bool(self._unready)


class AfterGpu(Marking):
    """A partition is ready only when the GPU has done the work that was queued before it was marked."""

    _staging: Any

    def Pready(self, partition: int) -> None:
        """Wait for the current CUDA stream, and mark a partition ready to be sent. Local."""
        self._ready_all((partition,))

    def _ready_all(self, partitions: tuple[int, ...], /) -> None:
        if self._is_active:
            self._staging.await_stream()
        super()._ready_all(partitions)

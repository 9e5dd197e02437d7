"""Windows: an array on each rank, which the others reach while its owner makes no call."""

import secrets
import threading
from collections.abc import Callable
from functools import partial
from math import prod
from typing import Any, Literal, Self
from weakref import WeakKeyDictionary

import numpy as np
from mpi4py import MPI
from numpy.lib.array_utils import byte_bounds
from numpy.typing import NDArray

from ..binding import _core
from ..compat.vendor import IS_OPEN_MPI
from ..geometry.grid import Ranks
from ..geometry.plan import Section
from ..requests.composite import Composite, Steps, each_of
from ..requests.errors import Error
from ..requests.lifetime import require_mpi
from ..requests.request import Request
from ..requests.shutdown import on_drop
from .agreement import agree, agreeing, gather_objects
from .context import Context
from .footprints import Footprint, Place
from .interrupts import Turns
from .reclaiming import with_room
from .segments import map_blocks
from .subsets import subcomm
from .window_pool import Slot

_ATOMIC_OPS = {"r": MPI.REPLACE, "+": MPI.SUM, "=": MPI.NO_OP}


class Window:
    """The memory of some `ranks` of a context, which go by their numbers in the context.

    Making and freeing one is collective over them; all else is local.
    """

    local: NDArray[Any]

    def __init__(self, context: Context, ranks: Ranks, subject: str) -> None:
        self.ranks, self.subject = ranks, subject
        self._rank, self._comm = context.rank, subcomm(context, ranks)
        self._making = f"making {subject}"
        self._slot = Slot(context, self._comm, self._making)
        self._mapped: NDArray[np.uint8] | None = None
        self._places: list[Place] = []
        self._win, self._freed = MPI.WIN_NULL, False
        self._atomics = WeakKeyDictionary[threading.Thread, Turns]()
        on_drop(self, self._slot.drop)

    def allocate(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Self:
        """Give every rank zeros. On one host they need no MPI window, and no help from their owner."""
        if len(self.ranks) > 1:
            self._mapped = map_blocks(self._comm, prod(shape) * dtype.itemsize, self._making)
        if self._mapped is not None:
            self.local = np.ndarray(shape, dtype, self._mapped[self._comm.rank])
            return self
        with agreeing(self._comm, self._making):
            zeros = np.zeros(shape, dtype)
        return self.expose(zeros)

    def expose(self, array: NDArray[Any]) -> Self:
        """Use each rank's own `array`, of any shape and strides."""
        self.local = array
        if len(self.ranks) > 1:
            low, high = byte_bounds(array) if array.size else (0, 0)
            mine = (
                Place(array.ctypes.data - low, array.shape, array.strides, array.dtype),
                secrets.token_bytes(16),
            )
            offers = gather_objects(self._comm, mine, f"{self._making} waiting for all of its ranks")
            self._places, name = [place for place, _ in offers], offers[0][1]
            self._win = with_room(partial(self._slot.open, name, array, low, high), self._comm)
        return self

    def free(self) -> None:
        if not self._freed:
            agree(self._comm, f"freeing {self.subject}", {})
            self._freed, self._mapped = True, None
            self._slot.free()

    def direct(self, rank: int) -> NDArray[Any] | None:
        """A rank's array, if this process can address it."""
        require_mpi(f"access to {self.subject}")
        if self._freed:
            raise Error(MPI.ERR_WIN, f"{self.subject} has been freed: make a new one")
        if rank == self._rank:
            return self.local
        if self._mapped is None:
            return None
        return np.ndarray(self.local.shape, self.local.dtype, self._mapped[self.ranks.index(rank)])

    def get(self, rank: int, section: Section, out: NDArray[Any]) -> Request:
        """Start reading a nonempty section on a rank that is not `direct`. It goes to `out`."""
        win, target, footprint = self._locate(rank, section)
        natives = [win.Rget(origin, target, where) for origin, where in footprint.pieces()]
        return self._access("get from", rank, natives, lambda: np.copyto(out, footprint.cells, "unsafe"))

    def put(self, rank: int, section: Section, values: NDArray[Any]) -> Request:
        """Start writing as `get` reads. `values` are read now, and have arrived after the wait."""
        win, target, footprint = self._locate(rank, section)
        footprint.cells[...] = values
        natives = [win.Rput(origin, target, where) for origin, where in footprint.pieces()]
        natives.append(_knock(win, target, footprint.offset))
        return self._access("put to", rank, natives, lambda: win.Flush(target))

    def atomic(self, rank: int, cell: int, operation: Literal["r", "+", "="], value: int = 0) -> int:
        """Replace, add to or just read an allocated integer, and return what it was, both as unsigned."""
        array, size = self.direct(rank), self.local.itemsize
        if not self._win and array is not None:
            return _core.fetch_and_apply(array.reshape(-1)[cell : cell + 1], operation, value)
        win, target = self._win, self.ranks.index(rank)

        def steps() -> Steps[int]:
            if IS_OPEN_MPI:
                yield _knock(win, target, cell * size)
            kind = MPI.UINT32_T if size == 4 else MPI.UINT64_T
            given, before = np.array([value], f"u{size}"), np.empty(1, f"u{size}")
            where, op = (cell * size, 1, kind), _ATOMIC_OPS[operation]
            yield win.Rget_accumulate((given, kind), (before, kind), target, where, op)
            win.Flush(target)
            return int(before[0])

        turns = self._atomics.setdefault(threading.current_thread(), Turns())
        return int(turns.run((rank, cell, operation, value), steps(), self._awaiting("atomic on", rank)))

    def _access(
        self, action: str, rank: int, natives: list[MPI.Request], finish: Callable[[], object]
    ) -> Request:
        return Composite(each_of(natives), self._awaiting(action, rank), lambda _: finish())._launch()

    def _awaiting(self, action: str, rank: int) -> str:
        return f"{action} {self.subject} waiting for rank {rank} to call MPI"

    def _locate(self, rank: int, section: Section) -> tuple[MPI.Win, int, Footprint]:
        target = self.ranks.index(rank)
        return self._win, target, Footprint(self._places[target], section)


def _knock(win: MPI.Win, target: int, offset: int) -> MPI.Request:
    """Completes once the target attends to us.

    `Flush` and Open MPI's atomics block until then, deaf to Ctrl-C and timeouts, so we wait for this first.
    """
    return win.Rget(np.empty(1, np.uint8), target, (offset, 1, MPI.BYTE))

"""A work: one call's plan on one set of arrays. It finds a binding and an exchange for them, and runs it."""

from collections.abc import Sequence
from typing import Any

from numpy.typing import NDArray

from ..binding import _core
from ..context.agreement import digest
from ..context.context import Context
from ..context.interrupts import significant_bytes
from ..geometry.cells import Cells
from ..geometry.plan import Plan, Section
from ..gpu.devices import device_of, may_share_memory, to_host, view_of
from ..requests.async_ids import join_async
from ..requests.lifetime import require_mpi
from . import holding
from .binding import Arrays, Binding
from .cache import cache
from .device_staging import DeviceStaging
from .exchange import Exchange, Label

Planner = tuple[Any, ...]
"""A function and its arguments, which stand for its plan in the cache."""

# Above this, making an exchange costs little beside a round, and the call may well be the only one.
MOST_BYTES_KEPT_FOR_NDARRAYS = 1 << 20
MOST_EXCHANGES_KEPT = 2


class Work(_core.Work):
    """Copies, or `adds`, from `sources` to `targets`, which may be on this rank's GPU. Local.

    Calling it makes one blocking round. Fills take their values from the `operands` of their target. Sums are
    made at the wait, in a fixed order. With `disjoint`, the caller promises that no cell is read and written.

    Its exchanges stay in the cache for other works of the same `owners`, while all those live; None stands
    for a plain ndarray. Without owners, it keeps one exchange to itself.
    """

    def __init__(
        self,
        context: Context,
        label: Label,
        plan: Plan | Planner,
        sources: Arrays,
        targets: Arrays,
        operands: Arrays = (),
        adds: bool = False,
        disjoint: bool = False,
        owners: Sequence[object] = (),
    ) -> None:
        require_mpi(label.operation)
        self.context, self.label, self.sources, self.targets, self.adds = (
            context,
            label,
            sources,
            targets,
            adds,
        )
        self._all = arrays = *sources, *targets, *operands
        devices = list(map(device_of, arrays))
        if len(gpus := sorted({each for each in devices if each is not None})) > 1:
            raise ValueError(f"{label.operation}: this rank's arrays are on GPUs {gpus}; keep them on one")
        self._gpu = gpus[0] if gpus else None
        disjoint = disjoint or not any(may_share_memory(a, b) for a in sources for b in targets)
        if isinstance(plan, Plan):
            self.binding = Binding(plan, sources, targets, adds, disjoint)
        else:
            forms = tuple([(array.shape, array.strides, array.dtype) for array in arrays])
            key = plan, forms, tuple(devices), adds, disjoint, sources[0] is targets[0]
            self.binding = cache.get(
                key, lambda: Binding(plan[0](*plan[1:]), sources, targets, adds, disjoint)
            )
        is_worth_keeping = None not in owners or (
            not gpus and self.binding.buffer_bytes <= MOST_BYTES_KEPT_FOR_NDARRAYS
        )
        self._owners = [owner for owner in owners if owner is not None and is_worth_keeping]
        self.nbytes = 0 if self._owners else self.binding.nbytes + self.binding.buffer_bytes
        stream, written = digest(label.stream), range(len(sources), len(sources) + len(targets))
        # On a GPU, an exchange has its operands built in.
        self._key = (
            self.binding,
            context,
            stream,
            label.operation,
            bool(gpus) and b"".join(map(bytes, operands)),
        )
        on_host = tuple(
            [array if device is None else None for array, device in zip(arrays, devices, strict=True)]
        )
        signature = digest((stream, label.operation, label.arguments))
        super().__init__(on_host, written.start, written.stop, stream, signature)

    def persistent(self) -> Exchange:
        """An inactive request of its own, which does this work at each start."""
        exchange = self._new_exchange()
        exchange._claim(self)
        exchange._keeps_work = True
        return exchange

    def claim(self) -> Exchange:
        """An inactive request, which does this work at its next start."""
        if (exchange := self.exchange) is not None and exchange._claim(self):
            return exchange  # type: ignore[no-any-return]
        for copy in range(MOST_EXCHANGES_KEPT if self._owners else 0):
            kept = cache.get((self._key, *map(id, self._owners), copy), self._new_exchange, self._owners)
            if kept._claim(self):
                break
        else:
            (kept := self._new_exchange())._claim(self)
        self.exchange = kept
        return kept

    def run(self) -> None:
        if not holding.resume(self):
            holding.run(self.claim(), self)

    def start(self, async_id: int) -> None:
        (exchange := self.claim()).Start()
        join_async(async_id, exchange)

    def values_read(self) -> list[bytes]:
        moves = *self.binding.plan.sends, *self.binding.plan.copies
        return [significant_bytes(to_host(view(self.sources, move.source))) for move in moves]

    def cells_written_early(self) -> list[NDArray[Any]]:
        moves = () if self.adds else (*self.binding.plan.receives, *self.binding.plan.copies)
        return [view(self.targets, move.target) for move in moves]

    def _new_exchange(self) -> Exchange:
        operands = range(len(self.sources) + len(self.targets), len(self._all))
        gpu = None if self._gpu is None else DeviceStaging(self._gpu, self._all, operands)
        return Exchange(self.binding, self.context, self.label, gpu)

    def _interrupted(self, exchange: Exchange, error: BaseException) -> None:
        holding.hold(exchange, self, error)

    def _announce_start(self) -> None:
        holding.go_on(self)


def view(arrays: Arrays, section: Section) -> NDArray[Any]:
    return view_of(arrays[section.slot], Cells.of(section, arrays[section.slot]))

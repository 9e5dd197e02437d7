"""A work: one call's plan on one set of arrays. It finds a binding and an exchange for them, and runs it."""

from collections.abc import Hashable, Sequence
from functools import partial
from itertools import product, starmap
from operator import attrgetter
from types import MappingProxyType
from typing import Any, Self
from zlib import crc32

from numpy.typing import NDArray

from ..binding import _core
from ..context.agreement import digest
from ..context.context import Context
from ..context.interrupts import significant_bytes
from ..geometry.cells import Cells
from ..geometry.plan import Plan, Section
from ..gpu.devices import address_of, device_of, may_share_memory, to_host, view_of
from ..requests.async_ids import join_async
from ..requests.lifetime import require_mpi
from . import holding
from .binding import Arrays, Binding, Planner, Profiles
from .cache import cache
from .device_staging import DeviceStaging, only_host_arrays
from .exchange import Exchange, Label
from .hosts import Host

# Above this, making an exchange costs little beside a round, and the call may well be the only one.
MOST_BYTES_KEPT_FOR_NDARRAYS = 1 << 20
MOST_EXCHANGES_KEPT = 2
MOST_BYTES_SHARED = 1 << 14
_FORM = attrgetter("shape", "strides", "dtype")


class Work(_core.Work):
    """Copies, or `adds`, from `sources` to `targets`, which may be on this rank's GPU. Local.

    Calling it makes one blocking round, in binding/work.c, on the `exchange` that it used last. Fills take
    their values from the `operands` of their target, and so do terms, unless they have one of the `profiles`.
    The ranks must agree on the `signed` values. Sums are made at the wait, in a fixed order. With
    `disjoint`, the caller promises that no cell is read and written.

    Its exchanges stay in the cache for other works of the same `owners`, while all those live; an owner of
    None stands for a plain ndarray. Without owners, it keeps one exchange to itself.
    """

    varied: object = None
    """See `replayed`."""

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
        signed: Arrays = (),
        profiles: Profiles = MappingProxyType({}),
    ) -> None:
        self.context, self.adds = context, adds
        arrays = *sources, *targets, *operands, *profiles.values()
        self._cuts, self._first_profile = (
            (len(sources), len(sources) + len(targets)),
            len(arrays) - len(profiles),
        )
        devices = tuple(map(device_of, arrays))
        self._gpus = set(devices) - {None}
        if len(self._gpus) > 1:
            raise ValueError(
                f"{label.operation}: this rank's arrays are on GPUs {list(self._gpus)}; keep them on one"
            )
        disjoint = disjoint or not any(starmap(may_share_memory, product(sources, targets)))
        bind = partial(Binding, plan, sources, targets, adds, disjoint, profiles)
        key = plan, *map(_FORM, arrays), devices, adds, disjoint, sources[0] is targets[0], *profiles
        self.binding = bind() if isinstance(plan, Plan) else cache.get(key, bind)

        has_ndarray = None in owners
        if has_ndarray and (self._gpus or self.binding.buffer_bytes > MOST_BYTES_KEPT_FOR_NDARRAYS):
            owners = ()
        self.nbytes = 0 if any(owners) else self.binding.nbytes + self.binding.buffer_bytes
        self._with_gpu_arrays: Arrays = arrays if self._gpus else ()
        self.may_be_pattern = disjoint and not self._gpus
        """Whether other arrays may take its slots: the sources, the targets, then the operands."""
        self._call_digest = digest((label.operation, label.arguments))
        self._operands_digest = crc32(b"".join(map(significant_bytes, signed)))
        on_host = only_host_arrays(arrays) if self._gpus else arrays
        self._take(label, on_host, list(filter(None, owners)), has_ndarray)

    def _take(self, label: Label, arrays: tuple[Any, ...], owners: list[object], runs_ahead: bool) -> None:
        self.label, self._owners, self._stream = label, owners, digest(label.stream)
        signature = self._stream ^ self._call_digest ^ self._operands_digest
        super().__init__(arrays, *self._cuts, self._stream, signature, runs_ahead)

    @property
    def _key(self) -> Hashable:
        # A GPU's exchange has its own copy of the operands, and the addresses of the profiles.
        built_in = self._gpus and (*map(bytes, self.operands), *map(address_of, self.profiles))
        return (
            self.binding,
            self.context,
            self._stream,
            self.label.operation,
            built_in or None,
            *map(id, self._owners),
        )

    @property
    def sources(self) -> Arrays:
        return self._arrays()[: self._cuts[0]]

    @property
    def targets(self) -> Arrays:
        return self._arrays()[slice(*self._cuts)]

    @property
    def operands(self) -> Arrays:
        return self._arrays()[self._cuts[1] : self._first_profile]

    @property
    def profiles(self) -> Arrays:
        return self._arrays()[self._first_profile :]

    def _arrays(self) -> Arrays:
        return self._with_gpu_arrays or [array if array.ndim else array[None] for array in self.arrays]

    def with_operands(self, operands: NDArray[Any], signed: NDArray[Any]) -> Self | None:
        """For a work with one target, whose dtype has no padding."""
        return self.on(self._cuts[1], operands, self._stream ^ self._call_digest ^ crc32(signed.data))

    def persistent(self) -> Exchange:
        """An inactive request of its own, which does this work at each start."""
        exchange = self._new_exchange()
        exchange._claim(self)
        exchange._keeps_work = True
        return exchange

    def claim(self) -> Exchange:
        """An inactive request, which does this work at its next start."""
        kept: Exchange | None = self.exchange
        if kept is not None and kept._claim(self):
            return kept
        for number in range(MOST_EXCHANGES_KEPT if self._owners else 0):
            kept = cache.get((self._key, number), self._new_exchange, self._owners)
            if kept._claim(self):
                break
        else:
            (kept := self._new_exchange())._claim(self)
        self.exchange = kept
        return kept

    def drop_exchanges(self) -> None:
        self.exchange = None
        for number in range(MOST_EXCHANGES_KEPT):
            cache.forget((self._key, number))

    def run(self) -> None:
        """The call, if its last exchange is in use or a round may have to be resumed."""
        if not holding.resume(self):
            holding.run(self.claim(), self)

    def _start_anew(self, async_id: int) -> None:
        exchange = self.claim()
        try:
            exchange.Start()
        finally:  # even if a signal follows the start
            if exchange._is_active:
                join_async(async_id, exchange)

    def values_read(self) -> list[bytes]:
        moves = *self.binding.plan.sends, *self.binding.plan.copies
        sources = self.sources
        read = [Cells.of(move.source, sources[move.source.slot]) for move in moves]
        cells = [to_host(view_of(sources[each.slot], each))[each.picks] for each in read]
        return list(map(significant_bytes, [*cells, *self.operands, *map(to_host, self.profiles)]))

    def cells_written_early(self) -> list[NDArray[Any]]:
        moves = () if self.adds else (*self.binding.plan.receives, *self.binding.plan.copies)
        return [view(self.targets, move.target) for move in moves]

    def _new_exchange(self) -> Exchange:
        require_mpi(self.label.operation)
        gpu = (
            DeviceStaging([*self.sources, *self.targets], self.operands, self.profiles)
            if self._gpus
            else None
        )
        return Exchange(self.binding, self.context, self.label, gpu)

    def _interrupted(self, exchange: Exchange, error: BaseException) -> None:
        holding.hold(exchange, self, error)

    def _announce_start(self) -> None:
        holding.go_on(self)


class Pattern:
    """Makes works like one on a single array, for other arrays of that layout. It keeps no array.

    Their first rounds share an exchange if they can, since a temporary array may have no second.
    """

    def __init__(self, work: Work) -> None:
        self.arguments, self._operands = work.label.arguments, work.operands[0]
        self._attributes = vars(work) | {"_owners": None}
        host, legs = work.context.existing_service(Host), work.binding.legs
        # An MPI request serves one stream, and a large buffer should go with its array.
        self._can_share = not work.binding.staging_bytes and all(
            host and leg.nbytes <= MOST_BYTES_SHARED and host.neighbour(leg.peer, leg.nbytes) is not None
            for leg in legs
        )
        self._exchange: Exchange | None = None

    def work_for(self, label: Label, array: NDArray[Any], owner: object) -> Work:
        work = Work.__new__(Work)
        work.__dict__ = self._attributes.copy()
        work._take(label, (array, array, self._operands), [owner], False)
        if self._can_share:
            work.borrowed = self._exchange = self._exchange or work._new_exchange()
        return work


def view(arrays: Arrays, section: Section) -> NDArray[Any]:
    return view_of(arrays[section.slot], Cells.of(section, arrays[section.slot]))

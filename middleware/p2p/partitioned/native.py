"""Partitioned requests that MPI's own carry, so that they match those of a C or Fortran rank.

The checks, the packing and the wait are ours. A receive's partitions all arrive at the end of its round:
MPICH shows none earlier, and Open MPI's `Parrived` is wrong if the sender has other partitions.
"""

from functools import partial
from itertools import count

from mpi4py import MPI

from ...binding import _core
from ...compat.partitioned_faults import Landing, ends_with_nothing_ready, means_unequal_totals
from ...compat.vendor import IS_OPEN_MPI
from ...compat.world import free, world
from ...requests.errors import Error
from ...requests.shutdown import on_drop
from ..buffers import LARGEST_COUNT
from ..envelope import describe_message
from .base import Partitioned, Transfer
from .marking import AfterGpu, Marking
from .receive import Arriving

_ADVICE = "wrap the communicator with mw.Comm on all its ranks, without local=True, or use Send_init"


class RequestHolder:
    """MPI's request. The compiled part hides it from the garbage collector, so it does not refer to ours."""

    def __init__(self, transfer: Transfer, call: str, info: MPI.Info) -> None:
        self.staging = staging = transfer.staging
        self._partitions, self._datatypes = transfer.partitions, staging.datatypes
        self._is_active = self._starts_last = False
        self.rounds_ended = 0
        datatype = staging.buffer.datatype
        try:
            _require_support(transfer, call)
            # Some versions of Open MPI receive the sender's count of the receiver's items.
            item = datatype.Dup() if staging.is_plain else MPI.BYTE.Create_contiguous(datatype.size)
            self._datatypes.append(item.Commit())
            spec = staging.whole, staging.items, item
            arguments = spec, transfer.partitions, transfer.peer, transfer.tag, info
            self.request: MPI.Prequest = getattr(MPI.Comm, call)(transfer.comm, *arguments)
        except BaseException as error:
            self._free_datatypes()
            if isinstance(error, NotImplementedError):
                name, version = MPI.get_vendor()
                raise _unsupported(call, f"{name} {'.'.join(map(str, version))} has none") from None
            raise

    def start(self) -> None:
        self._readied = count(1)
        if not self._starts_last:
            self.request.Start()
        self._is_active = True

    def start_send(self) -> None:
        self.start()
        if IS_OPEN_MPI and self.rounds_ended == 1:
            self._starts_last = ends_with_nothing_ready(self.request)

    def release(self, partition: int) -> None:
        if self.staging.packs:
            self.staging.pack(partition, partition + 1)
        self.request.Pready(partition)
        if self._starts_last and next(self._readied) == self._partitions:
            self.request.Start()

    def has_ended(self) -> bool:
        try:
            if not self.request.Test():
                return False
        except MPI.Exception:
            self._is_active = False
            raise
        self._is_active = False
        self.rounds_ended += 1
        return True

    def free(self) -> None:
        """Once Open MPI has freed a request that it never ran, later ones hang."""
        if self._is_active or (IS_OPEN_MPI and not self.rounds_ended):
            _core.keep_forever(self)
        else:
            free(self.request)
            self._free_datatypes()

    def _free_datatypes(self) -> None:
        while self._datatypes:
            free(self._datatypes.pop())


def _unsupported(call: str, reason: str) -> Error:
    message = f"{call} needs MPI's own partitioned calls here, as with local=True, but {reason}; {_ADVICE}"
    return Error(MPI.ERR_UNSUPPORTED_OPERATION, message)


def _require_support(transfer: Transfer, call: str) -> None:
    if not IS_OPEN_MPI:
        return
    if not MPI.Is_initialized():
        raise _unsupported(call, "Open MPI's need MPI.COMM_WORLD")
    comm = transfer.comm
    peers = comm.Get_remote_group() if comm.Is_inter() else comm.Get_group()
    (world_rank,) = peers.Translate_ranks([transfer.peer], world.group)
    peers.Free()
    if world_rank == MPI.UNDEFINED:
        raise _unsupported(call, f"Open MPI's cannot reach rank {transfer.peer}, which is of another job")
    if len(transfer.staging.data) // transfer.partitions > LARGEST_COUNT:
        raise _unsupported(call, "Open MPI's take no partition of 2 GiB")


class NativeSide(Partitioned):
    def _hold(self, transfer: Transfer, call: str, info: MPI.Info) -> None:
        self._take(transfer)
        self._holder = RequestHolder(transfer, call, info)
        self._free_holder = on_drop(self, self._holder.free)

    def _release(self) -> None:
        super()._release()
        self._free_holder()
        del self._holder, self._staging

    def _describe_with(self, side: str, detail: str) -> str:
        waiting = describe_message(f"MPI's own partitioned {side}", self._peer, self._tag, self._place)
        stall = "; Open MPI also waits until every rank of the job has made a partitioned call"
        return waiting + detail + stall * (IS_OPEN_MPI and self._round == 1)


class NativeSend(Marking, NativeSide):
    """A partitioned send."""

    def __init__(self, transfer: Transfer, info: MPI.Info) -> None:
        self._hold(transfer, "Psend_init", info)
        self._open_with(memoryview(b""), per_group=1, aggregates=False)
        releases = tuple(partial(self._holder.release, k) for k in range(self._partitions))
        self._use_groups(releases, self._holder.has_ended)

    def _begin(self) -> None:
        self._holder.start_send()

    def _describe(self) -> str:
        return self._describe_with("send", self._describe_unready())


class NativeGpuSend(AfterGpu, NativeSend):
    """A partitioned send from a GPU."""


class NativeReceive(Arriving, NativeSide):
    """A partitioned receive. Its `landing`, if it has one, holds the staging's data."""

    _saved: bytes | None = None
    _misfit: str | None = None

    def __init__(self, transfer: Transfer, info: MPI.Info, landing: Landing | None) -> None:
        self._hold(transfer, "Precv_init", info)
        self._landing = landing
        self._divide(self._staging.data, self._partitions, self._staging.packs)
        self._open(persistent=True, driven=True)

    def _begin(self) -> None:
        if not (self._staging.packs or self._holder.rounds_ended):  # MPICH writes before it compares sizes
            self._saved = bytes(self._staging.data)
        self._staging.expect()
        self._holder.start()

    def _poll(self) -> bool:
        try:
            if not self._holder.has_ended():
                return False
        except MPI.Exception as error:
            if self._saved is not None:
                self._staging.data[:] = self._saved
            if not means_unequal_totals(error):
                raise
            raise self._unequal_totals("another number of") from error
        self._saved = None
        if self._landing and self._holder.rounds_ended == 1:
            self._misfit = self._landing.misfit()
        if self._misfit:
            raise self._unequal_totals(self._misfit)
        self._arrive(0, self._nbytes or self._partitions)
        return True

    def _unequal_totals(self, amount: str) -> Error:
        return Error(
            MPI.ERR_TRUNCATE,
            f"partitioned transfer with tag {self._tag}: this rank receives {self._nbytes} bytes, but "
            f"rank {self._peer} sends {amount} bytes; give both sides the same total size",
        )

    def _describe(self) -> str:
        return self._describe_with("receive", "")

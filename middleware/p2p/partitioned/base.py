"""What partitioned sends and receives have in common."""

import weakref
from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

from mpi4py import MPI

from ...context.agreement import digest
from ...context.context import Context
from ...geometry.arguments import integer
from ...requests.request import Prequest
from ...requests.settings import settings
from ..buffers import Buffer
from ..envelope import describe_message
from .link import link_to
from .pairing import Pairing, Terms
from .staging import Staging

# A lane copies twice, which pays while the buffer is small, or the copies overlap with its filling.
LARGEST_LANE, LARGEST_UNDIVIDED_LANE = 16 << 20, 1 << 20


class Transfer(NamedTuple):
    """The checked arguments of one side."""

    comm: Any
    context: Context | None
    is_native: bool
    staging: Staging
    partitions: int
    peer: int
    tag: int


def checked_partitions(partitions: int, most: int) -> int:
    if (number := integer("partitions", partitions, 1)) > most:
        raise ValueError(f"partitions={partitions}: pass at most {most}")
    return number


class Partitioned(Prequest):
    """The rules of every request that has partitions."""

    _round: Any
    _forget: Any
    _use_groups: Any

    def _take_partitions(self, partitions: int, most: int) -> int:
        self._partitions = checked_partitions(partitions, most)
        return self._partitions

    def _take(self, transfer: Transfer) -> None:
        _, _, _, self._staging, self._partitions, self._peer, self._tag = transfer
        self._nbytes, self._place = len(self._staging.data), transfer.comm._place

    def Free(self) -> None:
        """Make the request null. It must be inactive. Local."""
        if self._is_active:
            self._refuse("Free")
        super().Free()

    def __exit__(self, *error: object) -> None:
        if not (error and error[0] and self._is_active):  # a refused Free would hide the cause
            super().__exit__(*error)

    def _index(self, partition: int) -> int:
        index = partition if type(partition) is int else integer("partition", partition)
        if not 0 <= index < self._partitions:
            raise IndexError(f"partition={index}: pass 0 to {self._partitions - 1}")
        return index

    def _check_peer(self) -> None:
        """Called now and then while the round stands still."""

    def _release(self) -> None:
        self._forget()


class TransferSide(Partitioned):
    """One side of the transfer of a buffer. With `PROC_NULL` as its peer, it has no link and no pairing."""

    _pairing: Pairing
    _is_linked = False

    def _take_terms(self, transfer: Transfer, sends: bool) -> None:
        self._take(transfer)
        nbytes, partitions = self._nbytes, self._partitions
        largest = LARGEST_UNDIVIDED_LANE if sends and partitions == 1 else LARGEST_LANE
        shares = settings().shared_memory and 0 < nbytes <= largest and not self._staging.packs
        self._terms = Terms(sends, self._tag, partitions, nbytes, _host() if shares else 0)

    @property
    def _pair_number(self) -> int:
        """The same at both ends, once a round is over, and unique among the sender's to this receiver."""
        return self._pairing.serial if self._terms.sends else self._pairing.their_serial

    def _connect(self, context: Context | None, wanted_groups: int = 0) -> None:
        assert context is not None
        self._context = context  # keeps this rank from leaving the channel
        self._link = link_to(context, self._peer)
        self._pairing = self._link.open(self._terms, wanted_groups)
        self._pairing.request = weakref.ref(self)
        self._pairing.datatypes += self._staging.datatypes
        self._terms, self._is_linked = self._pairing.mine or self._terms, True

    def _make_groups(self, sender: Terms, init: Callable[[Any, int, int], MPI.Prequest]) -> None:
        for tag, begin, end in sender.groups():
            group = Buffer(self._staging.whole[begin:end], end - begin, MPI.BYTE).with_own_datatype()
            self._pairing.datatypes.append(group.datatype)
            self._pairing.groups.append(init(group.spec, self._link.peer.rank, tag))

    def _check_peer(self) -> None:
        try:
            self._link.poll()
        except MPI.Exception as error:
            self._pairing.error = error
        self._raise_failure()

    def _raise_failure(self) -> None:
        if failure := self._link.failure(self._pairing, self._round):
            self._leave_messages()
            raise failure.with_traceback(None)

    def _leave_messages(self) -> None:
        self._use_groups()
        self._link.end_messages(self._pairing, self._staging)

    def _describe_with(self, detail: str) -> str:
        side, missing = ("send", "Precv_init") if self._terms.sends else ("receive", "Psend_init")
        if not self._is_linked:
            return f"partitioned {side} {'to' if self._terms.sends else 'from'} PROC_NULL"
        waiting = describe_message(f"partitioned {side}", self._peer, self._terms.tag, self._place)
        return (waiting if self._pairing.theirs else f"{waiting} to call {missing}") + detail

    def _release(self) -> None:
        if self._is_linked:
            self._link.close(self._pairing, self._round)
            del self._context
        super()._release()
        del self._staging

    def __del__(self) -> None:
        if self and self._is_linked:
            self._link.dropped.append((self._pairing, self._round))


def in_order(*steps: Callable[[], object]) -> None:
    for step in steps:
        step()


@cache
def _host() -> int:
    return digest(MPI.Get_processor_name()) | 1

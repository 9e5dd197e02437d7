"""What partitioned sends and receives have in common."""

from collections.abc import Callable
from functools import cache
from typing import Any

from mpi4py import MPI

from ...geometry.arguments import integer
from ...runtime.agreement import digest
from ...runtime.errors import Error
from ...runtime.request import Prequest
from ...runtime.settings import settings
from ..buffers import Buffer, parse_buffer
from .office import Office
from .pairing import Terms
from .staging import Staging

# A lane copies twice, which pays while the buffer is small, or the copies overlap with its filling.
LARGEST_LANE, LARGEST_UNDIVIDED_LANE = 16 << 20, 1 << 20


class Partitioned(Prequest):
    """The rules of every request that has partitions."""

    _round: Any
    _forget: Any
    _use_groups: Any

    def _take_partitions(self, partitions: int, most: int) -> int:
        self._partitions = integer("partitions", partitions, 1)
        if self._partitions > most:
            raise ValueError(f"partitions={partitions}: pass at most {most}")
        return self._partitions

    def Free(self) -> None:
        """Make the request null. It must be inactive. Local."""
        if self._is_active:
            self._refuse("Free")
        super().Free()

    def Cancel(self) -> None:
        """Always raises: a partitioned request cannot be cancelled. Local."""
        raise Error(MPI.ERR_REQUEST, "Cancel on a partitioned request: complete its round, then Free it")

    def Pready(self, partition: int) -> None:
        raise Error(MPI.ERR_REQUEST, "Pready needs a request from Psend_init")

    def Parrived(self, partition: int) -> bool:
        raise Error(MPI.ERR_REQUEST, "Parrived needs a request from Precv_init")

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


class Buffered(Partitioned):
    """A partitioned request for a buffer. Unless it is also `Connected`, its peer is `PROC_NULL`."""

    def _take_arguments(
        self, office: Office, buf: Any, partitions: int, peer: int, tag: int, sends: bool
    ) -> None:
        partitions = self._take_partitions(partitions, 2**31 - 1)
        self._peer = _checked_peer("dest" if sends else "source", peer, office.size)
        tag = _checked_tag(tag, office.tag_ub)
        if self._peer == MPI.PROC_NULL:  # as in mpi4py, the buffer is ignored
            buf = [None, 0, MPI.BYTE]
        self._staging = Staging(parse_buffer(buf, writable=not sends, parts=partitions), partitions)
        nbytes = len(self._staging.data)
        largest = LARGEST_UNDIVIDED_LANE if sends and partitions == 1 else LARGEST_LANE
        shares = settings().shared_memory and 0 < nbytes <= largest and not self._staging.packs
        self._terms = Terms(sends, tag, partitions, nbytes, _host() if shares else 0)

    def _release(self) -> None:
        super()._release()
        del self._staging


class Connected(Buffered):
    """A partitioned request with a partner."""

    def _connect(self, office: Office, wanted_groups: int = 0) -> None:
        self._office = office  # kept alive
        self._link = office.link(self._peer)
        self._pairing = self._link.open(self._terms, wanted_groups)
        self._pairing.datatypes += self._staging.datatypes
        self._terms = self._pairing.mine or self._terms

    def _make_groups(self, sender: Terms, init: Callable[[Any, int, int], MPI.Prequest]) -> None:
        for tag, begin, end in sender.groups():
            group = Buffer(self._staging.data[begin:end], end - begin, MPI.BYTE).with_own_datatype()
            self._pairing.datatypes.append(group.datatype)
            self._pairing.groups.append(init(group.spec, self._peer, tag))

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

    def _describe_partner(self) -> str:
        missing = "Precv_init" if self._terms.sends else "Psend_init"
        return f"waiting for rank {self._peer}" + ("" if self._pairing.theirs else f" to call {missing}")

    def _release(self) -> None:
        self._link.close(self._pairing, self._round)
        super()._release()
        del self._office

    def __del__(self) -> None:
        if self:
            self._link.dropped.append((self._pairing, self._round))


@cache
def _host() -> int:
    return digest(MPI.Get_processor_name()) | 1


def _checked_peer(name: str, peer: int, size: int) -> int:
    peer = integer(name, peer)
    if peer == MPI.ANY_SOURCE:
        raise ValueError(f"{name}=MPI.ANY_SOURCE ({peer}): partitioned calls take no wildcard; pass a rank")
    if peer != MPI.PROC_NULL and not 0 <= peer < size:
        raise ValueError(f"{name}={peer}: pass a rank from 0 to {size - 1}, or MPI.PROC_NULL")
    return peer


def _checked_tag(tag: int, upper_bound: int) -> int:
    tag = integer("tag", tag)
    if tag == MPI.ANY_TAG:
        raise ValueError(
            f"tag=MPI.ANY_TAG ({tag}): partitioned calls take no wildcard; pass the sender's tag"
        )
    if not 0 <= tag <= upper_bound:
        raise ValueError(f"tag={tag}: pass 0 to {upper_bound}")
    return tag

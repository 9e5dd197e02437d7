"""Partitioned receives."""

from collections.abc import Iterator
from functools import partial

from mpi4py import MPI

from ...binding import _core
from ...context.tags import CONTROL_TAG
from ...requests.errors import Error
from ...requests.lifetime import require_mpi
from .base import Partitioned, Transfer, TransferSide, in_order
from .pairing import Terms


class Arriving(_core.Precv, Partitioned):
    """`Parrived` and `arrivals`, and the end of a round."""

    def Parrived(self, partition: int) -> bool:
        """Whether that partition may be read. True if the request is inactive or null. Local."""
        index = self._index(partition)
        require_mpi("Parrived")
        if not self._is_active or self._has_arrived(index):
            return True
        _core.progress()
        self._raise_error()
        if not self._is_active or self._has_arrived(index):
            return True
        _core.give_way()
        return False

    def arrivals(self) -> Iterator[int]:
        """Yield each partition of this round once, as it arrives, waiting in between. Local.

        The round still needs its `Wait`.
        """
        require_mpi("arrivals")
        if not self._is_active:
            raise Error(MPI.ERR_REQUEST, "arrivals on a request that is not active: Start it first")
        round_number, place = self._round, 0

        def following() -> int | None:  # not a generator, which an interrupt would end for good
            nonlocal place
            if place == self._partitions:
                return None
            if not self._can_tell(place, round_number):
                require_mpi("arrivals")
                _core.wait_until(partial(self._can_tell, place, round_number), self)
            if self._round != round_number or place >= self._arrived:
                self._raise_error()
                raise Error(MPI.ERR_REQUEST, "arrivals outlasted its round: call it again after each Start")
            partition: int = self._arrival(place)
            place += 1
            return partition

        return iter(following, None)

    def _can_tell(self, place: int, round_number: int) -> bool:
        return (
            place < self._arrived or self._round != round_number or not self._is_active or bool(self._error)
        )

    def _raise_error(self) -> None:
        """A round that has failed ends here, so that nobody polls it for ever."""
        if self._error:
            self.Wait()

    def _report(self, status: MPI.Status | None) -> None:
        if status is not None:
            self._report_nothing(status)
            status.source = self._peer
            if self._peer != MPI.PROC_NULL:
                status.tag = self._tag
                status.Set_elements(MPI.BYTE, self._nbytes)

    def _unpack(self, first: int, stop: int) -> None:
        self._staging.unpack(first, stop)


class Receive(Arriving, TransferSide):
    """A partitioned receive."""

    def __init__(self, transfer: Transfer) -> None:
        self._take_terms(transfer, sends=False)
        self._divide(self._staging.data, self._partitions, self._staging.packs_whole)
        self._empty_ready = bytearray()
        if self._peer != MPI.PROC_NULL:
            self._connect(transfer.context)
        self._open(persistent=True, driven=True)

    def _begin(self) -> None:
        """From the second round on, we know the sender's groups, and MPI can receive them by itself."""
        self._staging.expect()
        if self._round == 0 or not self._is_linked:
            return
        pairing, sender, peer = self._pairing, self._pairing.theirs, self._link.peer
        if sender is None or self._link.failure(pairing, self._round + 1):
            return
        self._make_groups(sender, peer.comm.Recv_init)
        start_all = partial(MPI.Prequest.Startall, pairing.groups)
        if self._staging.packs:  # once it has its tools, the compiled part calls only them
            start_all = partial(in_order, self._staging.expect, start_all)
        test_any = partial(MPI.Request.Testany, pairing.groups, status := MPI.Status())
        probe = partial(peer.comm.Iprobe, peer.rank, CONTROL_TAG)
        tools = start_all, test_any, status, probe, pairing.pieces, peer.incoming
        self._use_groups(len(pairing.groups), sender.group_bytes, tools)

    def _poll(self) -> bool:
        """Read the sender's control messages. The compiled part sees for itself when the round is over."""
        if not self._is_linked:
            self._arrive(0, self._partitions)
            return True
        self._check_peer()
        if sender := self._pairing.theirs:
            self._collect_pieces(sender)
            if self._pairing.lane:
                self._accept_shared_memory(sender)
        return False

    def _collect_pieces(self, sender: Terms) -> None:
        pieces, store = self._pairing.pieces, self._staging.store
        while pieces and pieces[0][0][0] == self._round:
            words, payload = pieces.popleft()
            for begin, end in zip(words[1::2], words[2::2], strict=True):
                if sender.nbytes:
                    store(begin, end, payload[: end - begin])
                    payload = payload[end - begin :]
                    self._arrive(begin, end)
                else:
                    self._arrive_empty(begin, end, sender.partitions)

    def _arrive_empty(self, first: int, stop: int, theirs: int) -> None:
        """Empty partitions arrive as if they were not: ours do when all that they would overlap are ready."""
        ready = self._empty_ready = self._empty_ready or bytearray(theirs)
        ready[first:stop] = b"\1" * (stop - first)
        ours = self._partitions
        for k in range(first * ours // theirs, -(-stop * ours // theirs)):
            if ready.find(0, k * theirs // ours, -(-(k + 1) * theirs // ours)) < 0:
                self._arrive(k, k + 1)
        if self._arrived == ours:
            ready.clear()

    def _accept_shared_memory(self, sender: Terms) -> None:
        (secret, segment), self._pairing.lane = self._pairing.lane, ()
        if lane := _core.open_lane(sender.nbytes, sender.partitions, secret, segment):
            self._join_lane(lane)

    def _describe(self) -> str:
        missing = f"{self._partitions - self._arrived} of {self._partitions} partitions missing"
        return self._describe_with(f", with {missing}")

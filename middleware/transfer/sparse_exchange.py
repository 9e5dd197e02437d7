"""Each rank sends packets of bytes to any others, and none knows beforehand who sends to it.

Within a host, the ranks post to the mailbox and then meet in a tally, after which every packet is there.
Otherwise they agree, send, and probe until a barrier, which each joins once its sends have been matched.
Either way a rank's work grows with its peers, and with the logarithm of the number of ranks.
"""

from collections import deque
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from math import prod
from typing import Any, NamedTuple, cast

import numpy as np
from mpi4py import MPI

from ..binding import _core
from ..context.agreement import agree, agreement, awaiting_all, digest, show
from ..context.context import Context
from ..context.counts import bytes_type
from ..context.interrupts import Turns, say_only_again, significant_bytes
from ..context.tags import tag_ranges
from ..context.tallies import combine
from ..requests.composite import Steps
from ..requests.errors import Error
from .hosts import Host

Packets = dict[int, Any]
"""Contiguous bytes, none empty, by the other rank's number in the team."""
Form = tuple[np.dtype[Any], tuple[int, ...]]
"""A column's dtype, and the shape of one of its rows."""
_BY_MESSAGE = "by message"
_SIZES_KEPT, _CALLS_KEPT = range(1 << 15, 1 << 23), 2


class Agreed(NamedTuple):
    """What all ranks must have alike in a call, or they raise."""

    operation: str
    arguments: Mapping[str, object]
    signature: int
    forms: Sequence[Form]
    """Of the columns that follow one another in a packet."""
    width: int
    """The bytes in a row of them all."""

    @classmethod
    def on(cls, operation: str, arguments: Mapping[str, object], forms: Sequence[Form]) -> "Agreed":
        width = sum(dtype.itemsize * prod(shape) for dtype, shape in forms)
        return cls(operation, arguments, digest(show(operation, arguments)), forms, width)

    def contents(self, packets: Packets) -> dict[int, list[bytes]]:
        """Equal for equal values, whatever garbage lies in their padding."""
        found: dict[int, list[bytes]] = {}
        for rank, packet in packets.items():
            offset, rows = 0, len(packet) // self.width
            for dtype, shape in self.forms:
                column = np.frombuffer(packet, dtype, rows * prod(shape), offset)
                found.setdefault(rank, []).append(significant_bytes(column))
                offset += column.nbytes
        return found


class _Posting(NamedTuple):
    call: Agreed
    packets: Packets
    number: int
    is_complete: bool


class SparseExchange:
    """Among the `ranks` of a context, whose collective calls take these `turns`. Making it is local."""

    def __init__(self, context: Context, turns: Turns, ranks: Sequence[int]) -> None:
        self.turns, self.rank, self.size = turns, turns.comm.rank, len(ranks)
        self._tag, host = tag_ranges(context.tag_ub).packets, context.service(Host)
        self._route: Any = None
        if host.mailbox and all(rank in host.neighbours for rank in ranks):
            self._route = host.mailbox, [host.neighbours[rank] for rank in ranks], digest(("packets", ranks))
        self._number = 0
        """On this rank's latest packets. Those of earlier calls have lower ones."""
        self._posting: _Posting | None = None
        """Of a call that has not got as far as collecting."""
        self._sizes: deque[int] = deque()
        self._asked: tuple[Packets, Packets] | None = None
        """The questions that went and came in a call whose answers have not."""

    def run(self, call: Agreed, packets: Packets) -> Packets:
        """The packets for this rank, by ascending sender. Collective.

        An interrupted call must be made again: going on without it would lose what the others have sent.
        """
        turns = self.turns
        if self.size == 1:
            return {}
        if self._route and (turns._pending is None or turns.resumable_call() != (call, _BY_MESSAGE)):
            posting = self._post(call, packets)
            votes = np.array([not posting.is_complete, posting.number, -posting.number])
            try:
                combine(turns, *call[:3], votes, "max")
            except BaseException as error:
                if turns._pending and self._is_pending(call):
                    turns._pending = turns._pending._replace(is_whole=False)
                    say_only_again(error)
                raise
            lacks_room, self._number, minus_lowest = votes.tolist()
            received: Packets = _core.collect_packets(self._route, self._number)
            self._posting = None
            # After a call that failed, the ranks may have counted differently; then no packet can be trusted.
            if not lacks_room and self._number == -minus_lowest:
                return received
        steps, subject = self._by_message(call, packets), awaiting_all(turns.comm, call.operation)
        sent = partial(call.contents, packets)
        return cast(Packets, turns.run((call, _BY_MESSAGE), steps, subject, sent, is_whole=False))

    def refuse(self, operation: str, error: Exception) -> None:
        """In place of `run`, on a rank whose arguments are bad. All ranks raise the `error`."""
        agree(self.turns.comm, operation, {}, error)

    def ask(
        self, asking: Agreed, questions: Packets, answering: Agreed, answer: Callable[[Packets], Packets]
    ) -> Packets:
        """Two runs: `answer` turns the others' questions into packets for them. Either run can be resumed."""
        if not (self._asked and self._is_pending(answering) and self._asked[0] == questions):
            self._asked = questions, self.run(asking, questions)
        answers = self.run(answering, answer(self._asked[1]))
        self._asked = None
        return answers

    def _is_pending(self, call: Agreed) -> bool:
        """Whether it was interrupted, and `run` could resume it."""
        return self.turns.resumable_call() in (call[:2], (call, _BY_MESSAGE))

    def _post(self, call: Agreed, packets: Packets) -> _Posting:
        earlier = self._posting
        if earlier and self._is_pending(earlier.call):
            if call == earlier.call and call.contents(packets) == call.contents(earlier.packets):
                return earlier
            raise Error(
                MPI.ERR_OTHER,
                f"{call.operation}: this rank was interrupted in another call ({earlier.call.operation}), so "
                "the ranks are out of step. Repeat that call, with the same values",
            )
        self._number += 1
        is_complete = _core.post_packets(self._route, self._number, packets)
        self._posting = _Posting(call, packets, self._number, is_complete)
        for packet in packets.values():
            if len(packet) in _SIZES_KEPT:
                self._keep_slots(len(packet))
        return self._posting

    def _keep_slots(self, nbytes: int) -> None:
        """The next step's packets will be about as large, and new pages cost far more than the copy."""
        _core.count_user(self._route, nbytes, 1)
        self._sizes.append(nbytes)
        if len(self._sizes) > _CALLS_KEPT * self.size:
            _core.count_user(self._route, self._sizes.popleft(), -1)

    def _by_message(self, call: Agreed, packets: Packets) -> Steps[Packets]:
        comm, tag, status = self.turns.comm, self._tag, MPI.Status()
        yield from agreement(comm, call.operation, call.arguments)
        awaited, receives, received = [], [], {}
        for rank, packet in packets.items():
            with bytes_type(len(packet)) as (count, datatype):
                awaited.append(comm.Issend((packet, count, datatype), rank, tag))
        for is_meeting in False, True:
            if is_meeting:
                awaited = [comm.Ibarrier()]
            while not all(map(MPI.Request.Test, awaited)):
                yield lambda: comm.Iprobe(MPI.ANY_SOURCE, tag) or all(map(MPI.Request.Test, awaited))  # noqa: B023
                while comm.Iprobe(MPI.ANY_SOURCE, tag, status):
                    received[status.source] = packet = np.empty(status.Get_elements(MPI.BYTE), np.uint8)
                    with bytes_type(len(packet)) as (count, datatype):
                        receives.append(comm.Irecv((packet, count, datatype), status.source, tag))
        yield from receives
        return dict(sorted(received.items()))

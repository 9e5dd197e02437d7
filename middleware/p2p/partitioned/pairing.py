"""What one side of a partitioned transfer knows about itself and its partner."""

from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from mpi4py import MPI

from ...compat.world import free


class Terms(NamedTuple):
    """One side's half of the handshake."""

    sends: bool
    tag: int  # the user's
    partitions: int
    nbytes: int
    host: int  # 0 if this side will not use shared memory
    per_group: int = 0  # the sender's partitions that travel as one message
    group_tags: tuple[int, ...] = ()

    @property
    def group_bytes(self) -> int:
        return self.per_group * (self.nbytes // self.partitions)

    def groups(self) -> Iterator[tuple[int, int, int]]:
        """The tag, first byte and end of each of a sender's groups."""
        step = self.group_bytes
        for k, tag in enumerate(self.group_tags):
            yield tag, k * step, min((k + 1) * step, self.nbytes)


@dataclass(eq=False, slots=True)
class Pairing:
    """Made by our init or by the partner's handshake, whichever comes first; it outlives a freed request."""

    mine: Terms | None = None
    theirs: Terms | None = None
    request: Callable[[], Any] | None = None  # a weak reference to ours
    serial: int = 0  # names our side in control messages
    their_serial: int = 0
    my_rounds: int | None = None  # once that side is freed
    their_rounds: int | None = None
    error: Exception | None = None
    lane: tuple[int, ...] = ()  # on offer to the receiver
    pieces: deque[tuple[tuple[int, ...], memoryview]] = field(
        default_factory=deque
    )  # that the receiver has yet to copy out
    groups: list[MPI.Prequest] = field(default_factory=list)
    closers: list[MPI.Request] = field(default_factory=list)
    datatypes: list[MPI.Datatype] = field(default_factory=list)

    def end_messages(self) -> list[MPI.Request]:
        """Free our sub-requests. Returns those cut short, as they hold memory that MPI may still touch."""
        cut_short = []
        for request in [*self.groups, *self.closers]:
            try:
                if not request.Test() and self.mine and not self.mine.sends:
                    request.Cancel()
                if not request.Test():
                    cut_short.append(request)
                free(request)
            except MPI.Exception:  # its peer has failed
                cut_short.append(request)
        self.groups.clear()
        self.closers.clear()
        return cut_short

"""The bytes of a partitioned buffer, which are all that travels."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from mpi4py import MPI

from ...compat.world import free, world
from ..buffers import Buffer

LARGEST_PACK = 1 << 30  # MPI_Pack counts bytes in an int

Room = Callable[[int], memoryview]
"""Gives that many bytes of host memory."""


class Staging:
    """`data` is the user's memory; or a packed copy, if the datatype has gaps or an order of its own.

    Given a `room`, it is always a copy, and lies there.
    """

    def __init__(self, buffer: Buffer, partitions: int, room: Room | None = None) -> None:
        self.buffer, self.items = buffer, buffer.count // partitions
        self._address = 0 if buffer.memory is MPI.BOTTOM else buffer.memory.address
        self.is_plain = not buffer.nbytes or _is_plain(buffer.datatype)
        self.packs = buffer.nbytes > 0 and (room is not None or not self.is_plain)
        self.datatypes: list[MPI.Datatype] = []
        if not self.is_plain and buffer.datatype.size > LARGEST_PACK:
            raise ValueError(
                f"buf: its datatype has size {buffer.datatype.size}; "
                f"partitioned calls take at most {LARGEST_PACK} bytes an item"
            )
        if room is not None:
            self.data = room(buffer.nbytes)
        elif self.packs:
            self.data = np.empty(buffer.nbytes, np.uint8).data
        else:
            self.data = memoryview(buffer.memory[: buffer.nbytes] if buffer.nbytes else bytearray())
        self.whole: Any = self.data
        """Where MPI sends whole groups from, or receives them."""
        self.packs_whole = self.packs
        if not self.is_plain:
            # mpi4py's Pack counts items by their extent, so those that do not ascend go one by one.
            self._extent = buffer.datatype.extent
            self.datatypes.append(buffer.datatype.Create_resized(0, max(self._extent, 1)).Commit())

    def expect(self) -> None:
        """A round of a receive begins."""

    def store(self, begin: int, end: int, piece: memoryview) -> None:
        """Put those bytes where a whole group would have."""
        self.data[begin:end] = piece

    def pack(self, first: int, stop: int) -> None:
        """Copy those partitions from the user's memory."""
        for items, packed in self._stretches(first, stop):
            if self.is_plain:
                packed[:] = items
            else:
                self.datatypes[0].Pack(items, packed, 0, world.alone)

    def unpack(self, first: int, stop: int) -> None:
        for items, packed in self._stretches(first, stop):
            if self.is_plain:
                items[:] = packed
            else:
                self.datatypes[0].Unpack(packed, 0, items, world.alone)

    def _bytes_of(self, first: int, stop: int) -> tuple[int, int]:
        each = len(self.data) * self.items // self.buffer.count
        return first * each, stop * each

    def _stretches(self, first: int, stop: int) -> Iterator[tuple[Any, memoryview]]:
        if self.is_plain:
            begin, end = self._bytes_of(first, stop)
            yield MPI.buffer.fromaddress(self._address + begin, end - begin), self.data[begin:end]
            return
        extent, size = self.datatypes[0].extent, self.datatypes[0].size
        step = LARGEST_PACK // size if self._extent > 0 else 1
        for begin in range(first * self.items, stop * self.items, step):
            end = min(begin + step, stop * self.items)
            items = MPI.buffer.fromaddress(self._address + begin * self._extent, (end - begin) * extent)
            yield items, self.data[begin * size : end * size]


def _is_plain(datatype: MPI.Datatype) -> bool:
    """Whether packing would change nothing."""
    if datatype.is_predefined:
        return datatype.size == datatype.extent
    if datatype.combiner not in (MPI.COMBINER_DUP, MPI.COMBINER_CONTIGUOUS):
        return False
    (inner,) = datatype.Get_contents()[-1]
    plain = _is_plain(inner)
    free(inner)
    return plain

"""The bytes of a partitioned buffer, which are all that travels."""

from collections.abc import Iterator

import numpy as np
from mpi4py import MPI

from ...compat.foreign_arrays import is_on_device
from ..buffers import Buffer

LARGEST_PACK = 1 << 30  # MPI_Pack counts bytes in an int


class Staging:
    """`data` is the user's memory, or a packed copy if the datatype has gaps or an order of its own."""

    def __init__(self, buffer: Buffer, partitions: int) -> None:
        if is_on_device(buffer.memory):
            raise TypeError("buf is on a device, but partitioned calls take host memory: use Send_init")
        self._buffer = buffer
        self._items = buffer.count // partitions
        self._address = 0 if buffer.memory is MPI.BOTTOM else buffer.memory.address
        self.packs = buffer.nbytes > 0 and not _is_plain(buffer.datatype)
        self.datatypes: list[MPI.Datatype] = []
        if not self.packs:
            self.data = memoryview(buffer.memory[: buffer.nbytes] if buffer.nbytes else bytearray())
            return
        if buffer.datatype.size > LARGEST_PACK:
            raise ValueError(
                f"buf: its datatype has size {buffer.datatype.size}; "
                f"partitioned calls take at most {LARGEST_PACK} bytes an item"
            )
        self.data = np.empty(buffer.nbytes, np.uint8).data
        # mpi4py's Pack counts items by their extent, so those that do not ascend go one by one.
        self._extent = buffer.datatype.extent
        self.datatypes.append(buffer.datatype.Create_resized(0, max(self._extent, 1)).Commit())

    def pack(self, first: int, stop: int) -> None:
        """Copy those partitions from the user's memory."""
        for items, packed in self._stretches(first, stop):
            self.datatypes[0].Pack(items, packed, 0, MPI.COMM_SELF)

    def unpack(self, first: int, stop: int) -> None:
        for items, packed in self._stretches(first, stop):
            self.datatypes[0].Unpack(packed, 0, items, MPI.COMM_SELF)

    def _stretches(self, first: int, stop: int) -> Iterator[tuple[MPI.buffer, memoryview]]:
        extent, size = self.datatypes[0].extent, self.datatypes[0].size
        step = LARGEST_PACK // size if self._extent > 0 else 1
        for begin in range(first * self._items, stop * self._items, step):
            end = min(begin + step, stop * self._items)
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
    inner.free()
    return plain

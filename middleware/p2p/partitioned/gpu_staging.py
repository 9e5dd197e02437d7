"""A partitioned buffer on a GPU, with its copy in pinned host memory.

Any thread may move a partition, so the copies have a stream of their own. The user's stream is waited for
where the buffer is handed over: at a `Pready`, and for what was queued before the `Start` of a receive.
"""

from collections.abc import Iterator
from functools import partial

import numpy as np
from mpi4py import MPI

from ...compat.foreign_arrays import owners
from ...compat.world import world
from ...gpu.devices import checked_device, device_of, pinned_bytes
from ...gpu.streams import Queue, copy_now, on_current_stream
from ...requests.settings import settings
from ..buffers import Buffer
from .staging import Room, Staging

_DLPACK_CUDA, _DLPACK_PINNED, _DLPACK_MANAGED = 2, 3, 13


class GpuStaging(Staging):
    """`array` is what the user passed. If it `may_go_direct`, a GPU-aware MPI takes whole groups in place."""

    def __init__(
        self, buffer: Buffer, partitions: int, array: object, room: Room | None, may_go_direct: bool
    ) -> None:
        self._device = _gpu_of(array)
        super().__init__(buffer, partitions, room or partial(_pinned, self._device))
        self._host, self._queue = MPI.buffer(self.data).address, Queue(self._device)
        self._runs = [] if self.is_plain else _runs_of(self.datatypes[0])
        if may_go_direct and self.is_plain and settings().gpu_aware_mpi:
            self.whole, self.packs_whole = MPI.buffer.fromaddress(self._address, len(self.data)), False

    def await_stream(self) -> None:
        """Block until the GPU has done what this thread has queued."""
        with on_current_stream(self._device) as stream:
            stream.synchronize()

    def expect(self) -> None:
        with self._queue.turn():
            pass
        if not self.packs_whole:
            self._queue.finish()

    def store(self, begin: int, end: int, piece: memoryview) -> None:
        super().store(begin, end, piece)
        if not self.packs_whole:
            copy_now(self._device, self._address + begin, self._host + begin, end - begin)

    def pack(self, first: int, stop: int) -> None:
        for there, here, nbytes in self._copies(first, stop):
            copy_now(self._device, here, there, nbytes)

    def unpack(self, first: int, stop: int) -> None:
        self._queue.finish()
        for there, here, nbytes in self._copies(first, stop):
            copy_now(self._device, there, here, nbytes)

    def _copies(self, first: int, stop: int) -> Iterator[tuple[int, int, int]]:
        """Each run of adjacent bytes: its address on the GPU, that on the host, and its length."""
        begin, end = self._bytes_of(first, stop)
        if self.is_plain:
            yield self._address + begin, self._host + begin, end - begin
            return
        for item in range(first * self.items, stop * self.items):
            for offset, nbytes in self._runs:
                yield self._address + item * self._extent + offset, self._host + begin, nbytes
                begin += nbytes


def _gpu_of(array: object) -> int:
    """The CUDA array interface names none, so that means the current one."""
    named = next((each for each in owners(array) if hasattr(each, "__dlpack_device__")), None)
    kind, number = (_DLPACK_CUDA, device_of(array)) if named is None else named.__dlpack_device__()
    if kind not in (_DLPACK_CUDA, _DLPACK_PINNED, _DLPACK_MANAGED):
        raise TypeError(f"buf is on a device of DLPack's type {int(kind)}: pass host or CUDA memory")
    device = checked_device("cuda" if number is None or kind == _DLPACK_PINNED else number)
    assert device is not None
    return device


def _pinned(device: int, nbytes: int) -> memoryview:
    with on_current_stream(device):
        return pinned_bytes(nbytes).data


def _runs_of(datatype: MPI.Datatype) -> list[tuple[int, int]]:
    """The offset and length of each run of one item, in the order of packing.

    MPI tells where a packed byte came from if each byte holds its own offset, one digit at a time.
    """
    lowest, span = datatype.Get_true_extent()
    offsets, digits, unit = np.full(datatype.size, lowest), np.empty(datatype.size, np.uint8), 1
    while unit < span:
        numbered = np.resize(np.arange(min(256, -(-span // unit)), dtype=np.uint8).repeat(unit), span)
        item = MPI.buffer.fromaddress(numbered.ctypes.data - lowest, datatype.extent)
        datatype.Pack(item, digits, 0, world.alone)
        offsets += digits * np.int64(unit)
        unit *= 256
    starts = np.flatnonzero(np.diff(offsets, prepend=offsets[0]) != 1)
    return list(zip(offsets[starts].tolist(), np.diff(starts, append=offsets.size).tolist(), strict=True))

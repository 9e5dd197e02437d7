"""The part of an exchange that touches a GPU: one kernel before the messages, and one after them."""

from collections.abc import Callable, Sequence
from functools import partial
from math import prod
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..binding.programs import Cells, Program, Step, build_program
from ..geometry.plan import Loop, Section
from ..gpu.devices import (
    address_of,
    allocate,
    device_of,
    on_device,
    pinned_bytes,
    strided_view,
    uploaded,
)
from ..gpu.programs import DeviceProgram
from ..gpu.streams import Queue, copy_now, on_current_stream
from ..requests.settings import settings
from .messages import SIGNATURE_BYTES, Message, Messages, buffer_bytes

_BYTE = np.dtype(np.uint8)
_NO_BUFFER = bytearray()


def common_device(operation: str, arrays: Sequence[NDArray[Any]]) -> int | None:
    """The GPU of those arrays that are on one."""
    devices = sorted({device for device in map(device_of, arrays) if device is not None})
    if len(devices) > 1:
        raise ValueError(f"{operation}: this rank's arrays are on GPUs {devices}; keep them on one")
    return devices[0] if devices else None


class DeviceStaging:
    """Collects what an exchange reads and writes, and makes the programs that frame its messages.

    Kernels use pinned host memory in place, so no copy is queued beside them.
    """

    def __init__(self, device: int, add: bool) -> None:
        self._queue, self._add = Queue(device), add
        self._first: list[Step] = []
        self._last: list[Step] = []
        self._shares_memory = False  # with the host or MPI, which must then wait for the GPU

    def through_mailbox(self, pieces: Sequence[Cells], receive: bool) -> Program:
        """The program that copies between a slot and the pinned message."""
        buffer = self._pinned(sum(cells.nbytes for cells in pieces))
        self._lay_out(buffer, pieces, receive)
        whole = _packed(buffer, 0, _BYTE, buffer.shape)
        return build_program([Step(whole, None) if receive else Step(None, whole)])

    def by_message(
        self, messages: Messages, peer: int, pieces: Sequence[Cells], receive: bool
    ) -> tuple[Message, Program | None]:
        """The message, and for one on the GPU what relays its signature between there and the executor."""
        nbytes = sum(cells.nbytes for cells in pieces)
        if not settings().gpu_aware_mpi or not all(on_device(cells.array) for cells in pieces):
            buffer = self._pinned(buffer_bytes(nbytes, receive))
            self._lay_out(buffer, pieces, receive)
            return messages.packed(peer, nbytes, receive, buffer), None
        self._shares_memory = True
        buffer, signature = self._on_device(nbytes + SIGNATURE_BYTES), self._pinned(SIGNATURE_BYTES)
        self._lay_out(buffer, pieces, receive)
        message = messages.at_address(peer, address_of(buffer), buffer.size, signature, receive)
        there, here = address_of(buffer) + nbytes, address_of(signature)
        copy = partial(copy_now, self._queue.device, nbytes=SIGNATURE_BYTES)
        if not receive:
            return message, _on_change(partial(copy, there, here))
        # A message that is too short must not find the last round's signature behind it.
        ends = (buffer, nbytes), (self._on_device(SIGNATURE_BYTES), 0)
        self._first.append(Step(*(_packed(*end, _BYTE, signature.shape) for end in ends)))
        return message, lambda _: copy(here, there)

    def programs(
        self, copies: Sequence[Step], fills: Sequence[Step], disjoint: bool
    ) -> tuple[Program, Program]:
        """What runs before the first message starts, and after the last has landed."""
        for target, source in copies:
            if target and source:
                self._copy(target, source, disjoint)
        with on_current_stream(self._queue.device):
            fills = [_beside_target(fill) for fill in fills]
            first, host_first = self._compiled(self._first, add=False)
            # A fill may overwrite a term of a sum, so it shares a launch only with copies.
            phases = [(self._last, True), (fills, False)] if self._add else [([*self._last, *fills], False)]
            last, host_last = zip(*(self._compiled(*phase) for phase in phases), strict=True)
        queue, waits = self._queue, self._shares_memory

        def before(_: object) -> None:
            try:
                with queue.turn():
                    first()
            finally:
                if waits:
                    queue.finish()  # the last round's unpacking too, so every buffer is free
            host_first(_NO_BUFFER)

        def after(_: object) -> None:
            with queue.turn():
                for launch in last:
                    launch()
            for program in host_last:
                program(_NO_BUFFER)

        return before, after

    def _copy(self, target: Cells, source: Cells, disjoint: bool) -> None:
        both = on_device(target.array) and on_device(source.array)
        if both and disjoint:
            (self._last if self._add else self._first).append(Step(target, source))
            return
        buffer = self._on_device(source.nbytes) if both else self._pinned(source.nbytes)
        self._lay_out(buffer, [source], receive=False)
        self._lay_out(buffer, [target], receive=True)

    def _lay_out(self, buffer: NDArray[Any], pieces: Sequence[Cells], receive: bool) -> None:
        offset = 0
        for cells in pieces:
            packed = _packed(buffer, offset, cells.array.dtype, cells.section.shape)
            offset += cells.nbytes
            if receive:
                self._last.append(Step(cells, packed))
            else:
                self._first.append(Step(packed, cells))

    def _compiled(self, steps: Sequence[Step], add: bool) -> tuple[Callable[[], None], Program]:
        """The steps that the GPU takes, and those of the host."""
        sides: tuple[list[Step], list[Step]] = [], []
        for step in steps:
            sides[any(on_device(end.array) for end in step if end)].append(step)
        launch = DeviceProgram(sides[1], add) if sides[1] else lambda: None
        self._queue.memory.append(launch)
        return launch, build_program(sides[0], add)

    def _pinned(self, nbytes: int) -> NDArray[Any]:
        self._shares_memory = True
        with on_current_stream(self._queue.device):
            return pinned_bytes(nbytes)

    def _on_device(self, nbytes: int) -> NDArray[Any]:
        return allocate((nbytes,), _BYTE, "C", self._queue.device)


def _packed(buffer: NDArray[Any], offset: int, dtype: np.dtype[Any], shape: tuple[int, ...]) -> Cells:
    """Cells that follow one another in a buffer of bytes."""
    loops = tuple(Loop(0, prod(shape[k + 1 :]), length) for k, length in enumerate(shape))
    return Cells(
        strided_view(buffer, offset, (prod(shape),), (dtype.itemsize,), dtype), Section(0, (0,), loops)
    )


def _beside_target(fill: Step) -> Step:
    target, constant = fill
    if target and constant and on_device(target.array):
        return Step(target, constant._replace(array=uploaded(constant.array)))
    return fill


def _on_change(relay: Callable[[], None]) -> Program:
    """A sender's signature is the same in every round, but for one whose packing failed."""
    relayed = b""

    def program(signature: memoryview) -> None:
        nonlocal relayed
        if signature != relayed:
            relay()
            relayed = bytes(signature)

    return program

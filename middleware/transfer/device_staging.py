"""The part of an exchange that touches a GPU: one kernel before the messages, and one after them."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import groupby, zip_longest
from typing import Any

import numpy as np
from mpi4py import MPI
from numpy.typing import NDArray

from ..binding import _core
from ..binding.programs import BUFFER, Operation, Program, Step, build_program
from ..geometry.cells import Cells
from ..gpu.devices import address_of, allocate, device_of, on_device, pinned_bytes, uploaded, view_of
from ..gpu.launches import DeviceProgram
from ..gpu.streams import Queue, copy_now, on_current_stream
from ..requests.settings import settings
from .binding import Arrays, Binding, Leg
from .messages import SIGNATURE_BYTES, Message, Messages, buffer_bytes

_BYTE = np.dtype(np.uint8)


class DeviceStaging:
    """Gives a binding's steps buffers that a GPU can reach, and makes the programs that frame its messages.

    Kernels use pinned host memory in place, so no copy is queued beside them. Their tables hold addresses,
    so unlike the rest of an exchange they serve only these `arrays`, `operands` and `profiles`.
    """

    def __init__(self, arrays: Arrays, operands: Arrays, profiles: Arrays) -> None:
        self._queue = Queue(next(device for device in map(device_of, arrays) if device is not None))
        self._arrays = [*arrays, *operands, *profiles]
        self._operands = range(len(arrays), len(arrays) + len(operands))
        self._profiles = range(self._operands.stop, len(self._arrays))
        self._first: list[Step] = []
        self._unpacking: list[Step] = []
        self._casts: list[tuple[NDArray[Any], NDArray[Any]]] = []
        self._shares_memory = False  # with the host or MPI, which must then wait for the GPU

    def is_on_device(self, step: Step) -> bool:
        return any(
            end.slot != BUFFER and on_device(self._arrays[end.slot]) for end in (step.target, step.source)
        )

    def through_mailbox(self, leg: Leg) -> Program:
        """The program that copies between a slot and the pinned message."""
        pinned = self._serve(leg, self._pinned(leg.nbytes))
        if leg.is_send:
            return lambda slot, _: np.copyto(np.frombuffer(slot, _BYTE, pinned.size), pinned)
        return lambda slot, _: np.copyto(pinned, np.frombuffer(slot, _BYTE, pinned.size))

    def by_message(self, leg: Leg, messages: Messages) -> tuple[Message, Program | None]:
        """The message, and for one on the GPU what relays its signature between there and the executor."""
        peer, nbytes, is_send, steps, _ = leg
        if not settings().gpu_aware_mpi or not all(map(self.is_on_device, steps)):
            return messages.add(
                peer, nbytes, is_send, self._serve(leg, self._pinned(buffer_bytes(nbytes, is_send)))
            ), None
        # It has no gap, which would take it off MPI's fast GPU paths.
        buffer, signature = (
            self._serve(leg, self._on_device(nbytes + SIGNATURE_BYTES)),
            self._pinned(SIGNATURE_BYTES),
        )
        message = messages.add(
            peer, nbytes, is_send, signature, MPI.buffer.fromaddress(address_of(buffer), buffer.size)
        )
        there, here = address_of(buffer) + nbytes, address_of(signature)
        copy = partial(copy_now, self._queue.device, nbytes=SIGNATURE_BYTES)
        if is_send:
            return message, _on_change(partial(copy, there, here))
        # A message that is too short must not find the last round's signature behind it.
        ends = (buffer, nbytes), (self._on_device(SIGNATURE_BYTES), 0)
        target, zeros = (Cells.packed(self._slot(each), _BYTE, at, signature.shape) for each, at in ends)
        self._first.append(Step(target, zeros))
        return message, lambda *_: copy(here, there)

    def programs(self, binding: Binding) -> tuple[Program, Program]:
        """What runs before the first message starts, and after the last has landed."""
        early, late = binding.at_start, [*binding.before_unpacking, *self._unpacking, *binding.at_end]
        if staged := [step for step in (*early, *late) if BUFFER in (step.target.slot, step.source.slot)]:
            make = self._on_device if all(map(self.is_on_device, staged)) else self._pinned
            staging = self._slot(make(binding.staging_bytes))
            early, late = _in_buffer(early, staging), _in_buffer(late, staging)
        with on_current_stream(self._queue.device):
            first, host_first = self._compiled([*self._first, *early])
            # A fill may overwrite a term of a sum, so it shares a launch only with copies.
            last = [self._compiled(list(steps)) for _, steps in groupby(late, lambda step: step.operation)]
            # Each term changes what the launch before it wrote.
            terms = [step.terms for step in (*early, *late) if self.is_on_device(step)]
            last += [self._compiled(list(filter(None, level))) for level in zip_longest(*terms)]
        queue, waits, casts = self._queue, self._shares_memory, self._casts

        def before(*_: object) -> None:
            try:
                with queue.turn():
                    for target, source in casts:
                        target[...] = source if on_device(source) else uploaded(source.astype(target.dtype))
                    first()
            finally:
                if waits:
                    queue.finish()  # the last round's unpacking too, so every buffer is free
            host_first()

        def after(*arguments: object) -> None:
            with queue.turn():
                for launch, _ in last:
                    launch()
            for _, on_host in last:
                on_host()

        return before, after

    def _serve(self, leg: Leg, buffer: NDArray[Any]) -> NDArray[Any]:
        (self._first if leg.is_send else self._unpacking).extend(_in_buffer(leg.steps, self._slot(buffer)))
        return buffer

    def _slot(self, array: NDArray[Any]) -> int:
        self._arrays.append(array)
        return len(self._arrays) - 1

    def _compiled(self, steps: Sequence[Step]) -> tuple[Callable[[], object], Callable[[], object]]:
        """The steps that the GPU takes, and those of the host."""
        on_gpu = [self._for_the_kernel(step) for step in steps if self.is_on_device(step)]
        launch = (
            DeviceProgram(on_gpu, self._arrays, on_gpu[0].operation is Operation.ADD) if on_gpu else tuple
        )
        self._queue.memory.append(launch)
        program = build_program([step for step in steps if not self.is_on_device(step)])
        work = _core.Work(only_host_arrays(self._arrays), 0, 0)
        return launch, partial(program, bytearray(), work) if program else tuple

    def _for_the_kernel(self, step: Step) -> Step:
        """It casts nothing, and cannot read an operand or a profile from ordinary host memory."""
        target, source = step.target, step.source
        array = self._arrays[source.slot]
        if target.dtype != source.dtype or (source.slot in self._profiles and not on_device(array)):
            once = source._replace(
                shape=tuple(
                    n if stride else 1 for n, stride in zip(source.shape, source.strides, strict=True)
                )
            )
            cast = allocate((1, *once.shape), target.dtype, "C", self._queue.device)
            self._casts.append((cast, view_of(array, once)))
            source = Cells.packed(self._slot(cast), target.dtype, 0, once.shape)._replace(shape=source.shape)
        elif source.slot in self._operands:
            source = source._replace(slot=self._slot(uploaded(array)))
        return step._replace(source=source)

    def _pinned(self, nbytes: int) -> NDArray[Any]:
        self._shares_memory = True
        with on_current_stream(self._queue.device):
            return pinned_bytes(nbytes)

    def _on_device(self, nbytes: int) -> NDArray[Any]:
        return allocate((nbytes,), _BYTE, "C", self._queue.device)


def only_host_arrays(arrays: Arrays) -> tuple[NDArray[Any] | None, ...]:
    return tuple(None if on_device(array) else array for array in arrays)


def _in_buffer(steps: Sequence[Step], slot: int) -> list[Step]:
    def moved(cells: Cells) -> Cells:
        return cells._replace(slot=slot) if cells.slot == BUFFER else cells

    return [step._replace(target=moved(step.target), source=moved(step.source)) for step in steps]


def _on_change(relay: Callable[[], None]) -> Program:
    """A sender's signature is the same in every round, but for one whose packing failed."""
    relayed = b""

    def program(signature: memoryview, _: object) -> None:
        nonlocal relayed
        if signature != relayed:
            relay()
            relayed = bytes(signature)

    return program

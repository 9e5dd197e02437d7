"""Orders our GPU work among the user's. Only code that has met a GPU array comes here."""

import sys
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any


@contextmanager
def current_device(device: int, cuda: Any = None) -> Iterator[None]:
    """As `cupy.cuda.Device`, but it does not go back to a GPU that this thread has never used.

    That is GPU 0 by default, and since CUDA 12 choosing a GPU takes its memory for a context.
    """
    cuda = cuda or sys.modules["cupy"].cuda
    earlier = cuda.runtime.getDevice()
    goes_back = earlier != device and cuda.driver.ctxGetCurrent()
    if earlier != device:
        cuda.runtime.setDevice(device)
    try:
        yield
    finally:
        if goes_back:
            cuda.runtime.setDevice(earlier)


@contextmanager
def on_current_stream(device: int) -> Iterator[Any]:
    """Gives CuPy's current stream. What is queued on it meanwhile is in order on PyTorch's, too."""
    cuda = sys.modules["cupy"].cuda
    with current_device(device):
        stream = cuda.get_current_stream()
        other = _stream_of_torch(device, stream.ptr)
        _follow(stream.ptr, other)
        yield stream
        _follow(other, stream.ptr)


def _stream_of_torch(device: int, default: int) -> int:
    torch = sys.modules.get("torch")
    if torch is None or not torch.cuda.is_initialized():
        return default
    return int(torch.cuda.current_stream(device).cuda_stream)


def _follow(follower: int, leader: int) -> None:
    if follower != leader:
        cuda = sys.modules["cupy"].cuda
        event = cuda.Event(disable_timing=True)
        cuda.runtime.eventRecord(event.ptr, leader)
        cuda.runtime.streamWaitEvent(follower, event.ptr)


class Queue:
    """The GPU work of one request. Each turn follows the last, even if the user has changed streams."""

    def __init__(self, device: int) -> None:
        self.device = device
        self.memory: list[object] = []
        """What the work uses. A pool would hand it out again at once, so it outlives the last turn."""
        cuda = sys.modules["cupy"].cuda  # which may have left `sys.modules` by the time of the finalizer
        with on_current_stream(device):
            self._last_turn = cuda.Event(disable_timing=True)
        weakref.finalize(self, _outlive, cuda, device, self._last_turn, self.memory).atexit = False

    @contextmanager
    def turn(self) -> Iterator[None]:
        with on_current_stream(self.device) as stream:
            stream.wait_event(self._last_turn)
            yield
            stream.record(self._last_turn)

    def finish(self) -> None:
        """Block until the GPU has done every turn."""
        with current_device(self.device):
            self._last_turn.synchronize()


def _outlive(cuda: Any, device: int, event: Any, memory: list[object]) -> None:
    with current_device(device, cuda):  # any thread may collect a request
        event.synchronize()
    memory.clear()


def copy_now(device: int, target: int, source: int, nbytes: int) -> None:
    """Copy between two addresses, without waiting for the user's kernels."""
    cuda = sys.modules["cupy"].cuda
    with current_device(device):
        stream = _side_stream(device)
        cuda.runtime.memcpyAsync(target, source, nbytes, cuda.runtime.memcpyDefault, stream.ptr)
        stream.synchronize()


@cache
def _side_stream(device: int) -> Any:
    return sys.modules["cupy"].cuda.Stream(non_blocking=True)

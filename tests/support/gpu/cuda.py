"""`cupy.cuda` for two simulated GPUs. No stream works until it is waited for, or waits for any other."""

import ctypes
import threading
import weakref
from collections import deque
from functools import partial
from itertools import count
from types import SimpleNamespace

from .machine import machine

DEVICES = 2
_handles = count(3)  # CUDA reserves 0, 1 and 2
_by_handle = weakref.WeakValueDictionary()
_entered_streams = []
contexts = set()
"""The GPUs on which this process has made a context, which takes memory there."""


class _Thread(threading.local):
    device, has_context = 0, False


_thread = _Thread()


def _needs_context():
    """Most calls of the runtime make one on the thread's current GPU, whichever GPU they are about."""
    _thread.has_context = True
    contexts.add(_thread.device)
    return _thread.device


def _set_device(device):
    if device not in range(DEVICES):
        raise RuntimeError("cudaErrorInvalidDevice")
    _thread.device = device
    _needs_context()  # since CUDA 12


def _as_at_start():
    vars(_thread).clear()
    contexts.clear()


class Device:
    def __init__(self, device=None):
        self.id, self._earlier = _thread.device if device is None else device, []

    def use(self):
        _set_device(self.id)

    def __enter__(self):
        self._earlier.append(_thread.device)
        self.use()
        return self

    def __exit__(self, *_):
        _set_device(self._earlier.pop())


class Stream:
    def __init__(self, null=False, ptds=False, non_blocking=False):
        self.ptr, self.device_id = 0 if null else next(_handles), _needs_context()
        self._work, self._done = deque(), 0
        _by_handle[self.ptr] = self

    def _queue(self, work):
        self._work.append(work)

    def _run_until(self, mark):
        while self._done < mark:
            work = self._work.popleft()
            self._done += 1
            with machine().reachable():
                work()

    def _mark(self):
        return partial(self._run_until, self._done + len(self._work))

    def synchronize(self):
        _needs_context()
        self._mark()()

    def record(self, event=None):
        _needs_context()
        event = event or Event()
        if event._device != self.device_id:
            raise RuntimeError("the event and the stream are of different devices")
        event._reach = self._mark()
        return event

    def wait_event(self, event):
        _needs_context()
        self._queue(event._reach)

    def __enter__(self):
        _entered_streams.append(self)
        return self

    def __exit__(self, *_):
        _entered_streams.pop()


class Event:
    def __init__(self, block=False, disable_timing=False, interprocess=False):
        self.ptr, self._device, self._reach = next(_handles), _needs_context(), lambda: None
        _by_handle[self.ptr] = self

    def synchronize(self):
        _needs_context()
        self._reach()


def _null_stream(device):
    with Device(device):
        return Stream(null=True)


_null_streams = [_null_stream(device) for device in range(DEVICES)]
_as_at_start()


def get_current_stream(device_id=-1):
    device = _thread.device if device_id == -1 else device_id
    return next((one for one in reversed(_entered_streams) if one.device_id == device), _null_streams[device])


def _stream(handle):
    return _by_handle[handle] if handle else _null_streams[_thread.device]


class Memory:
    """As from CuPy's pool: once dropped, it is safe only for work that its own stream has queued."""

    def __init__(self, nbytes):
        self.ptr, self.size, self.device_id = (
            machine().allocate(nbytes, pinned=False),
            nbytes,
            _needs_context(),
        )
        weakref.finalize(self, get_current_stream()._queue, partial(machine().free, self.ptr, nbytes))


class MemoryPointer:
    def __init__(self, mem, offset):
        self.mem, self.ptr = mem, mem.ptr + offset

    def __add__(self, offset):
        return MemoryPointer(self.mem, self.ptr - self.mem.ptr + offset)


def alloc_pinned_memory(size):
    _needs_context()
    address = machine().allocate(size, pinned=True)
    memory = (ctypes.c_char * size).from_address(address)
    weakref.finalize(memory, machine().free, address, size)
    return memory


def _memcpy_async(dst, src, size, kind, stream):
    _needs_context()
    _stream(stream)._queue(partial(ctypes.memmove, dst, src, size))


driver = SimpleNamespace(ctxGetCurrent=lambda: 1 + _thread.device if _thread.has_context else 0)
runtime = SimpleNamespace(
    getDeviceCount=lambda: DEVICES,
    getDevice=lambda: _thread.device,
    setDevice=_set_device,
    eventRecord=lambda event, stream: _stream(stream).record(_by_handle[event]),
    streamWaitEvent=lambda stream, event, flags=0: _stream(stream).wait_event(_by_handle[event]),
    memcpyAsync=_memcpy_async,
    memcpyDefault=4,
)

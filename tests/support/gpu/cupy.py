"""The module that stands in for `cupy`. Its arrays offer no buffer, and all that they do is queued."""

import ctypes
from math import prod

import numpy as np

from middleware.gpu.launches import KERNEL_NAME, kernel_source

from . import cuda
from .machine import machine


class ndarray:
    def __init__(self, shape, dtype=float, memptr=None, strides=None, order="C"):
        self.dtype, self.shape, self.ndim, self.size = np.dtype(dtype), tuple(shape), len(shape), prod(shape)
        if self.dtype.kind not in "biufc" or not self.dtype.isnative or self.dtype.char in "gG":
            raise ValueError(f"Unsupported dtype {self.dtype}")
        self.itemsize = self.dtype.itemsize
        self.data = memptr or cuda.MemoryPointer(cuda.Memory(self.size * self.itemsize), 0)
        self.device = cuda.Device(self.data.mem.device_id)
        memory = (ctypes.c_char * self.data.mem.size).from_address(self.data.mem.ptr)
        offset = self.data.ptr - self.data.mem.ptr if self.size else 0
        self._cells = np.ndarray(shape, dtype, memory, offset, strides, order)  # checks the bounds
        self.strides = self._cells.strides

    @property
    def real(self):
        return ndarray(self.shape, self._cells.real.dtype, self.data, self.strides)

    def __getitem__(self, key):
        key = key if isinstance(key, tuple) else (key,)
        if _are_index_arrays(key):
            picked, cells = ndarray(key[0].shape, self.dtype), self._on_this_device()
            places = tuple(each._on_this_device() for each in key)
            cuda.get_current_stream()._queue(lambda keep=key: np.copyto(picked._cells, cells[places]))
            return picked
        if not all(each is None or each is ... or isinstance(each, int | np.integer | slice) for each in key):
            raise NotImplementedError("the stand-in has only basic indexing, and an index array per axis")
        view = self._cells[key if ... in key else (*key, ...)]
        moved = view.ctypes.data - self._cells.ctypes.data if view.size else 0
        return ndarray(view.shape, self.dtype, self.data + moved, view.strides)

    def __setitem__(self, key, value):
        if isinstance(value, np.ndarray | list | tuple):
            raise ValueError("non-scalar numpy.ndarray cannot be used for fill")
        if _are_index_arrays(key):
            return self._scatter(key, value)
        target = self[key]
        source = value._on_this_device() if isinstance(value, ndarray) else value
        cells = target._on_this_device()
        np.broadcast_to(source, np.broadcast_shapes(np.shape(source), cells.shape))
        cuda.get_current_stream()._queue(lambda: np.copyto(cells, source, "unsafe"))

    def _scatter(self, key, value):
        """A GPU takes repeats in any order, so here the first wins."""
        cells, source = self._on_this_device(), value._on_this_device()[::-1]
        places = tuple(each._on_this_device()[::-1] for each in key)
        cuda.get_current_stream()._queue(lambda keep=(key, value): cells.__setitem__(places, source))

    def _on_this_device(self):
        if self.device.id != cuda._needs_context():
            raise ValueError("The device where the array resides is different from the current device")
        return self._cells

    def get(self, stream=None, order="C", out=None, blocking=True):
        with self.device:
            cuda.get_current_stream().synchronize()
        with machine().reachable():
            if out is None:
                return self._cells.copy(order)
            np.copyto(out, self._cells, "no")
            return out

    def set(self, arr, stream=None):
        cells = self._on_this_device()
        if not cells.flags.c_contiguous:
            raise RuntimeError("Cannot set to non-contiguous array")
        (stream or cuda.get_current_stream())._queue(lambda: np.copyto(cells, arr, "no"))

    def __array__(self, dtype=None, copy=None):
        raise TypeError("Implicit conversion to a NumPy array is not allowed")


def _are_index_arrays(key):
    return isinstance(key, tuple) and bool(key) and all(isinstance(each, ndarray) for each in key)


def zeros(shape, dtype=float, order="C"):
    array = ndarray(shape, dtype, order=order)
    array[...] = 0
    return array


def asarray(a, dtype=None, order=None, *, blocking=False):
    values = np.array(a, dtype)
    array = ndarray(values.shape, values.dtype)
    cells = array._cells
    cuda.get_current_stream()._queue(lambda: np.copyto(cells, values))
    if blocking:
        cuda.get_current_stream().synchronize()
    return array


def from_dlpack(array):
    with cuda.Device(array.__dlpack_device__()[1]):
        return array.__dlpack__(stream=cuda.get_current_stream().ptr or 1)


class RawKernel:
    launches = 0

    def __init__(self, code, name, options=()):
        if (code, name) != (kernel_source(), KERNEL_NAME):
            raise NotImplementedError("the stand-in runs only the library's kernel")

    def compile(self, log_stream=None):
        cuda._needs_context()
        machine()

    def __call__(self, grid, block, args):
        (blocks,), (threads,), (table, count) = grid, block, args
        if not (0 < blocks < 2**31 and 0 < threads <= 1024 and type(count) is np.int64):
            raise RuntimeError("CUDA_ERROR_INVALID_VALUE")
        RawKernel.launches += 1
        address = table._on_this_device().ctypes.data  # a launch keeps nothing alive
        cuda.get_current_stream()._queue(lambda: machine().launch(blocks, threads, address, int(count)))

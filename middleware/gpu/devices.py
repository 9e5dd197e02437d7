"""Arrays that may be on a GPU. CuPy is imported only when the program asks for one."""

import re
import sys
from collections.abc import Sequence
from importlib import import_module
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..geometry.cells import Cells
from .streams import on_current_stream

_DEVICE_NAME = re.compile(r"cuda(?::(\d+))?")


def load_cupy() -> Any:
    try:
        return import_module("cupy")
    except ImportError as error:
        raise ImportError(
            "GPU arrays need CuPy, which could not be imported; "
            "install mpi4py-middleware[cuda12] or mpi4py-middleware[cuda13], to match your driver"
        ) from error


def on_device(array: object) -> bool:
    return isinstance(array, getattr(sys.modules.get("cupy"), "ndarray", ()))


def device_of(array: Any) -> int | None:
    """The number of the array's GPU, or None for host memory."""
    return int(array.device.id) if on_device(array) else None


def device_name(device: int | None) -> str:
    return "cpu" if device is None else f"cuda:{device}"


def checked_device(device: object) -> int | None:
    """The number of the GPU that the user named, or None for the host."""
    if device is None or str(device) == "cpu":
        return None
    number = getattr(device, "id", device)
    match = _DEVICE_NAME.fullmatch(f"cuda:{number}" if isinstance(number, int | np.integer) else str(device))
    if not match:
        raise ValueError(f"device={device!r}: pass 'cpu', 'cuda', 'cuda:N', a number or a device object")
    runtime = load_cupy().cuda.runtime
    try:
        count, current = runtime.getDeviceCount(), runtime.getDevice()
    except RuntimeError as error:
        raise RuntimeError(f"device={device!r}: CUDA finds no GPU ({error}); pass device='cpu'") from None
    chosen = int(match[1] or current)
    if chosen >= count:
        raise ValueError(f"device={device!r}: this rank sees {count} GPU(s); pass 0 to {count - 1}")
    return chosen


def address_of(array: Any) -> int:
    return int(array.data.ptr if on_device(array) else array.ctypes.data)


def may_share_memory(one: NDArray[Any], other: NDArray[Any]) -> bool:
    if on_device(one) and on_device(other):
        # CuPy's own test takes two overlapping tensors, imported one by one, for separate allocations.
        (low, high), (other_low, other_high) = _bounds(one), _bounds(other)
        return low < other_high and other_low < high
    return not on_device(one) and not on_device(other) and np.may_share_memory(one, other)


def shares_memory(one: NDArray[Any], other: NDArray[Any]) -> bool:
    """Exact on the host. On a GPU, arrays whose bounds overlap count."""
    return may_share_memory(one, other) and (on_device(other) or np.shares_memory(one, other))


def _bounds(array: NDArray[Any]) -> tuple[int, int]:
    reaches = [(length - 1) * stride for length, stride in zip(array.shape, array.strides, strict=True)]
    low = address_of(array) + sum(reach for reach in reaches if reach < 0)
    return (low, low + sum(map(abs, reaches)) + array.itemsize) if array.size else (0, 0)


def allocate(shape: tuple[int, ...], dtype: np.dtype[Any], order: str, device: int | None) -> NDArray[Any]:
    """Zeros, on the host or on a GPU."""
    if device is None:
        return np.zeros(shape, dtype, order="F" if order == "F" else "C")
    require_device_dtype(dtype)
    with on_current_stream(device):
        zeros: NDArray[Any] = load_cupy().zeros(shape, dtype, order)
        return zeros


def require_device_dtype(dtype: np.dtype[Any]) -> None:
    if dtype.char not in "?bhilqBHILQefdFD" or not dtype.isnative:
        raise TypeError(
            f"dtype={dtype} cannot be on a GPU; use a native boolean, integer, float or complex type "
            "of at most double precision"
        )


def require_host(operation: str, array: object) -> None:
    if on_device(array):
        raise TypeError(f"{operation} cannot use an array on a GPU; pass a copy on the host")


def pinned_bytes(nbytes: int) -> NDArray[np.uint8]:
    """Host memory that kernels can read and write, at the same address."""
    return np.frombuffer(load_cupy().cuda.alloc_pinned_memory(nbytes), np.uint8, nbytes)


def uploaded(values: NDArray[Any]) -> NDArray[Any]:
    """A copy on the current GPU, which is complete, so any stream may read it."""
    copy: NDArray[Any] = load_cupy().asarray(values, blocking=True)
    return copy


def view_of(array: NDArray[Any], cells: Cells) -> NDArray[Any]:
    """`Cells.view`, wherever the array is."""
    if not on_device(array):
        return cells.view(array)
    memory: Any = array.data
    shape, strides = cells.view_shape, (0, *cells.strides)
    view: NDArray[Any] = load_cupy().ndarray(shape, cells.dtype, memory + cells.offset, strides)
    return view


def to_host(array: Any) -> NDArray[Any]:
    """An ndarray as it is, or a copy of a GPU array, made after the work that is queued for it."""
    device = device_of(array)
    if device is not None:
        with on_current_stream(device):
            array = array.get(order="A")
    host: NDArray[Any] = array
    return host


def placed_like(model: object, values: NDArray[Any]) -> NDArray[Any]:
    """The host's `values`, or a copy of them on the GPU that `model` is on."""
    if type(model) is np.ndarray or (device := device_of(model)) is None:
        return values
    with on_current_stream(device):
        return uploaded(values)


def pick(array: NDArray[Any], places: Sequence[NDArray[np.intp]]) -> NDArray[Any]:
    """`array[places]`, on the host, for an index array per axis."""
    if (device := device_of(array)) is None:
        return array[tuple(places)]
    with on_current_stream(device):
        return to_host(array[tuple(map(uploaded, places))])


def store(array: NDArray[Any], places: Sequence[NDArray[np.intp]], values: NDArray[Any], adds: bool) -> None:
    """Set or add the host's `values`, one after another."""
    if (device := device_of(array)) is None:
        with np.errstate(all="ignore"):  # an error would come on this rank alone
            np.add.at(array, tuple(places), values) if adds else array.__setitem__(tuple(places), values)
        return
    # A GPU takes repeats in any order, so it gets each cell once.
    once, repeats = np.unique(np.ravel_multi_index(tuple(places), array.shape), return_inverse=True)
    cells = pick(array, places := np.unravel_index(once, array.shape))
    store(cells, [repeats], values, adds)
    with on_current_stream(device):
        array[tuple(map(uploaded, places))] = uploaded(cells)


def assign(target: NDArray[Any], values: Any) -> None:
    """`target[...] = values`, wherever each is."""
    device = device_of(target)
    if device is None:
        target[...] = to_host(values)
        return
    with on_current_stream(device):
        if device_of(values) != device:
            values = np.asarray(to_host(values), target.dtype)
            values = uploaded(values) if values.ndim else values[()]
        target[...] = values

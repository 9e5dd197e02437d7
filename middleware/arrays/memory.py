"""The memory behind an array: allocating it, and checking what the user hands in."""

import sys
from typing import Any

import numpy as np
from mpi4py import MPI
from numpy.typing import DTypeLike, NDArray

from ..compat.foreign_arrays import is_on_device
from ..gpu.devices import device_name, device_of, load_cupy, on_device, require_device_dtype, to_host
from ..gpu.streams import current_device

_HOLDERS = np.ndarray, memoryview, MPI.buffer, list, tuple


def checked_dtype(dtype: DTypeLike) -> np.dtype[Any]:
    found = np.dtype(dtype)
    if found.hasobject:
        raise TypeError(f"dtype={found} holds references, which cannot travel; use a fixed-size dtype")
    if found.shape or not found.itemsize:
        raise TypeError(
            f"dtype={found} is not one cell of a fixed size; give strings a length, and axes a shape"
        )
    return found


def is_castable(given: np.dtype[Any], wanted: np.dtype[Any]) -> bool:
    """Whether cells are cast with no word from the user."""
    if given.kind in "iu" and wanted.kind in "iu":  # NumPy counts signed and unsigned as two kinds
        return True
    # Decoding bytes fails for some values, which would be on some ranks only.
    return np.can_cast(given, wanted, "same_kind") and (given.kind, wanted.kind) != ("S", "U")


def is_array(value: object) -> bool:
    """Whether `value` has memory that can be used in place."""
    return isinstance(value, np.ndarray) or on_device(value) or _is_tensor(value)


def _is_tensor(value: object) -> bool:
    return isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ()))


def as_array(name: str, value: Any) -> NDArray[Any]:
    """A NumPy or CuPy array as it is, or a view of a PyTorch tensor's memory as one of those."""
    array = _view_of_tensor(name, value) if _is_tensor(value) else value
    if not is_array(array) or isinstance(array, np.ma.MaskedArray):
        raise TypeError(
            f"{name} is of type {type(value).__name__}; "
            "pass a plain NumPy array, a CuPy array or a PyTorch tensor, which is used in place"
        )
    checked: NDArray[Any] = array
    if on_device(checked):
        require_device_dtype(checked.dtype)
    refuse_wrapped_gpu_memory(name, checked)
    return checked


def host_array(name: str, value: object) -> NDArray[Any]:
    """The values of an array or a list, to be read on the host."""
    refuse_wrapped_gpu_memory(name, value)
    return to_host(as_array(name, value)) if is_array(value) else np.asarray(value)


def refuse_wrapped_gpu_memory(name: str, value: object) -> None:
    """An `MPI.buffer` of a GPU array looks like host memory to NumPy, whose read would end the process."""
    owner = value
    while isinstance(owner, np.ndarray):
        owner = owner.base
    if owner is None or not isinstance(value, _HOLDERS):
        return
    if isinstance(value, list | tuple):
        if any(issubclass(kind, _HOLDERS) for kind in set(map(type, value))):  # quick for many numbers
            for item in value:
                refuse_wrapped_gpu_memory(name, item)
    elif is_on_device(owner):
        raise TypeError(
            f"{name} is GPU memory behind an MPI.buffer, which would be read on the host; "
            "pass the CuPy array or the tensor itself, or a copy on the host"
        )


def _view_of_tensor(name: str, tensor: Any) -> Any:
    if tensor.requires_grad:
        raise ValueError(f"{name} requires grad, but autograd would not see its use; pass {name}.detach()")
    if tensor.is_neg() or tensor.is_conj():
        raise ValueError(f"{name} is a lazy view; pass {name}.resolve_conj().resolve_neg()")
    try:
        if not tensor.is_cuda:
            return tensor.numpy()
        cupy = load_cupy()
        with current_device(tensor.device.index):
            return cupy.from_dlpack(tensor)
    except (TypeError, BufferError, RuntimeError) as error:
        raise TypeError(
            f"{name}, a {tensor.dtype} tensor on {tensor.device}, cannot be used in place ({error}); "
            "pass a dense CPU or CUDA tensor of a dtype that NumPy has"
        ) from None


def checked_array(name: str, value: object) -> NDArray[Any]:
    """The memory of `value`, if halos can be written into it."""
    data = as_array(name, value)
    checked_dtype(data.dtype)
    if not on_device(data) and not data.flags.writeable:
        raise ValueError(f"{name} is read-only; pass a writable array, such as {name}.copy()")
    if data.size and any(n > 1 and stride == 0 for n, stride in zip(data.shape, data.strides, strict=True)):
        raise ValueError(f"{name} has strides {data.strides}, so its cells share memory; pass {name}.copy()")
    if hidden := _hidden_fields(data):
        raise ValueError(
            f"{name} views some fields of an array, and copying its cells would overwrite {hidden} too; "
            "pass the whole array, a single field, or a copy"
        )
    return data


def _hidden_fields(array: NDArray[Any]) -> list[str]:
    """The fields that a view such as `a[["x", "z"]]` leaves out, but still has within its cells."""
    base, shown = None if on_device(array) else array.base, set(array.dtype.names or ())
    if not shown or not isinstance(base, np.ndarray) or base.itemsize != array.itemsize:
        return []
    fields = base.dtype.names or ()
    return [field for field in fields if field not in shown] if shown.issubset(fields) else []


def adopt(data: object, shape: tuple[int, ...], dtype: np.dtype[Any] | None) -> NDArray[Any]:
    array = checked_array("data", data)
    if array.shape != shape:
        raise ValueError(
            f"data has shape {array.shape}, but this rank's block with its shadows has shape {shape}; "
            "add the shadow widths to template.local_shape"
        )
    if dtype is not None and dtype != array.dtype:
        raise TypeError(f"data has dtype {array.dtype}, not dtype={dtype}; it is never converted")
    return array


def require_on(device: int | None, array: NDArray[Any]) -> None:
    if device != device_of(array):
        raise ValueError(
            f"data is on {device_name(device_of(array))}, not device={device_name(device)!r}; move it first"
        )


def runs_fortran_way(array: NDArray[Any]) -> bool:
    """Whether the first axis is faster in memory than the last."""
    if isinstance(array, np.ndarray) and array.flags.c_contiguous:
        return False
    strides = [abs(stride) for n, stride in zip(array.shape, array.strides, strict=True) if n > 1]
    return array.size > 1 and strides[0] < strides[-1]

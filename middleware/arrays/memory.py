"""The memory behind an array: allocating it, and checking what the user hands in."""

from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray


def checked_dtype(dtype: DTypeLike) -> np.dtype[Any]:
    found = np.dtype(dtype)
    if found.hasobject:
        raise TypeError(f"dtype={found} holds references, which cannot travel; use a fixed-size dtype")
    if found.shape or not found.itemsize:
        raise TypeError(
            f"dtype={found} is not one cell of a fixed size; give strings a length, and axes a shape"
        )
    return found


def allocate(shape: tuple[int, ...], dtype: np.dtype[Any], order: str) -> NDArray[Any]:
    return np.zeros(shape, dtype, order="F" if order == "F" else "C")


def checked_array(name: str, data: object) -> NDArray[Any]:
    """`data` itself, if halos can be written into it."""
    if not isinstance(data, np.ndarray) or isinstance(data, np.ma.MaskedArray):
        raise TypeError(
            f"{name} is a {type(data).__name__}; pass a plain NumPy array, which is used in place"
        )
    checked_dtype(data.dtype)
    if not data.flags.writeable:
        raise ValueError(f"{name} is read-only; pass a writable array, such as {name}.copy()")
    if data.size and any(n > 1 and stride == 0 for n, stride in zip(data.shape, data.strides, strict=True)):
        raise ValueError(f"{name} has strides {data.strides}, so its cells share memory; pass {name}.copy()")
    return data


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


def runs_fortran_way(array: NDArray[Any]) -> bool:
    """Whether the first axis is faster in memory than the last."""
    strides = [abs(stride) for n, stride in zip(array.shape, array.strides, strict=True) if n > 1]
    return array.size > 1 and strides[0] < strides[-1]

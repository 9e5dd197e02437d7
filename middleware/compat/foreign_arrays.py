"""What mpi4py knows of an array of another library, and has no call to tell."""

import ctypes
import struct
from collections.abc import Iterator
from typing import Any

import numpy as np
from mpi4py import MPI

_DLPACK_KINDS = {0: "i", 1: "u", 2: "f", 5: "c", 6: "b"}
_DLPACK_DTYPE_OFFSETS = {b"dltensor": 20, b"dltensor_versioned": 52}

_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def owners(data: Any) -> Iterator[Any]:
    """`data`, the object that it is a view of, and so on."""
    while data is not None:
        yield data
        link = "obj" if isinstance(data, memoryview | MPI.buffer) else "base"
        data = getattr(data, link, getattr(data, "_base", None))  # the last is PyTorch's


def is_on_device(memory: object) -> bool:
    """Whether the processor must not touch it. mpi4py shows that only by refusing a slice."""
    try:
        for owner in owners(memory):
            if isinstance(owner, MPI.buffer):
                owner[:0]
    except BufferError:
        return True
    return False


def foreign_typecode(memory: MPI.buffer) -> str:
    """Of memory that came by DLPack or the CUDA array interface. As in mpi4py, unknown items are bytes."""
    if interface := getattr(memory.obj, "__cuda_array_interface__", None):
        dtype = np.dtype(str(interface["typestr"]))
        return dtype.char if dtype.kind in "biufc" else "B"
    if type(memory.obj).__name__ != "PyCapsule":  # such as an ndarray of dates, which has no format
        return str(getattr(memory.obj, "dtype", "unknown items"))
    name = _capsule_name(memory.obj)
    address = _capsule_pointer(memory.obj, name) + _DLPACK_DTYPE_OFFSETS[name]
    code, bits, lanes = struct.unpack("BBH", ctypes.string_at(address, 4))
    kind = _DLPACK_KINDS.get(code)
    if (kind, lanes) == ("f", 2):
        kind, bits, lanes = "c", 2 * bits, 1
    try:
        return np.dtype(f"{kind}{bits // 8}").char if lanes == 1 else "B"
    except TypeError:
        return "B"

"""What makes a call the repeat of an interrupted one: it sends the same values, into the same places."""

from typing import Any

import numpy as np

from ..arrays.sections import Subscriptable
from ..context.interrupts import significant_bytes
from ..gpu.devices import to_host
from .active import Active, WithTangent, memory_of, value_of


def contents(spec: Any) -> object:
    """Of an argument that is read."""
    if isinstance(spec, list | tuple):
        return [contents(part) for part in spec]
    if isinstance(spec, Active):
        return contents(spec._value), contents(spec._derivative) if isinstance(spec, WithTangent) else None
    if isinstance(spec, Subscriptable):
        return place(spec), significant_bytes(to_host(memory_of(spec._as_section()._array)))
    if isinstance(spec, np.ndarray):
        return spec.shape, spec.dtype, significant_bytes(spec)
    try:
        return bytes(memoryview(spec))
    except (TypeError, ValueError, BufferError):
        return Same(spec) if hasattr(spec, "shape") else spec


def place(spec: Any) -> object:
    """Of a buffer that is written."""
    if isinstance(spec, list | tuple) and spec:
        return place(spec[0]), contents(spec[1:])
    data = value_of(spec)
    if isinstance(data, Subscriptable):
        section = data._as_section()
        return Same(section._array), section._selection
    return Same(data, data.__array_interface__ if isinstance(data, np.ndarray) else None)


class Same:
    """Keeps its object, so that no other gets its address."""

    def __init__(self, kept: object, key: object = None) -> None:
        self._kept, self._key = kept, key or id(kept)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, type(self)) and self._key == other._key

    def __hash__(self) -> int:
        return hash(self._key)

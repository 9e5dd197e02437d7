"""Values as JSON, exactly and with no pickle. Saved states hold this, so it must not change.

What JSON has no exact form for is an object with one key, a tag that starts with "$".
"""

import math
import struct
from ast import literal_eval
from base64 import b64decode, b64encode
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.lib import format as npy_format
from numpy.typing import NDArray

from ..context.interrupts import significant_bytes
from .npy_headers import is_named

_EXACT_IN_ANY_READER = 1 << 53


def encoded(value: Any, place: str, to_compare: bool = False) -> object:
    """Subclasses are refused, as they would come back as something else. `place` names it in an error.

    `to_compare` leaves out what may differ between equal values: padding, and the order of a "$dict".
    """
    kind = type(value)

    def part(key: object, item: object) -> object:
        return encoded(item, f"{place}[{key!r}]", to_compare)

    if value is None or kind in (bool, str):
        return value
    if kind is int:
        return value if abs(value) < _EXACT_IN_ANY_READER else {"$int": hex(value)}
    if kind is float:
        return value if math.isfinite(value) else {"$float": struct.pack(">d", value).hex()}
    if kind is complex:
        return {"$complex": [part(0, value.real), part(1, value.imag)]}
    if kind is bytes:
        return {"$bytes": b64encode(value).decode()}
    if kind in (list, tuple):
        items = [part(*each) for each in enumerate(value)]
        return items if kind is list else {"$tuple": items}
    if kind is dict:
        if all(type(key) is str and not key.startswith("$") for key in value):
            return {key: part(key, item) for key, item in value.items()}
        pairs = [[part(key, key), part(key, item)] for key, item in value.items()]
        return {"$dict": sorted(pairs, key=lambda pair: repr(pair[0])) if to_compare else pairs}
    if kind in (np.str_, np.bytes_) and len(np.asarray(value)[()]) < len(value):
        raise TypeError(f"{place} ends in a NUL, which {kind.__name__} would lose; use a plain str or bytes")
    if kind is np.ndarray or (isinstance(value, np.generic) and kind is value.dtype.type is not np.record):
        return {"$ndarray" if kind is np.ndarray else "$scalar": _cells(np.asarray(value), place, to_compare)}
    advice = (
        "save its state, such as rng.bit_generator.state"
        if kind.__module__.startswith(("numpy.random", "random"))
        else "use None, numbers, str, bytes, plain ndarrays, lists, tuples and dicts, "
        "with distributed arrays only at the top"
    )
    raise TypeError(f"{place} is of type {kind.__name__}, which cannot be saved; {advice}")


def _cells(array: NDArray[Any], place: str, to_compare: bool) -> dict[str, object]:
    dtype = array.dtype
    if is_named(dtype):
        spelled = repr(npy_format.dtype_to_descr(dtype)) if dtype.names is not None else dtype.str
    elif not dtype.hasobject and dtype.name in np.sctypeDict and np.dtype(dtype.name) == dtype:
        spelled = dtype.name  # as for bfloat16
    else:
        raise TypeError(f"{place} has dtype {dtype}, which cannot be saved; convert it with astype")
    is_legible = array.size == 1 and dtype.char in "?bhilBHILefd" and np.isfinite(array).all()
    cells = (
        {"value": encoded(array.item(), place)}
        if is_legible
        else {"bytes": b64encode(significant_bytes(array) if to_compare else array.tobytes()).decode()}
    )
    return {"dtype": spelled, "shape": list(array.shape), **cells}


def decoded(value: Any) -> Any:
    """Raises ValueError, TypeError or KeyError if `encoded` could not have made it."""
    if isinstance(value, list):
        return list(map(decoded, value))
    if not isinstance(value, dict):
        return value
    if not any(key.startswith("$") for key in value):
        return {key: decoded(item) for key, item in value.items()}
    ((tag, body),) = value.items()
    return _DECODERS[tag](body)


def _array(body: dict[str, Any]) -> NDArray[Any]:
    spelled = body["dtype"]
    dtype = npy_format.descr_to_dtype(literal_eval(spelled) if spelled.startswith("[") else spelled)
    if dtype.hasobject:
        raise ValueError(f"the dtype {dtype} holds objects")
    if "value" in body:
        return np.full(body["shape"], decoded(body["value"]), dtype)
    raw = bytearray(b64decode(body["bytes"], validate=True))
    return np.ndarray(body["shape"], dtype, raw)


_DECODERS: dict[str, Callable[[Any], object]] = {
    "$int": lambda text: int(text, 16),
    "$float": lambda text: np.frombuffer(bytes.fromhex(text), ">f8").item(),
    "$complex": lambda parts: complex(*decoded(parts)),
    "$bytes": lambda text: b64decode(text, validate=True),
    "$tuple": lambda items: tuple(decoded(items)),
    "$dict": lambda pairs: dict(decoded(pairs)),
    "$ndarray": _array,
    "$scalar": lambda body: _array(body)[()],
}

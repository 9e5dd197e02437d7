"""The header of a `.npy` file.

It cannot name every dtype: bfloat16 and any other two bytes are all "V2". A comment then spells it out.
"""

import io
import os
from ast import literal_eval
from contextlib import suppress
from math import prod
from tokenize import TokenError
from typing import Any, BinaryIO, NamedTuple

import numpy as np
from numpy.lib import format as npy_format

_LONGEST_HEADER = 1 << 20
_COMMENT = "} # dtype: "
_PICKLE_OPENING = "{'descr': '|O',"


class Header(NamedTuple):
    order: str
    nbytes: int
    swapped: np.dtype[Any] | None = None
    """The file's dtype, if its byte order is not the array's."""


def header_bytes(shape: tuple[int, ...], dtype: np.dtype[Any], order: str = "C") -> bytes:
    """NumPy's own writers have no place for a comment, and take field names only in Latin-1."""
    opening, closing = _frame(dtype)
    text = f"{opening} 'fortran_order': {order == 'F'}, 'shape': {shape}, {closing}"
    text += (
        " " * (npy_format.GROWTH_AXIS_MAX_DIGITS - len(str(shape[-1 if order == "F" else 0])))
        if shape
        else ""
    )
    version, width = (1, 2) if len(text) < 65_000 else (2, 4)
    text += " " * (-(npy_format.MAGIC_LEN + width + len(text) + 1) % npy_format.ARRAY_ALIGN) + "\n"
    return npy_format.magic(version, 0) + len(text).to_bytes(width, "little") + text.encode()


def read_header(file: BinaryIO, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Header:
    """The header of a file that holds all of such an array, in either byte order."""
    path = file.name
    try:
        text = _read_text(file, _LONGEST_HEADER + len(header_bytes(shape, dtype)))
        start, size = file.tell(), os.fstat(file.fileno()).st_size
        raw = None if is_named(dtype) else _with_raw_cells(text, dtype, file)
        found_shape, fortran, found = _parsed(raw or text)
    except (ValueError, TypeError, SyntaxError, TokenError) as error:
        raise ValueError(f"{path!r} is not a .npy file, or is truncated in its header: {error}") from None
    if found.hasobject:
        raise ValueError(f"{path!r} holds pickled objects, which are never loaded; save a fixed-size dtype")
    if found_shape != shape:
        raise ValueError(f"{path!r} has shape {found_shape}, not {shape}; load it into an array of its shape")
    if not raw and (_is_of_own_class(dtype) or found.newbyteorder("=") != dtype.newbyteorder("=")):
        name = text.partition(_COMMENT)[2] or found
        raise ValueError(f"{path!r} has dtype {name}, not {dtype}; load it into an array of its dtype")
    if size < (needed := start + prod(shape) * dtype.itemsize):
        raise ValueError(f"{path!r} is truncated: it has {size} of {needed} bytes")
    return Header("F" if fortran else "C", start, None if raw or found == dtype else found)


def is_named(dtype: np.dtype[Any]) -> bool:
    """Whether `np.load` gives it back."""
    return _frame(dtype)[1] == "}"


def _frame(dtype: np.dtype[Any]) -> tuple[str, str]:
    """How our header for this dtype opens and closes. NumPy can always read it, at worst as raw bytes."""
    opening, read_back = _numpys_opening(dtype), None
    with suppress(ValueError, TypeError, SyntaxError):
        read_back = npy_format.descr_to_dtype(literal_eval(opening + "}")["descr"])
    if read_back is None or read_back.hasobject:
        opening = _raw_opening(dtype)
    elif read_back == dtype:
        return opening, "}"
    return opening, _COMMENT + ascii(_spelled(dtype))


def _numpys_opening(dtype: np.dtype[Any]) -> str:
    """As `np.save` opens a header, whether or not `np.load` can read that."""
    if _is_of_own_class(dtype):  # `dtype_to_descr` would also warn
        return _PICKLE_OPENING
    try:
        return f"{{'descr': {npy_format.dtype_to_descr(npy_format.drop_metadata(dtype))!a},"
    except ValueError:  # its fields overlap, or are out of order
        return _raw_opening(dtype)


def _is_of_own_class(dtype: np.dtype[Any]) -> bool:
    """Whether it comes from a user's DType class, which has neither a type string nor a byte order."""
    return dtype.str[0] not in "<>|" or dtype.num < 0  # NumPy 2.0 makes up a type string


def _raw_opening(dtype: np.dtype[Any]) -> str:
    return f"{{'descr': '|V{dtype.itemsize}',"


def _spelled(dtype: np.dtype[Any]) -> object:
    """Files hold this, so it must not change, as NumPy's `repr` of a structure may."""
    if dtype.subdtype:
        return _spelled(dtype.base), dtype.shape
    if dtype.fields is not None and dtype.names is not None:
        return [(name, _spelled(dtype.fields[name][0]), dtype.fields[name][1]) for name in dtype.names]
    if getattr(dtype.type, "__module__", None) == "numpy":
        return dtype.str
    return f"big-endian {dtype.name}" if dtype.str[0] == ">" else str(dtype)


def _with_raw_cells(text: str, dtype: np.dtype[Any], data: BinaryIO) -> str | None:
    """The header with raw bytes for a dtype that it cannot name, if it is one for that dtype."""
    frames, opening = [_frame(dtype)], _numpys_opening(dtype)
    is_pickle = opening == _PICKLE_OPENING and b"numpy" in data.read(32)
    if opening != _raw_opening(dtype) and not is_pickle:
        frames.append((opening, "}"))  # `np.save` and our first release write no comment
    for opening, closing in frames:
        if text.startswith(opening) and text.endswith(closing):
            return _raw_opening(dtype) + text.removeprefix(opening)
    return None


def _read_text(file: BinaryIO, longest: int) -> str:
    """In ASCII, with escapes. Version 3 is version 2 in UTF-8, and has no public reader."""
    version = npy_format.read_magic(file)
    if version not in ((1, 0), (2, 0), (3, 0)):
        raise ValueError(f"unknown format version {version}")
    length = int.from_bytes(file.read(2 if version == (1, 0) else 4), "little")
    text = file.read(min(length, longest))
    if len(text) < length:
        raise ValueError(f"read {len(text)} of its {length} bytes")
    decoded = text.decode("utf-8" if version == (3, 0) else "latin-1")
    return decoded.encode("ascii", "backslashreplace").decode().rstrip()


def _parsed(text: str) -> tuple[tuple[int, ...], bool, np.dtype[Any]]:
    header = io.BytesIO(len(text).to_bytes(4, "little") + text.encode())
    return npy_format.read_array_header_2_0(header, max_header_size=len(text))

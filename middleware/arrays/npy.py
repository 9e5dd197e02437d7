"""What one rank does to a `.npy` file: headers, stretches of data, and replacing it at one stroke."""

import errno
import io
import os
import secrets
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from math import prod
from tokenize import TokenError
from typing import Any, BinaryIO, NamedTuple

import numpy as np
from mpi4py import MPI
from numpy.lib import format as npy_format
from numpy.typing import NDArray

_LONGEST_HEADER = 1 << 20


class Header(NamedTuple):
    dtype: np.dtype[Any]
    order: str
    nbytes: int


class _Escaped(NamedTuple):
    """NumPy's public writers take only Latin-1, but its readers understand escapes in field names."""

    value: object

    def __repr__(self) -> str:
        return ascii(self.value)


def header_bytes(shape: tuple[int, ...], dtype: np.dtype[Any]) -> bytes:
    fields = {"descr": _Escaped(npy_format.dtype_to_descr(dtype)), "fortran_order": False, "shape": shape}
    text = io.BytesIO()
    try:
        npy_format.write_array_header_1_0(text, fields)
    except ValueError:  # too long for the version that every reader knows
        npy_format.write_array_header_2_0(text, fields)
    return text.getvalue()


def read_header(path: str, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Header:
    """The header of a file that holds all of such an array, in either byte order."""
    _require_regular(path, os.stat(path).st_mode)
    with open(path, "rb") as file:
        try:
            found_shape, fortran, found = _parse_header(file)
        except (ValueError, TypeError, SyntaxError, TokenError) as error:
            raise ValueError(f"{path!r} is not a .npy file, or is truncated in its header: {error}") from None
        start, size = file.tell(), os.fstat(file.fileno()).st_size
    if found.hasobject:
        raise ValueError(f"{path!r} holds pickled objects, which are never loaded; save a fixed-size dtype")
    if found_shape != shape:
        raise ValueError(f"{path!r} has shape {found_shape}, not {shape}; load it into an array of its shape")
    if found.newbyteorder("=") != dtype.newbyteorder("="):
        raise ValueError(f"{path!r} has dtype {found}, not {dtype}; load it into an array of its dtype")
    if size < (needed := start + prod(shape) * dtype.itemsize):
        raise ValueError(f"{path!r} is truncated: it has {size} of {needed} bytes")
    return Header(found, "F" if fortran else "C", start)


def _parse_header(file: BinaryIO) -> tuple[tuple[int, ...], bool, np.dtype[Any]]:
    version = npy_format.read_magic(file)
    if version == (1, 0):
        return npy_format.read_array_header_1_0(file, max_header_size=_LONGEST_HEADER)
    if version not in ((2, 0), (3, 0)):
        raise ValueError(f"unknown format version {version}")
    # Version 3 is version 2 in UTF-8, and has no public reader.
    length = min(int.from_bytes(file.read(4), "little"), _LONGEST_HEADER)
    text = file.read(length).decode("utf-8" if version == (3, 0) else "latin-1")
    escaped = text.encode("ascii", "backslashreplace")
    header = io.BytesIO(len(escaped).to_bytes(4, "little") + escaped)
    return npy_format.read_array_header_2_0(header, max_header_size=_LONGEST_HEADER)


def _require_regular(path: str, mode: int) -> None:
    if stat.S_ISDIR(mode):
        raise OSError(errno.EISDIR, os.strerror(errno.EISDIR), path)
    if not stat.S_ISREG(mode):
        raise OSError(errno.EINVAL, "Not a regular file", path)


@contextmanager
def naming(path: str) -> Iterator[None]:
    """Report failures as OSErrors about the user's `path`, whichever file they were about."""
    try:
        yield
    except OSError as error:
        raise OSError(error.errno, error.strerror, path) from None
    except MPI.Exception as error:
        raise OSError(errno.EIO, str(error), path) from None


class DataFile:
    """This rank's own MPI-IO handle. Collective I/O can hang, or lose the error, when one rank fails."""

    def __init__(self, path: str, writing: bool) -> None:
        self._descriptor = os.open(path, os.O_RDWR if writing else os.O_RDONLY)
        try:
            # By descriptor, since MPI takes what comes before a ":" in a name for a kind of file system.
            mode = MPI.MODE_RDWR if writing else MPI.MODE_RDONLY
            self._file = MPI.File.Open(MPI.COMM_SELF, f"/dev/fd/{self._descriptor}", mode)
        except BaseException:
            os.close(self._descriptor)
            raise

    def write(self, offset: int, data: NDArray[np.uint8]) -> None:
        status, done = MPI.Status(), 0
        with suppress(MPI.Exception):
            self._file.Write_at(offset, data, status)
            done = data.size if status.Get_count() == data.size else 0
        # MPI reports a failed write without its errno, or only by the count. The system names the cause.
        while done < data.size:
            done += os.pwrite(self._descriptor, data[done:].data, offset + done)

    def read(self, offset: int, data: NDArray[np.uint8]) -> None:
        status = MPI.Status()
        self._file.Read_at(offset, data, status)
        if status.Get_count() != data.size:
            raise OSError(errno.EIO, f"File is truncated or unreadable before byte {offset + data.size}")

    def flush(self) -> None:
        self._file.Sync()
        os.fsync(self._descriptor)  # some file systems report a full disk only now, and not every MPI asks

    def close(self) -> None:
        with suppress(MPI.Exception):
            self._file.Close()
        with suppress(OSError):
            os.close(self._descriptor)


class Draft(NamedTuple):
    """A new file beside `final`, which takes its place once it is whole."""

    path: str
    final: str

    @classmethod
    def create(cls, path: str) -> "Draft":
        final = os.path.realpath(path)
        with suppress(FileNotFoundError):
            _require_regular(final, os.stat(final).st_mode)
            os.close(os.open(final, os.O_WRONLY))  # renaming would get past a write protection
        folder, name = os.path.split(final)
        draft = cls(os.path.join(folder, f"{name[:50]}.{secrets.token_hex(4)}.partial"), final)
        os.close(os.open(draft.path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666))
        with suppress(OSError):
            os.chmod(draft.path, stat.S_IMODE(os.stat(final).st_mode))
        return draft

    def commit(self) -> None:
        os.replace(self.path, self.final)
        with suppress(OSError):  # not every file system can flush a folder
            folder = os.open(os.path.dirname(self.final), os.O_RDONLY)
            try:
                os.fsync(folder)
            finally:
                os.close(folder)

    def discard(self) -> None:
        with suppress(OSError):
            os.unlink(self.path)

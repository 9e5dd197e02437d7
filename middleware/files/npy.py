"""What one rank does to a `.npy` file: stretches of data, and replacing it at one stroke."""

import errno
import os
import secrets
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

import numpy as np
from mpi4py import MPI
from numpy.typing import NDArray

from ..context.reclaiming import with_room
from .npy_headers import Header, read_header

_ACL = "system.posix_acl_access"


def header_of(path: str, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Header:
    _require_regular(path, os.stat(path).st_mode)
    with open(path, "rb") as file:
        return read_header(file, shape, dtype)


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
        with_room(MPI.COMM_SELF.Dup, None).Free()  # MPI-IO takes a communicator, and garbles the lack of one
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
    """A new file beside `final`, which takes its place once it is whole, with the earlier file's `mode`."""

    path: str
    final: str
    mode: int | None = None

    @classmethod
    def create(cls, path: str) -> "Draft":
        final, earlier = os.path.realpath(path), None
        with suppress(FileNotFoundError):
            earlier = os.stat(final)
            _require_regular(final, earlier.st_mode)
            os.close(os.open(final, os.O_WRONLY))  # renaming would get past a write protection
        folder, name = os.path.split(final)
        draft = cls(os.path.join(folder, f"{name[:50]}.{secrets.token_hex(4)}.partial"), final)
        os.close(os.open(draft.path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600 if earlier else 0o666))
        return draft._replace(mode=draft._inherit(earlier)) if earlier else draft

    def _inherit(self, earlier: os.stat_result) -> int:
        """Take what the user may set of the earlier file's attributes. Returns the mode to end with."""
        mode = stat.S_IMODE(earlier.st_mode)
        # Before the data, which counts against the group's quota.
        for ids, set_id in ((-1, earlier.st_gid), stat.S_ISGID), ((earlier.st_uid, -1), stat.S_ISUID):
            try:
                os.chown(self.path, *ids)
            except OSError:
                mode &= ~set_id
        with suppress(OSError):
            os.removexattr(self.path, _ACL)  # the folder's default, which the earlier file may not have had
        with suppress(OSError):
            # The ACL comes last, as it may take away our right to set the others.
            for name in sorted(os.listxattr(self.final), key=_ACL.__eq__):
                with suppress(OSError):
                    os.setxattr(self.path, name, os.getxattr(self.final, name))
        with suppress(OSError):
            os.chmod(self.path, mode & 0o777 | 0o600)  # every rank must still open it
        return mode

    def commit(self) -> None:
        if self.mode is not None:
            with suppress(OSError):  # not every file system has modes
                os.chmod(self.path, self.mode)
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

"""What one rank does to a `.npy` file: stretches of data, and replacing it at one stroke."""

import errno
import fcntl
import os
import secrets
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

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


class DataFile:
    """This rank's own handle. MPI's collective I/O can hang, or lose the error, when one rank fails."""

    def __init__(self, path: str, writing: bool) -> None:
        self._descriptor = os.open(path, os.O_WRONLY if writing else os.O_RDONLY)

    def write(self, offset: int, data: NDArray[np.uint8]) -> None:
        while data.size:
            # Without a lock, an NFS client writes back whole pages, over the bytes of other hosts.
            with suppress(OSError):  # not every file system has locks
                fcntl.lockf(self._descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB, data.size, offset)
            done = os.pwrite(self._descriptor, data.data, offset)
            offset, data = offset + done, data[done:]

    def read(self, offset: int, data: NDArray[np.uint8]) -> None:
        while data.size:
            if not (done := os.preadv(self._descriptor, [data.data], offset)):
                raise OSError(errno.EIO, f"File is truncated or unreadable before byte {offset + data.size}")
            offset, data = offset + done, data[done:]

    def flush(self) -> None:
        os.fsync(self._descriptor)  # some file systems report a full disk only now

    def close(self) -> None:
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

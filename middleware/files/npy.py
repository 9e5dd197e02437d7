"""What one rank does to a `.npy` file: checking it, and replacing it at one stroke."""

import errno
import os
import secrets
import stat
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from .disk import PARTIAL, flush_folder
from .npy_headers import Header, read_header

_ACL = "system.posix_acl_access"


def header_of(path: str, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Header:
    require_regular(path, os.stat(path).st_mode)
    with open(path, "rb") as file:
        return read_header(file, shape, dtype)


def require_regular(path: str, mode: int) -> None:
    if stat.S_ISDIR(mode):
        raise OSError(errno.EISDIR, os.strerror(errno.EISDIR), path)
    if not stat.S_ISREG(mode):
        raise OSError(errno.EINVAL, "Not a regular file", path)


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
            require_regular(final, earlier.st_mode)
            os.close(os.open(final, os.O_WRONLY))  # renaming would get past a write protection
        folder, name = os.path.split(final)
        draft = cls(os.path.join(folder, f"{name[:50]}.{secrets.token_hex(4)}{PARTIAL}"), final)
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
        flush_folder(os.path.dirname(self.final))

    def discard(self) -> None:
        with suppress(OSError):
            os.unlink(self.path)

"""What one rank does to files, so that a kill or a full disk spoils nothing that was whole."""

import errno
import fcntl
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import numpy as np
from numpy.typing import NDArray

PARTIAL = ".partial"
_LONGEST_NAME = 200


def checked_name(name: object, role: str = "name") -> str:
    """One that can name a file within a folder, and is text in XML and JSON."""
    if not isinstance(name, str):
        raise TypeError(f"the {role} {name!r} is of type {type(name).__name__}; pass a str")
    if "/" in name or "\\" in name:
        raise ValueError(f"the {role} {name!r} has a path separator; leave out / and \\")
    if not name or name[0] == "." or not name.isprintable() or len(name.encode()) > _LONGEST_NAME:
        raise ValueError(
            f"the {role} {name!r} cannot name a file; use 1 to {_LONGEST_NAME} bytes of printable text, "
            "with no dot in front"
        )
    return str(name)


@contextmanager
def naming(path: str) -> Iterator[None]:
    """Report failures as OSErrors about the user's `path`, whichever file they were about."""
    try:
        yield
    except OSError as error:
        cause, folder = error.strerror, os.path.dirname(os.path.normpath(path))
        if error.errno == errno.ENOENT and not os.path.exists(folder or "."):
            cause = f"{cause} (there is no folder {folder!r})"
        raise OSError(error.errno, cause, path) from None


def not_ours(path: str, kind: str, cause: object) -> OSError:
    message = f"Not {kind} that this release can replace ({cause}); choose another path, or remove it"
    return OSError(errno.EEXIST, message, path)


class DataFile:
    """This rank's own handle. MPI's collective I/O can hang, or lose the error, when one rank fails."""

    def __init__(self, path: str, flags: int) -> None:
        self._descriptor = os.open(path, flags, 0o666)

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

    def begin_flush(self) -> None:
        """Linux takes this advice as a call to start writing back."""
        with suppress(OSError):
            os.posix_fadvise(self._descriptor, 0, 0, os.POSIX_FADV_DONTNEED)

    def flush(self) -> None:
        os.fsync(self._descriptor)  # some file systems report a full disk only now

    def close(self) -> None:
        with suppress(OSError):
            os.close(self._descriptor)

    def __enter__(self) -> "DataFile":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def write_at(path: str, offset: int, data: bytes, flags: int = 0) -> None:
    """Onto the disk."""
    with DataFile(path, os.O_WRONLY | flags) as file:
        file.write(offset, np.frombuffer(data, np.uint8))
        file.flush()


def replace_file(path: str, data: bytes) -> None:
    """At one stroke."""
    try:
        write_at(path + PARTIAL, 0, data, os.O_CREAT | os.O_TRUNC)
        os.replace(path + PARTIAL, path)
    except OSError:
        remove_file(path + PARTIAL)
        raise
    flush_folder(os.path.dirname(path))


def holds(path: str, data: bytes | None) -> bool:
    with suppress(FileNotFoundError), open(path, "rb") as file:
        return file.read() == data
    return False


def remove_entry(entry: os.DirEntry[str]) -> None:
    """Of a symbolic link, only the link."""
    shutil.rmtree(entry) if entry.is_dir(follow_symlinks=False) else os.unlink(entry)


def remove_file(path: str) -> None:
    with suppress(FileNotFoundError):
        os.unlink(path)


def flush_folder(path: str) -> None:
    with suppress(OSError), DataFile(path, os.O_RDONLY) as folder:  # not every file system can
        folder.flush()

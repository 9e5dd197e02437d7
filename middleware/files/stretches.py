"""Writes stretches of bytes, and flushes them in a thread while the next are made."""

import os
from functools import partial
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from .disk import DataFile, naming
from .outcomes import Outcome, in_thread

MOST_FILES_PER_FLUSH = 32
LEAST_BYTES_PER_FLUSH = 8 << 20


class Stretch(NamedTuple):
    """Bytes, and where they go."""

    path: str
    offset: int
    data: NDArray[np.uint8]
    creates: bool = False
    """Not so for a file that ranks share, which would then pass on disks that they do not share."""

    @classmethod
    def of(cls, path: str, offset: int, data: bytes, creates: bool = False) -> "Stretch":
        return cls(path, offset, np.frombuffer(data, np.uint8), creates)


class Writer:
    """Its errors name the user's `path`."""

    def __init__(self, path: str) -> None:
        self._path, self._unflushed_bytes = path, 0
        self._files: dict[str, DataFile] = {}
        self._flushing: Outcome | None = None

    def write(self, stretch: Stretch) -> None:
        with naming(self._path):
            if (file := self._files.get(stretch.path)) is None:
                file = DataFile(stretch.path, os.O_WRONLY | os.O_CREAT * stretch.creates)
                self._files[stretch.path] = file
            file.write(stretch.offset, stretch.data)
            self._unflushed_bytes += stretch.data.size
            is_due = self._unflushed_bytes >= LEAST_BYTES_PER_FLUSH and (
                not self._flushing or self._flushing.is_over()
            )
            if is_due or len(self._files) >= MOST_FILES_PER_FLUSH:
                self._end_flush()
                finished = [each for each in self._files.values() if each is not file]
                self._files, self._unflushed_bytes = {stretch.path: file}, 0
                self._flushing = in_thread(partial(_flush, [*finished, file], finished))

    def flush(self) -> None:
        with naming(self._path):
            self._end_flush()
            _flush(list(self._files.values()), [])

    def _end_flush(self) -> None:
        if self._flushing:
            self._flushing.wait()
            self._flushing.raise_error()

    def close(self) -> None:
        if self._flushing:
            self._flushing.wait()
        while self._files:
            self._files.popitem()[1].close()


def _flush(files: list[DataFile], to_close: list[DataFile]) -> None:
    try:
        for file in files[1:]:  # so that the disk takes them together
            file.begin_flush()
        for file in files:
            file.flush()
    finally:
        for file in to_close:
            file.close()

"""ParaView's index of a series, which is whole XML at every moment, and grows in constant time.

It has blanks before its closing tags. A new entry overwrites some, within one sector of the disk.
"""

import os
import re
from contextlib import suppress
from itertools import pairwise
from math import isfinite
from typing import NamedTuple
from xml.etree import ElementTree

from .disk import replace_file, write_at
from .npy import require_regular

SECTOR_BYTES = 512
STEP_FILE = "step.pvti"
_OPENING = b'<?xml version="1.0"?>\n<VTKFile type="Collection" version="0.1">\n<Collection>\n'
_CLOSING = b"\n</Collection>\n</VTKFile>\n"


class DataSet(NamedTuple):
    time: float
    number: int


def step_name(number: int) -> str:
    return f"{number:06}"


class Collection:
    def __init__(self, path: str, folder: str) -> None:
        """`folder` has the steps, and lies beside it."""
        self._path, self._folder = path, os.path.basename(folder)
        self.entries: list[DataSet] = []
        self._blanks = range(0)

    def read(self) -> list[DataSet]:
        """Raises ValueError for what we would not have written."""
        require_regular(self._path, os.stat(self._path).st_mode)
        try:
            root = ElementTree.parse(self._path).getroot()
        except (ElementTree.ParseError, LookupError, ValueError) as error:
            raise ValueError(f"{self._path!r} is truncated, or is not XML: {error}") from None
        if (
            root.tag != "VTKFile"
            or root.get("type") != "Collection"
            or [each.tag for each in root] != ["Collection"]
        ):
            raise ValueError(f"{self._path!r} is no VTK collection")
        entries = list(map(self._entry, root[0]))
        for one, other in pairwise(entries):
            if one.time >= other.time or one.number >= other.number:
                raise ValueError(
                    f"{self._path!r} has the step at time {other.time} out of order; sort its entries"
                )
        return entries

    def _entry(self, element: ElementTree.Element) -> DataSet:
        file, time = element.get("file", ""), element.get("timestep", "")
        found = re.fullmatch(f"{re.escape(self._folder)}/([0-9]+)/{STEP_FILE}", file)
        if element.tag != "DataSet" or not found or step_name(int(found[1])) != found[1]:
            raise ValueError(f"{self._path!r} lists {file!r}, which is no step in {self._folder!r}")
        try:
            if isfinite(float(time)):
                return DataSet(float(time), int(found[1]))
        except ValueError:
            pass
        raise ValueError(f"{self._path!r} has timestep={time!r} for {file!r}; write a number, such as 0.5")

    def replace(self, entries: list[DataSet]) -> None:
        """The blanks grow with the file, so this is rare."""
        text = _OPENING + b"".join(map(self._line, entries))
        blanks = range(len(text), len(text) + len(text) // 2 + 4 * SECTOR_BYTES)
        replace_file(self._path, text.ljust(blanks.stop) + _CLOSING)
        self.entries, self._blanks = entries, blanks

    def append(self, entry: DataSet) -> None:
        line, start = self._line(entry), self._blanks.start
        if len(line) > (room := SECTOR_BYTES - start % SECTOR_BYTES):
            start += room
        if len(line) > min(SECTOR_BYTES, self._blanks.stop - start):
            return self.replace([*self.entries, entry])
        write_at(self._path, start, line)
        self.entries.append(entry)
        self._blanks = range(start + len(line), self._blanks.stop)

    def is_as_left(self) -> bool:
        """Whether it has the size that was written, and still ends with the last entry."""
        if not self._blanks:
            return False
        last = self._line(self.entries[-1]) if self.entries else _OPENING
        expected = last + b" " * len(self._blanks[: 2 * SECTOR_BYTES])
        with suppress(FileNotFoundError), open(self._path, "rb") as file:
            file.seek(self._blanks.start - len(last))
            size = self._blanks.stop + len(_CLOSING)
            return file.read(len(expected)) == expected and file.seek(0, os.SEEK_END) == size
        return False

    def _line(self, entry: DataSet) -> bytes:
        file = f"{self._folder}/{step_name(entry.number)}/{STEP_FILE}"
        return (
            ElementTree.tostring(ElementTree.Element("DataSet", timestep=repr(entry.time), file=file)) + b"\n"
        )

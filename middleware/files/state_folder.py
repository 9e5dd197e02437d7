"""The folder of a saved state, and how one rank replaces what is in it at one stroke.

A rename cannot replace a folder that has files, and Lustre and NFS cannot swap two. So the draft is renamed
to `state.new` within the folder, which commits it, and its files then move up, `state.json` last. Until that
has moved, a file in `state.new` counts in place of the one above. A first draft becomes the folder itself.
"""

import errno
import os
import re
import secrets
import shutil
from typing import Any, NamedTuple
from zlib import crc32

from .disk import PARTIAL, checked_name, flush_folder, not_ours, remove_file
from .documents import Format, interpreting, read_json

FORMAT = Format("middleware state", 1)
INDEX, NEWER = "state.json", "state.new"


class Index(NamedTuple):
    """What `state.json` says. Distributed `arrays` and plain `ndarrays` have files; `values` are encoded."""

    arrays: list[str]
    ndarrays: list[str]
    values: dict[str, Any]

    @classmethod
    def read(cls, path: str) -> "Index":
        document = FORMAT.checked(read_json(path), path)
        with interpreting(path):
            arrays, ndarrays = ([*map(checked_name, document[key])] for key in ("arrays", "ndarrays"))
            return cls(arrays, ndarrays, {**document["values"]})

    @property
    def files(self) -> set[str]:
        return {f"{name}.npy" for name in self.arrays + self.ndarrays}


def current(folder: str, name: str) -> str:
    """Where a file of the state is."""
    newer = os.path.join(folder, NEWER, name)
    return newer if os.path.exists(newer) else os.path.join(folder, name)


def new_draft(folder: str, files: set[str]) -> str:
    """Makes an empty one for those `files`, after clearing up what a killed save has left."""
    parent, name = os.path.split(folder)
    prefix = "state."
    if os.path.exists(folder):
        parent = folder
    else:  # two long names may start alike
        prefix = f"{name[:50]}.{crc32(os.fsencode(name)):08x}"
    is_draft = re.compile(f"{re.escape(prefix)}[0-9a-f]{{8}}{re.escape(PARTIAL)}").fullmatch
    if parent == folder and not (os.path.isdir(folder) and all(map(is_draft, os.listdir(folder)))):
        earlier = _index_of_ours(folder)
        _move_up(folder)
        for taken in files.intersection(os.listdir(folder)) - earlier.files:
            raise OSError(errno.EEXIST, f"{taken!r} is not part of the state; move it, or use another name")
    for stale in filter(is_draft, os.listdir(parent)):
        shutil.rmtree(os.path.join(parent, stale), ignore_errors=True)
    os.mkdir(draft := os.path.join(parent, prefix + secrets.token_hex(4) + PARTIAL))
    return draft


def _index_of_ours(folder: str) -> Index:
    try:
        return Index.read(current(folder, INDEX))
    except (FileNotFoundError, NotADirectoryError, IsADirectoryError):
        raise not_ours(folder, "a saved state", f"it has no {INDEX}") from None
    except ValueError as error:
        raise not_ours(folder, "a saved state", error) from None


def commit(draft: str, folder: str) -> None:
    flush_folder(draft)
    parent = os.path.dirname(draft)
    if parent != folder and os.path.lexists(folder):
        raise OSError(errno.EEXIST, "Made by something else during the save", folder)
    os.rename(draft, os.path.join(folder, NEWER) if parent == folder else folder)
    flush_folder(parent)
    _move_up(folder)


def _move_up(folder: str) -> None:
    """It can be killed and run again. Old arrays go first, so that `np.load` never finds a mix either."""
    newer, index = os.path.join(folder, NEWER), os.path.join(folder, INDEX)
    if not os.path.exists(newer):
        return
    if INDEX in (waiting := set(os.listdir(newer))):
        new = Index.read(os.path.join(newer, INDEX)).files
        old = Index.read(index).files if os.path.exists(index) else set()
        for name in old - (new - waiting):
            remove_file(os.path.join(folder, name))
        for name in new & waiting:
            os.replace(os.path.join(newer, name), os.path.join(folder, name))
        flush_folder(folder)
        os.replace(os.path.join(newer, INDEX), index)
        flush_folder(folder)
    os.rmdir(newer)

"""Saves and loads a whole state: fields, and values that all ranks share."""

import json
import os
import shutil
from collections.abc import Iterator, Mapping
from hashlib import blake2b
from itertools import chain
from tokenize import TokenError
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..context.interrupts import significant_bytes
from . import checkpoints, state_folder
from .disk import naming, write_at
from .documents import interpreting, json_bytes
from .fields import Field, cells_per_slab
from .jobs import Job
from .npy import header_of, require_regular
from .npy_headers import Header, header_bytes, is_named
from .state_folder import FORMAT, INDEX, Index, current
from .stretches import Stretch
from .values import decoded, encoded
from .writing import write


def _has_own_file(value: object) -> bool:
    return type(value) is np.ndarray and value.size > 0 and value.itemsize > 0 and is_named(value.dtype)


def _in_parts(array: NDArray[Any]) -> Iterator[NDArray[Any]]:
    """Its cells in C order, with no copy of the whole."""
    cells, most = (
        array.reshape(-1) if array.flags.c_contiguous else array.flat,
        cells_per_slab(array.itemsize),
    )
    return (cells[start : start + most] for start in range(0, array.size, most))


def fingerprint(name: str, value: Any) -> str:
    """Equal for equal values, and short. It raises if the value cannot be saved."""
    if _has_own_file(value):
        digest = blake2b(digest_size=8)
        for part in _in_parts(value):
            digest.update(significant_bytes(part))
        return f"{value.shape} {value.dtype} with digest {digest.hexdigest()}"
    try:
        text = json.dumps(encoded(value, f"state[{name!r}]", to_compare=True), sort_keys=True)
    except RecursionError:
        raise ValueError(f"state[{name!r}] contains itself, or is nested too deeply; flatten it") from None
    return text if len(text) < 60 else f"{text[:30]}... with digest {blake2b(text.encode()).hexdigest()[:16]}"


def save(
    job: Job, path: str, fields: Mapping[str, Field], values: Mapping[str, Any], async_id: int | None
) -> None:
    ndarrays = {name: value for name, value in values.items() if _has_own_file(value)}

    def stretches(draft: str) -> Iterator[Stretch]:
        for name, field in fields.items():
            yield from checkpoints.stretches(field, file := os.path.join(draft, f"{name}.npy"))
            if job.is_first:
                yield Stretch.of(file, 0, header_bytes(field.shape, field.dtype, field.order))
        for name, array in ndarrays.items() if job.is_first else ():
            file, offset = os.path.join(draft, f"{name}.npy"), 0
            for part in chain(
                [header_bytes(array.shape, array.dtype)], map(np.ndarray.tobytes, _in_parts(array))
            ):
                yield Stretch.of(file, offset, part)
                offset += len(part)

    others = {name: value for name, value in values.items() if name not in ndarrays}
    write(job, path, _NewState(path, Index(list(fields), list(ndarrays), others)), stretches, async_id)


class _NewState:
    _draft: str | None = None

    def __init__(self, path: str, index: Index) -> None:
        self._path, self._index = path, index

    def prepare(self) -> str:
        index = self._index._replace(
            values={name: encoded(each, name) for name, each in self._index.values.items()}
        )
        self._index, self._folder = index, os.path.realpath(self._path)
        self._draft = state_folder.new_draft(self._folder, index.files)
        for name in index.files:  # "u" and "U" collide here, if the file system takes them for one
            os.close(os.open(os.path.join(self._draft, name), os.O_CREAT | os.O_EXCL, 0o666))
        return self._draft

    def commit(self) -> None:
        assert self._draft
        write_at(
            os.path.join(self._draft, INDEX),
            0,
            json_bytes(FORMAT.stamped(**self._index._asdict())),
            os.O_CREAT,
        )
        state_folder.commit(self._draft, self._folder)

    def discard(self) -> None:
        if self._draft:
            shutil.rmtree(self._draft, ignore_errors=True)


def load(job: Job, path: str, fields: Mapping[str, Field]) -> dict[str, Any]:
    """Everything is checked, and every value read, before the first cell is written."""
    index_path, index, files, headers = job.on_first(_inspect, path, fields)

    def read_values() -> dict[str, Any]:
        for name in fields:
            os.close(os.open(files[name], os.O_RDONLY))
        with interpreting(index_path):
            values = {name: decoded(value) for name, value in index.values.items()}
        return values | {name: _read_ndarray(files[name]) for name in index.ndarrays if name not in fields}

    values = job.on_all(read_values)
    for name, field in fields.items():
        checkpoints.read(job, field, files[name], headers[name], files[name])
    return values


def _inspect(path: str, fields: Mapping[str, Field]) -> tuple[str, Index, dict[str, str], dict[str, Header]]:
    with naming(path):
        os.listdir(path)  # says best what is wrong if it is no folder
    folder = os.path.join(os.getcwd(), path)  # the ranks may be in different folders
    index = Index.read(index_path := current(folder, INDEX))
    files = {name: current(folder, f"{name}.npy") for name in index.arrays + index.ndarrays}
    for name in fields.keys() - files.keys():
        advice = "it is a value, which load returns" if name in index.values else f"it has {sorted(files)}"
        raise ValueError(f"{path!r} has no array named {name!r}; {advice}")
    headers = {name: header_of(files[name], field.shape, field.dtype) for name, field in fields.items()}
    return index_path, index, files, headers


def _read_ndarray(path: str) -> NDArray[Any]:
    require_regular(path, os.stat(path).st_mode)
    with open(path, "rb") as file:
        try:
            return np.lib.format.read_array(file, allow_pickle=False, max_header_size=1 << 20)
        except (ValueError, SyntaxError, TokenError) as error:
            raise ValueError(
                f"{path!r} is truncated, or is not a .npy file of plain cells: {error}"
            ) from None

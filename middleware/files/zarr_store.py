"""A series as a Zarr group of format 2, with xarray's names for dimensions.

A chunk is raw bytes. `.zmetadata` has the lengths of all arrays, so renaming it commits a step.
The zarr package would add nothing to that: it neither flushes, nor grows several arrays at one stroke.
"""

import errno
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from itertools import product
from math import prod
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..geometry.grid import Grid
from ..geometry.slabs import Slab, slab_rounds
from .disk import PARTIAL, checked_name, flush_folder, holds, remove_entry, replace_file, write_at
from .documents import interpreting, json_bytes, read_json
from .fields import Field, Turn, cells_per_slab, collected, in_rounds
from .series_axes import FACE, TIME, Variable
from .series_store import FORMAT, Store, is_unused
from .stretches import Stretch

INDEX = ".zmetadata"
TIMES_PER_CHUNK = 1024
LEAST_CHUNK_BYTES = 1 << 16
_FILE_OF_ARRAY = re.compile(rf"(\.zarray|\.zattrs|[0-9]+(\.[0-9]+)*)({re.escape(PARTIAL)})?")


class _Chunk(NamedTuple):
    shape: tuple[int, ...]
    order: str = "C"


class _Step(NamedTuple):
    number: int
    chunks: dict[str, _Chunk]


class ZarrStore(Store):
    _chunks: dict[str, _Chunk]
    _coordinates: dict[str, tuple[int, str]]
    """The length and dtype of each that is in the files."""
    _published: dict[str, Any]
    _written_index: bytes | None

    def check(self, fields: Mapping[str, Field], variables: Mapping[str, Variable]) -> None:
        for name, field in fields.items():
            if name in (TIME, "zarr.json") or self.axes.base_of(name) in self.axes.dims:
                raise ValueError(
                    f"the field {name!r} has the name of a dimension, or one of Zarr's; rename it"
                )
            if field.dtype.char not in "?bhilqBHILQefdFDSUMm" or np.dtype(field.dtype.str) != field.dtype:
                raise TypeError(
                    f"the field {name!r} has dtype {field.dtype}, which Zarr lacks; gmove it into another"
                )
        self._wanted_chunks = {name: _chunk_of(field) for name, field in fields.items()}

    def stretches(
        self, step: _Step, fields: Mapping[str, Field], variables: Mapping[str, Variable]
    ) -> Iterator[Stretch]:
        for name, field in fields.items():
            chunk, order = step.chunks[name].shape or (1,), step.chunks[name].order
            field = field.with_an_axis()
            for turn in collected(field, in_rounds(_shares(field, chunk)), order):
                place = [
                    indices.start // length for indices, length in zip(turn.mine.box, chunk, strict=True)
                ]
                key = ".".join(map(str, [step.number, *place[: len(variables[name].shape)]]))
                yield Stretch(os.path.join(self.path, name, key), 0, _filled_up(turn, chunk), creates=True)

    def _find(self, mode: str | None) -> dict[str, Any] | None:
        self._written_index = None
        if is_unused(self.path, INDEX + PARTIAL):
            return None
        if not os.path.exists(index := os.path.join(self.path, INDEX)):
            raise ValueError(f"{self.path!r} has no {INDEX}")
        self._found = read_json(index)
        return FORMAT.checked(self._found.get("middleware") if isinstance(self._found, dict) else None, index)

    def _is_as_left(self) -> bool:
        if not holds(os.path.join(self.path, INDEX), self._written_index):
            return False
        chunk, place = divmod(len(self.times) - 1, TIMES_PER_CHUNK)
        return not self.times or self._times_in(chunk)[place] == self.times[-1]

    def _start_anew(self) -> None:
        with suppress(FileExistsError):
            os.mkdir(self.path)
        self._keep_first(0)
        flush_folder(os.path.dirname(self.path))

    def _read_steps(self) -> None:
        with interpreting(os.path.join(self.path, INDEX)):
            arrays = {
                checked_name(key.removesuffix("/.zarray")): array
                for key, array in self._found["metadata"].items()
                if key.endswith("/.zarray")
            }
            (count,) = arrays.pop(TIME)["shape"]
            fields = {name: arrays.pop(name) for name in self.variables}
            self._chunks = {
                name: _Chunk(tuple(each["chunks"][1:]), each["order"]) for name, each in fields.items()
            }
            self._coordinates = {name: (array["shape"][0], array["dtype"]) for name, array in arrays.items()}
        for first in range(0, count, TIMES_PER_CHUNK):
            self.times += self._times_in(first // TIMES_PER_CHUNK)[: count - first]

    def _times_in(self, chunk: int) -> list[float]:
        path = os.path.join(self.path, TIME, str(chunk))
        times: list[float] = np.fromfile(path, "<f8").tolist()
        if len(times) != TIMES_PER_CHUNK:
            raise ValueError(f"{path!r} is truncated")
        return times

    def _keep_first(self, count: int) -> None:
        if not self.variables:
            self._chunks, self._coordinates = {}, {}
        self._write_index(self.variables, count)
        del self.times[count:]
        if not self.variables:
            for entry in list(os.scandir(self.path)):
                if os.path.exists(os.path.join(entry, ".zarray")):
                    _remove_array(entry.path)
        self._published = {}
        self._write_copies()
        self.remove_strays()

    def remove_strays(self) -> None:
        for name in self._chunks:
            for entry in list(os.scandir(os.path.join(self.path, name))):
                step = entry.name.partition(".")[0]
                is_chunk = step and _FILE_OF_ARRAY.fullmatch(entry.name) and not entry.is_dir()
                if is_chunk and int(step) >= len(self.times):
                    os.unlink(entry)

    def _begin_step(self, variables: Mapping[str, Variable]) -> _Step:
        if not self.variables:
            coordinates = self._coordinate_values(variables)
            for name in *variables, *coordinates:
                if os.path.isfile(folder := os.path.join(self.path, name)):
                    raise OSError(errno.EEXIST, f"Your file {name!r} has the name of an array; move it")
                _remove_array(folder)  # what an unfinished step has left
                os.makedirs(folder, exist_ok=True)
            for name, values in coordinates.items():
                replace_file(os.path.join(self.path, name, "0"), values.tobytes())
            self._chunks = self._wanted_chunks
            self._coordinates = {
                name: (values.size, values.dtype.str) for name, values in coordinates.items()
            }
        return _Step(len(self.times), self._chunks)

    def _coordinate_values(self, variables: Mapping[str, Variable]) -> dict[str, NDArray[Any]]:
        """With a spacing, the first face is at the origin, and a cell is at its centre."""
        axes, values = self.axes, {}
        for variable in variables.values() if axes.spacing or axes.origin else ():
            for dim, length in zip(variable.dims, variable.shape, strict=True):
                k = axes.dims.index(base := axes.base_of(dim))
                if not axes.coords.keys() & {base, base + FACE}:
                    origin = axes.origin[k] if axes.origin else 0
                    step = axes.spacing[k] if axes.spacing else 1
                    values[dim] = origin + step * (np.arange(length) + 0.5 * (dim == base))
        return values | axes.coords

    def _publish(self, time: float, variables: dict[str, Variable]) -> None:
        for name in variables:
            flush_folder(os.path.join(self.path, name))
        chunk, place = divmod(len(self.times), TIMES_PER_CHUNK)
        path = os.path.join(self.path, TIME, str(chunk))
        if place:
            write_at(path, 8 * place, np.array(time, "<f8").tobytes())
        else:
            replace_file(path, np.full(TIMES_PER_CHUNK, time, "<f8").tobytes())
        self._write_index(variables, len(self.times) + 1)
        self._write_copies()

    def _write_index(self, variables: Mapping[str, Variable], count: int) -> None:
        attrs, arrays = self.options["attrs"], {TIME, *self._coordinates, *variables}
        of_arrays = {key: value for key, value in attrs.items() if key in arrays and isinstance(value, dict)}
        metadata = {
            ".zgroup": {"zarr_format": 2},
            ".zattrs": {key: value for key, value in attrs.items() if key not in of_arrays},
        }

        def add(name: str, dims: tuple[str, ...], shape: tuple[int, ...], chunk: _Chunk, dtype: str) -> None:
            plain = {"compressor": None, "filters": None, "fill_value": None, "order": chunk.order}
            metadata[f"{name}/.zarray"] = {
                "zarr_format": 2,
                "shape": shape,
                "chunks": chunk.shape,
                "dtype": dtype,
                **plain,
            }
            metadata[f"{name}/.zattrs"] = of_arrays.get(name, {}) | {"_ARRAY_DIMENSIONS": dims}

        add(TIME, (TIME,), (count,), _Chunk((TIMES_PER_CHUNK,)), "<f8")
        for name, (length, dtype) in self._coordinates.items():
            add(name, (name,), (length,), _Chunk((length,)), dtype)
        for name, (dims, shape, dtype) in variables.items():
            chunk = self._chunks[name]
            add(name, (TIME, *dims), (count, *shape), chunk._replace(shape=(1, *chunk.shape)), dtype)
        index = {
            "zarr_consolidated_format": 1,
            "metadata": metadata,
            "middleware": self.description(variables),
        }
        replace_file(os.path.join(self.path, INDEX), text := json_bytes(index))
        self._metadata, self._written_index = metadata, text

    def _write_copies(self) -> None:
        """Each entry of the index is also a file, for readers that do not use it."""
        for key, entry in self._metadata.items():
            if entry != self._published.get(key):
                os.makedirs(os.path.dirname(path := os.path.join(self.path, key)), exist_ok=True)
                replace_file(path, json_bytes(entry))
                self._published[key] = entry


def _remove_array(folder: str) -> None:
    """Other files stay. `.zarray` goes last, so that after a kill the rest is still known for an array's."""
    if os.path.islink(folder):
        os.unlink(folder)
    elif os.path.exists(folder):
        for entry in sorted(os.scandir(folder), key=lambda entry: entry.name == ".zarray"):
            if _FILE_OF_ARRAY.fullmatch(entry.name):
                remove_entry(entry)
        if not os.listdir(folder):
            os.rmdir(folder)


def _chunk_of(field: Field) -> _Chunk:
    """An even part of an owner's block, or of the field if that would make tiny files."""
    if not field.shape:
        return _Chunk((), "C")
    block, most = _divided(field.shape, field.parts), cells_per_slab(field.dtype.itemsize)
    if prod(block) < (least := LEAST_CHUNK_BYTES // field.dtype.itemsize):
        block, most = field.shape, least
    (slab,) = next(slab_rounds(block, field.order, Grid.of(1), most))
    return _Chunk(_divided(block, _divided(block, slab.shape)), field.order)


def _divided(shape: tuple[int, ...], by: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(-(-size // divisor) for size, divisor in zip(shape, by, strict=True))


def _shares(field: Field, chunk: tuple[int, ...]) -> list[Iterator[Slab]]:
    """Each owner's chunks: those near its block, or any in turn if they were cut for another layout."""
    counts = _divided(field.shape, chunk)

    def slabs(rank: int, places: Iterable[Iterable[int]]) -> Iterator[Slab]:
        for place in places:
            box = (
                range(size)[k * n : (k + 1) * n] for k, n, size in zip(place, chunk, field.shape, strict=True)
            )
            yield Slab(rank, 0, tuple(box))

    if len(blocks := field.blocks(counts)) == prod(field.parts):
        return [slabs(rank, product(*block)) for rank, block in blocks.items()]
    ranks = field.owners.ranks
    return [
        slabs(rank, (map(int, np.unravel_index(n, counts)) for n in range(k, prod(counts), len(ranks))))
        for k, rank in enumerate(ranks)
    ]


def _filled_up(turn: Turn, chunk: tuple[int, ...]) -> NDArray[np.uint8]:
    """A chunk at the edge has the full size."""
    if turn.cells.shape == chunk:
        return turn.raw
    full = np.zeros(chunk, turn.cells.dtype, "F" if turn.order == "F" else "C")
    full[tuple(map(slice, turn.cells.shape))] = turn.cells
    return full.ravel("K").view(np.uint8)

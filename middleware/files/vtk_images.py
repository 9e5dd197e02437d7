"""One step as VTK image data: a `.vti` piece of raw cell data from each owner, and a `.pvti` of them.

VTK's own writers need all of a piece in memory, and do not flush.
"""

import json
import os
from collections.abc import Iterator, Mapping, Sequence
from math import prod
from typing import Any, NamedTuple
from xml.etree.ElementTree import Element, SubElement, indent, tostring

import numpy as np
from numpy.typing import NDArray

from ..geometry.grid import Grid
from ..geometry.slabs import Slab, slab_rounds
from .fields import Field, Ranges, cells_per_slab, collected, in_rounds
from .pvd import STEP_FILE
from .stretches import Stretch

# VTK wants the first axis fastest. A tile this deep along the last reads whole cache lines in C order.
LEAST_DEPTH = 8
_SIZE_BYTES = 8


class StepImage(NamedTuple):
    folder: str
    spacing: Sequence[float]
    origin: Sequence[float]
    attrs: Mapping[str, Any]


class CellField(NamedTuple):
    field: Field
    staggered: tuple[bool, ...]

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(length - more for length, more in zip(self.field.shape, self.staggered, strict=True))

    @property
    def dtype(self) -> np.dtype[Any]:
        """In the file."""
        dtype = self.field.dtype
        if any(self.staggered) and dtype.kind in "biu":
            return np.dtype("<f8")
        return np.dtype({"?": "u1", "e": "f4"}.get(dtype.char, dtype)).newbyteorder("<")


def stretches(image: StepImage, axes: Sequence[int], fields: Mapping[str, CellField]) -> Iterator[Stretch]:
    """This rank's files. `axes` says which of VTK's three each axis of the fields is. Collective."""
    leader = max(fields.values(), key=lambda each: each.field.owners.size)
    pieces, rank = leader.field.blocks(leader.shape), leader.field.context.rank
    whole, path = _extent(tuple(map(range, leader.shape)), axes), os.path.join(image.folder, f"{rank}.vti")
    piece, offset = pieces.get(rank), 0
    if rank == min(pieces):
        text = _listing(image, whole, {rank: _extent(box, axes) for rank, box in pieces.items()}, fields)
        yield Stretch.of(os.path.join(image.folder, STEP_FILE), 0, text, creates=True)
    if piece:
        opening = _opening(image, _extent(piece, axes), prod(map(len, piece)), fields)
        yield Stretch.of(path, 0, opening, creates=True)
        offset = len(opening)
    for each in fields.values():
        nbytes = prod(map(len, piece or [()])) * each.dtype.itemsize
        if piece:
            yield Stretch.of(path, offset, nbytes.to_bytes(_SIZE_BYTES, "little"))
        for first, run in _runs(each, pieces):
            yield Stretch(path, offset + _SIZE_BYTES + first * each.dtype.itemsize, run.view(np.uint8))
        offset += _SIZE_BYTES + nbytes
    if piece:
        yield Stretch.of(path, offset, b"\n</AppendedData>\n</VTKFile>\n")


def _runs(each: CellField, pieces: Mapping[int, Ranges]) -> Iterator[tuple[int, NDArray[Any]]]:
    """Cells that follow each other in this rank's piece, with the number of the first. Collective."""
    most = cells_per_slab(max(each.dtype.itemsize, each.field.dtype.itemsize))
    tiles = [_tiles(rank, piece, each, most) for rank, piece in pieces.items()]
    for turn in collected(each.field, in_rounds(tiles), each.field.order):
        cells = _in_file_order(_at_cells(turn.cells, each), each.dtype)
        plane = prod(map(len, pieces[turn.mine.rank][:-1]))
        for k, run in enumerate(cells.reshape(1 if cells[0].size == plane else len(cells), -1)):
            yield turn.mine.first + k * plane, run


def _tiles(rank: int, piece: Ranges, each: CellField, most: int) -> Iterator[Slab]:
    """Each is one run of the file, or one in each of its planes. It includes the faces around its cells."""
    *plane, length = map(len, piece)
    depth = min(length, max(LEAST_DEPTH if each.field.order == "C" else 1, most // prod(plane)))
    for start in range(0, length, depth):
        for (part,) in slab_rounds((*plane, 1), "F", Grid.of(1), max(1, most // depth)):
            within = *part.box[:-1], range(start, min(start + depth, length))
            box = (
                range(own.start + part.start, own.start + part.stop + more)
                for own, part, more in zip(piece, within, each.staggered, strict=True)
            )
            yield Slab(rank, start * prod(plane) + part.first, tuple(box))


def _at_cells(values: NDArray[Any], each: CellField) -> NDArray[Any]:
    for axis in np.flatnonzero(each.staggered):
        with np.errstate(all="ignore"):  # a program's own setting must not raise on one rank
            halves = np.moveaxis(np.multiply(values, 0.5, dtype=each.dtype.type), axis, 0)
            values = np.moveaxis(halves[:-1] + halves[1:], 0, axis)
    return values


def _in_file_order(values: NDArray[Any], dtype: np.dtype[Any]) -> NDArray[Any]:
    """A few rows at a time, or those whose distance is a power of two push each other out of the cache."""
    if values.flags.f_contiguous:
        return np.ascontiguousarray(values.T, dtype)
    cells, rows = np.empty(values.shape[::-1], dtype), max(8, len(values) // 128)
    for start in range(0, len(values), rows):
        cells[..., start : start + rows] = values[start : start + rows].T
    return cells


def _extent(box: Ranges, axes: Sequence[int]) -> str:
    along = dict(zip(axes, box, strict=False))
    return " ".join(f"{along[k].start} {along[k].stop}" if k in along else "0 0" for k in range(3))


def _document(kind: str, image: StepImage, extent: str) -> tuple[Element, Element]:
    root = Element("VTKFile", type=kind, version="1.0", byte_order="LittleEndian", header_type="UInt64")
    spacing, origin = (" ".join(map(repr, numbers)) for numbers in (image.spacing, image.origin))
    return root, SubElement(root, kind, WholeExtent=extent, Origin=origin, Spacing=spacing)


def _declared(name: str, dtype: np.dtype[Any]) -> dict[str, str]:
    parts = 1 + (dtype.kind == "c")
    kind = {"i": "Int", "u": "UInt"}.get(dtype.kind, "Float")
    return {"type": f"{kind}{8 * dtype.itemsize // parts}", "Name": name, "NumberOfComponents": str(parts)}


def _add_attrs(body: Element, image: StepImage) -> None:
    """As field data. VTK spells text as its bytes' numbers, with a zero at the end."""
    notes = SubElement(body, "FieldData")
    for key, value in image.attrs.items():
        named = (
            {f"{key}:{inner}": each for inner, each in value.items()}
            if isinstance(value, dict)
            else {key: value}
        )
        for name, each in named.items():
            text = (each if isinstance(each, str) else json.dumps(each)).encode(errors="replace") + b"\0"
            note = SubElement(notes, "Array", type="String", Name=name, NumberOfTuples="1", format="ascii")
            note.text = " ".join(map(str, np.frombuffer(text, np.int8).tolist()))


def _opening(image: StepImage, extent: str, count: int, fields: Mapping[str, CellField]) -> bytes:
    root, body = _document("ImageData", image, extent)
    _add_attrs(body, image)
    arrays, offset = SubElement(SubElement(body, "Piece", Extent=extent), "CellData"), 0
    for name, each in fields.items():
        SubElement(arrays, "DataArray", _declared(name, each.dtype), format="appended", offset=str(offset))
        offset += _SIZE_BYTES + count * each.dtype.itemsize
    return _text(root).removesuffix(b"</VTKFile>") + b'<AppendedData encoding="raw">\n_'


def _listing(
    image: StepImage, whole: str, extents: Mapping[int, str], fields: Mapping[str, CellField]
) -> bytes:
    root, body = _document("PImageData", image, whole)
    body.set("GhostLevel", "0")
    arrays = SubElement(body, "PCellData")
    for name, each in fields.items():
        SubElement(arrays, "PDataArray", _declared(name, each.dtype))
    for rank, extent in extents.items():
        SubElement(body, "Piece", Extent=extent, Source=f"{rank}.vti")
    return _text(root) + b"\n"


def _text(root: Element) -> bytes:
    indent(root)
    return b'<?xml version="1.0"?>\n' + tostring(root, "unicode").encode()

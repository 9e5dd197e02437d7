"""Saves and loads a field as a `.npy` file. Each owner handles its own stretch of it, a slab at a time."""

import os
from collections.abc import Iterator
from contextlib import ExitStack

from ..context.agreement import agreeing
from ..geometry.arguments import require_writable
from ..geometry.slabs import Slab, slab_rounds
from .background import await_writes
from .disk import DataFile, naming, write_at
from .fields import Field, Turn, cells_per_slab, collected, exchange, turns
from .jobs import Job, Path, checked_path
from .npy import Draft, header_of
from .npy_headers import Header, header_bytes
from .stretches import Stretch
from .writing import write


def save(job: Job, field: Field, path: Path) -> None:
    job, path = _agreed(job, field, path)
    write(job, path, _NewFile(path, field), lambda draft: stretches(field._replace(order="C"), draft))


def load(job: Job, field: Field, path: Path) -> None:
    await_writes(path, to_its_folder=True)  # it may be an array of a state
    job, path = _agreed(job, field, path, fills=True)
    header = job.on_first(naming(path)(header_of), path, field.shape, field.dtype)
    read(job, field, job.on_first(os.path.realpath, path), header, path)


def _agreed(job: Job, field: Field, path: Path, fills: bool = False) -> tuple[Job, str]:
    with agreeing(job.comm, job.operation) as shown:
        path = checked_path(path)
        if fills:
            require_writable(field.subject, field.padded)
        shown.update(array=field.subject, section=str(field.selection), path=path)
    return job._replace(operation=f"{job.operation} of {field.subject}"), path


class _NewFile:
    _draft: Draft | None = None

    def __init__(self, path: str, field: Field) -> None:
        self._path, self._header = path, header_bytes(field.shape, field.dtype)

    def prepare(self) -> str:
        self._draft = Draft.create(self._path)
        return self._draft.path

    def commit(self) -> None:
        assert self._draft
        # The header comes last, so that what a killed job leaves behind cannot be taken for an array.
        write_at(self._draft.path, 0, self._header)
        self._draft.commit()

    def discard(self) -> None:
        if self._draft:
            self._draft.discard()


def stretches(field: Field, path: str) -> Iterator[Stretch]:
    """This rank's part of the file, after the header. Collective over the field's owners."""
    start, field = len(header_bytes(field.shape, field.dtype, field.order)), field.with_an_axis()
    for turn in collected(field, _rounds(field, field.order), field.order):
        yield Stretch(path, start + turn.mine.first * field.dtype.itemsize, turn.raw)


def read(job: Job, field: Field, path: str, header: Header, shown_path: str) -> None:
    """Fill the field from a file whose header has been checked. Collective."""
    field = field.with_an_axis()

    @naming(shown_path)
    def read_slab(turn: Turn) -> None:
        file.read(header.nbytes + turn.mine.first * field.dtype.itemsize, turn.raw)

    with ExitStack() as stack:
        file = job.on_all(naming(shown_path)(lambda: stack.enter_context(DataFile(path, os.O_RDONLY))))
        for turn in turns(field, _rounds(field, header.order), header.order):
            job.on_all(read_slab, turn)
            if header.swapped is not None:
                turn.cells[...] = turn.cells.view(header.swapped).copy(order="K")
            exchange("load", field, turn, outward=False)


def _rounds(field: Field, order: str) -> Iterator[list[Slab]]:
    return slab_rounds(field.shape, order, field.owners, cells_per_slab(field.dtype.itemsize))

"""Saves and loads arrays. Each node handles its own stretch of the file, a slab at a time."""

import os
from collections.abc import Callable, Hashable, Iterator
from contextlib import ExitStack
from math import prod
from typing import Any, NamedTuple, TypeVar

import numpy as np
from mpi4py import MPI
from numpy.typing import NDArray

from ..context.agreement import agreeing
from ..context.broadcast import broadcast_object
from ..context.context import Context
from ..geometry.layout import Layout
from ..geometry.slabs import Slab, plan_slabs, slab_rounds
from ..transfer.exchange import Label
from ..transfer.work import Work
from .npy import DataFile, Draft, header_of, naming
from .npy_headers import Header, header_bytes

SLAB_BYTES = 4 << 20

Path = str | bytes | os.PathLike[str] | os.PathLike[bytes]
T = TypeVar("T")


class Stored(NamedTuple):
    """What a file needs of a distributed array, on one of its nodes."""

    layout: Layout
    padded: NDArray[Any]
    identity: Hashable
    subject: str
    context: Context
    comm: MPI.Intracomm
    """A private one, of the array's nodes."""


def save(array: Stored, path: Path) -> None:
    job = _Job("save", array, path)
    text = header_bytes(array.layout.shape, array.padded.dtype)
    with ExitStack() as stack:

        def begin() -> Draft:
            draft = Draft.create(job.path)
            stack.callback(draft.discard)
            return draft

        draft = job.on_first(begin)
        file = job.open(stack, draft.path, writing=True)
        for turn in job.turns(Header("C", len(text))):
            job.exchange(turn, "C", outward=True)
            job.on_all(file.write, turn.offset, turn.raw)
        # The header comes last, so that what a killed job leaves behind cannot be taken for an array.
        job.on_first(file.write, 0, np.frombuffer(text, np.uint8))
        job.on_all(file.flush)
        job.on_first(draft.commit)


def load(array: Stored, path: Path) -> None:
    job = _Job("load", array, path)
    header = job.on_first(header_of, job.path, array.layout.shape, array.padded.dtype)
    with ExitStack() as stack:
        file = job.open(stack, job.on_first(os.path.realpath, job.path), writing=False)
        for turn in job.turns(header):
            job.on_all(file.read, turn.offset, turn.raw)
            if header.swapped is not None:
                turn.cells[...] = turn.cells.view(header.swapped).copy(order="K")
            job.exchange(turn, header.order, outward=False)


class _Turn(NamedTuple):
    """All the slabs of a round; and this node's own, if any, as cells and as the bytes at `offset`."""

    slabs: list[Slab]
    cells: NDArray[Any]
    raw: NDArray[np.uint8]
    offset: int


class _Job:
    """One save or load. Each of its steps succeeds on all nodes, or raises on all."""

    def __init__(self, operation: str, array: Stored, path: Path) -> None:
        self._operation, self._array = operation, array
        self._comm, self._context = array.comm, array.context
        with agreeing(self._comm, operation) as shown:
            if not isinstance(path, str | bytes | os.PathLike):
                raise TypeError(f"path={path!r}: pass a file name, as a str or a Path")
            self.path = os.fsdecode(path)
            shown.update(array=array.subject, path=self.path)

    def on_all(self, step: Callable[..., T], *arguments: object) -> T:
        with agreeing(self._comm, f"{self._operation} of {self._array.subject}"), naming(self.path):
            return step(*arguments)

    def on_first(self, step: Callable[..., T], *arguments: object) -> T:
        result = self.on_all(lambda: step(*arguments) if self._comm.rank == 0 else None)
        shared: T = broadcast_object(self._comm, result, 0, f"{self._operation} waiting for its first node")
        return shared

    def open(self, stack: ExitStack, path: str, writing: bool) -> DataFile:
        def open_here() -> DataFile:
            file = DataFile(path, writing)
            stack.callback(file.close)
            return file

        return self.on_all(open_here)

    def turns(self, header: Header) -> Iterator[_Turn]:
        layout, dtype = self._array.layout, self._array.padded.dtype
        most = max(1, min(SLAB_BYTES // dtype.itemsize, prod(layout.shape)))
        buffer = np.empty(most * dtype.itemsize, np.uint8)
        nothing = Slab(self._context.rank, 0, (range(0),) * layout.ndim)
        for slabs in slab_rounds(layout.shape, header.order, layout.grid, most):
            mine = next((slab for slab in slabs if slab.rank == nothing.rank), nothing)
            cells = np.ndarray(mine.shape, dtype, buffer, order="F" if header.order == "F" else "C")
            yield _Turn(slabs, cells, buffer[: cells.nbytes], header.nbytes + mine.first * dtype.itemsize)

    def exchange(self, turn: _Turn, order: str, outward: bool) -> None:
        array = self._array
        plan = plan_slabs(array.layout, turn.slabs, self._context.rank, order, outward)
        source, target = (array.padded, turn.cells) if outward else (turn.cells, array.padded)
        label = Label(self._operation, array.subject, ("file", array.identity), None)
        with Work(self._context, label, plan, [source], [target], disjoint=True).persistent() as request:
            request.Start()
            request.Wait()

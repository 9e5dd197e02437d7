"""The ranks of one call on files. Each of its steps succeeds on all of them, or raises on all."""

import os
import signal
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple, TypeVar, cast

from mpi4py import MPI

from ..context.agreement import agree, agreeing
from ..context.broadcast import broadcast_object
from ..context.context import Context
from ..geometry.grid import Ranks

Path = str | bytes | os.PathLike[str] | os.PathLike[bytes]
T = TypeVar("T")


def checked_path(path: object) -> str:
    if not isinstance(path, str | bytes | os.PathLike):
        raise TypeError(f"path={path!r}: pass a file name, as a str or a Path")
    return os.fsdecode(path)


class Job(NamedTuple):
    operation: str
    context: Context
    ranks: Ranks
    comm: MPI.Intracomm
    """A private one, of those ranks."""

    @property
    def is_first(self) -> bool:
        return self.comm.rank == 0

    def on_all(self, step: Callable[..., T], *arguments: object) -> T:
        with agreeing(self.comm, self.operation):
            return step(*arguments)

    def on_first(self, step: Callable[..., T], *arguments: object) -> T:
        return self.shared(cast(T, self.on_all(lambda: step(*arguments) if self.is_first else None)))

    def shared(self, value: T, root: int = 0) -> T:
        shared: T = broadcast_object(self.comm, value, root, f"{self.operation} waiting for its node {root}")
        return shared

    def for_each(self, items: Iterable[T], step: Callable[[T], object]) -> None:
        """The items come from exchanges, so a rank whose step fails must still take the rest."""
        failure = None
        for item in items:
            try:
                if failure is None:
                    step(item)
            except (OSError, MemoryError) as error:
                failure = error
        agree(self.comm, self.operation, {}, failure)


@contextmanager
def ctrl_c_held_back() -> Iterator[None]:
    """Until the end of the block, so that the ranks stay in step and can save again. A second one acts."""
    handler, caught = signal.getsignal(signal.SIGINT), list[Any]()
    if not callable(handler) or threading.current_thread() is not threading.main_thread():
        yield
        return

    def hold(*arguments: Any) -> None:
        caught.append(arguments)
        if len(caught) > 1:
            handler(*arguments)

    signal.signal(signal.SIGINT, hold)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        if len(caught) == 1:
            handler(*caught[0])

"""The stages of a write: the first rank prepares a draft, all ranks fill it, and the first commits it."""

from collections.abc import Callable, Iterable
from contextlib import closing
from functools import partial
from typing import Any, Protocol

from . import background
from .disk import naming
from .jobs import Job
from .stretches import Stretch, Writer


class Output(Protocol):
    """Only the first rank calls these."""

    def prepare(self) -> Any:
        """Returns what all ranks need to know to fill the draft."""

    def commit(self) -> None: ...

    def discard(self) -> None:
        """After a failure at any stage. It raises no OSError."""


def write(
    job: Job,
    path: str,
    output: Output,
    stretches: Callable[[Any], Iterable[Stretch]],
    async_id: int | None = None,
) -> None:
    """`stretches` takes what was prepared, and is collective. An `async_id`'s wait raises any OSError."""
    commit, discard = (naming(path)(output.commit), output.discard) if job.is_first else (_nothing, _nothing)
    queue = None if async_id is None else background.queue_of(job)
    try:
        draft = job.on_first(naming(path)(output.prepare))
        if queue is None or async_id is None:
            with closing(Writer(path)) as writer:
                job.for_each(stretches(draft), writer.write)
                job.on_all(writer.flush)
            job.on_all(commit)
        else:
            snapshot: list[Stretch] = []
            job.for_each(stretches(draft), lambda each: snapshot.append(each._replace(data=each.data.copy())))
            stages = partial(_write_out, path, snapshot), commit
            queue.start(async_id, job, path, stages, discard)
    except BaseException as error:
        discard()
        if async_id is None or not isinstance(error, OSError) or error.errno is None:  # a timeout has none
            raise
        background.fail_at_wait(async_id, path, error)


def _nothing() -> None:
    pass


def _write_out(path: str, snapshot: list[Stretch]) -> None:
    """It gives the memory back as it goes."""
    snapshot.reverse()
    try:
        with closing(Writer(path)) as writer:
            while snapshot:
                writer.write(snapshot.pop())
            writer.flush()
    finally:
        snapshot.clear()

"""Writes that go on while the program does. Threads work on the files, and the ranks agree after each stage.

With `THREAD_MULTIPLE` a thread makes those agreements too, so a rank in a plain MPI call holds nobody up.
Otherwise the program's own tests and waits make them.
"""

import os
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial

from mpi4py import MPI

from ..binding import _core
from ..compat.world import world
from ..context.agreement import comparison
from ..context.context import Context, duplicate
from ..geometry.grid import Ranks
from ..requests.async_ids import join_async
from ..requests.composite import Composite, Steps
from ..requests.generalized import Grequest
from ..requests.shutdown import Stage, at_shutdown, stay_until
from .jobs import Job, Path, checked_path
from .outcomes import Outcome, in_thread

SECONDS_BETWEEN_TESTS = 0.002

Action = Callable[[], object]
Course = Iterator[Outcome | MPI.Request]
"""Yields what it waits for."""


class BackgroundWrite(Grequest):
    """Its wait raises the write's own error, as the blocking call would."""

    def __init__(self, path: str, outcome: Outcome) -> None:
        self.path, self.outcome = path, outcome

    def free_fn(self) -> None:
        _unwaited.pop(self, None)
        if _latest.get(self.path) is self:
            del _latest[self.path]

    def _poll(self) -> bool:
        if is_over := self.outcome.is_over():
            self.outcome.raise_error()
        return is_over

    def _describe(self) -> str:
        return f"the background write of {self.path!r}"


_unwaited: dict[BackgroundWrite, None] = {}
_latest: dict[str, BackgroundWrite] = {}
"""Of those, by real path."""


def _join(async_id: int, path: str, outcome: Outcome) -> None:
    request = BackgroundWrite.Start(path=os.path.realpath(path), outcome=outcome)
    _latest[request.path] = request
    _unwaited[request] = None
    join_async(async_id, request)


def fail_at_wait(async_id: int, path: str, error: Exception) -> None:
    (outcome := Outcome()).end(error)
    _join(async_id, path, outcome)


def await_writes(path: Path, to_its_folder: bool = False) -> None:
    """Until no write to `path` is in flight. Its error is left to its own wait. Local."""
    if not _latest:
        return
    try:
        real = os.path.realpath(checked_path(path))
    except (TypeError, ValueError, OSError):  # a bad path is for the agreement, where all ranks raise
        return
    if (request := _latest.get(os.path.dirname(real) if to_its_folder else real)) is not None:
        _core.wait_until(request.outcome.is_over, str(request))


def _finish_all() -> None:
    for request in list(_unwaited):
        stay_until(request.outcome.is_over, str(request))
    for request in list(_unwaited):
        request.Wait()  # an error that nobody has seen fails the job


at_shutdown(Stage.DELIVER, _finish_all)


class WriteQueue:
    """The background writes of some ranks, which agree in the order of their starts.

    They need a communicator of their own, as that order has nothing to do with the program's other calls.
    """

    def __init__(self, job: Job) -> None:
        self._comm = job.context.own(duplicate(job.comm))
        self._last: list[Outcome] = []

    def start(self, async_id: int, job: Job, path: str, stages: Sequence[Action], discard: Action) -> None:
        course = self._course(job, self._last, stages, discard)
        if world.thread_level() == MPI.THREAD_MULTIPLE:
            outcome = in_thread(partial(_follow, course))
        else:
            outcome, subject = Outcome(), f"{job.operation} of {path!r}"
            Composite(_as_steps(course, outcome), subject, driven=True)._launch().Free()
        self._last = [outcome]
        _join(async_id, path, outcome)

    def _course(self, job: Job, earlier: list[Outcome], stages: Sequence[Action], discard: Action) -> Course:
        """It holds the `job`, whose context must keep the communicator."""
        try:
            for stage in stages:
                yield (done := in_thread(stage))
                yield from earlier
                yield from comparison(self._comm, job.operation, {}, done.error)  # type: ignore[misc]
        except Exception:
            yield in_thread(discard)
            yield self._comm.Ibarrier()
            raise


def queue_of(job: Job) -> WriteQueue:
    """Collective the first time."""
    queues = job.context.service(_queues)
    if job.ranks not in queues:
        queues[job.ranks] = WriteQueue(job)
    return queues[job.ranks]


def _queues(context: Context) -> dict[Ranks, WriteQueue]:
    return {}


def _follow(course: Course) -> None:
    for awaited in course:
        if isinstance(awaited, Outcome):
            awaited.wait()
        while isinstance(awaited, MPI.Request) and not awaited.Test():
            time.sleep(SECONDS_BETWEEN_TESTS)


def _as_steps(course: Course, outcome: Outcome) -> Steps[None]:
    try:
        for awaited in course:
            yield awaited.is_over if isinstance(awaited, Outcome) else awaited
    except Exception as error:
        outcome.end(error)
    except BaseException:
        outcome.end(RuntimeError("a signal broke a background write off half way; end the job"))
        raise
    else:
        outcome.end()

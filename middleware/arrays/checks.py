"""What MIDDLEWARE_CHECK=1 adds to an exchange, whether it is blocking, async or persistent."""

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial

from mpi4py import MPI

from ..context.comparisons import ComparedCall, Comparison
from ..requests.async_ids import join_async
from ..requests.composite import OwnWait, PersistentComposite, Steps
from ..requests.engine import engine
from ..requests.request import Prequest, Request
from ..transfer.exchange import Label
from ..transfer.holding import end_quietly, hold, resume, run
from ..transfer.work import Work
from .nodes import Nodes


class ArgumentCheck:
    """Compares a call among `nodes` with the next one that each of the others makes on the same arrays."""

    def __init__(self, nodes: Nodes, label: Label, arguments: Mapping[str, object]) -> None:
        self._comparer = nodes._context.comparer
        ranks = nodes._grid.ranks if nodes.is_member else ()
        self._call = ComparedCall(ranks, label.stream, label.operation, str(label), dict(arguments))

    def start(self) -> Comparison:
        return Comparison(self._comparer, self._call)


@contextmanager
def sharing_errors(
    node_sets: Sequence[Nodes], operation: str, stream: Hashable, blocking: bool
) -> Iterator[None]:
    """If this rank's arguments are bad, make the other nodes raise too, in the call that it cannot make.

    That call has an `ArgumentCheck` for each of the `node_sets`.
    """
    try:
        yield
    except (TypeError, ValueError) as error:
        for comparison in [
            Comparison(
                nodes._context.comparer,
                ComparedCall(nodes._grid.ranks, stream, operation, operation, {}, error),
            )
            for nodes in node_sets
            if nodes.is_member
        ]:
            (comparison.Wait if blocking else comparison.Free)()
        raise


class Checked(PersistentComposite):
    """`request`, with checks that begin at each start and raise at the wait. The `watched` work must not
    have its sources written meanwhile."""

    def __init__(
        self, request: Prequest, checks: Sequence[Callable[[], Request]], watched: Work | None = None
    ) -> None:
        self._exchange = request
        super().__init__(partial(_checking, request, checks, watched), request, request.free)

    def _describe(self) -> str:
        return str(next(iter(self._children()), self._exchange))


def _checking(
    request: Prequest, checks: Sequence[Callable[[], Request]], watched: Work | None
) -> Steps[None]:
    before = watched and watched.values_read()
    request.Start()
    try:
        yield from [check() for check in checks]
    except Exception:
        request._listen(end_quietly)  # it fails too, or never ends
        raise
    yield OwnWait([request])
    request.Wait()
    if watched and before != watched.values_read():
        raise RuntimeError(
            f"{request}: rank {engine.world_rank} wrote to a source cell before the wait; "
            "until then, write only to cells that fill no shadow, or to another array"
        )


def run_checked(work: Work, checks: Sequence[ArgumentCheck], async_id: int | None) -> None:
    if async_id is not None:
        (request := Checked(work.claim(), [check.start for check in checks], work)).Start()
        join_async(async_id, request)
    elif not resume(work):
        run_after([check.start() for check in checks], work.claim, work)


def run_after(checks: Sequence[Request], claim: Callable[[], Prequest], work: Work) -> None:
    """A blocking call that sends nothing unless its `checks`, which are under way, pass.

    An interrupt cannot wait for that: the values to send are the program's again as soon as it is raised.
    """
    try:
        for check in checks:
            check.Wait()
    except BaseException as error:
        if check._is_active and not isinstance(error, MPI.Exception):
            (request := Checked(claim(), [partial(lambda same: same, each) for each in checks])).Start()
            hold(request, work, error)
        raise
    run(claim(), work)

"""Makes the ranks of a collective call fail together, instead of one raising and the rest hanging."""

import pickle
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from hashlib import blake2b
from typing import Any, cast

import numpy as np
from mpi4py import MPI
from numpy.typing import NDArray

from ..binding import _core
from ..binding.replay import shortcut
from ..requests.composite import Steps
from ..requests.diagnosis import name_ranks
from ..requests.engine import engine
from ..requests.request import Request
from ..requests.settings import settings
from .interrupts import Offer, Turns, run_step, turns_of


def digest(value: object) -> int:
    """63 bits that are the same in every process for values with the same `repr`.

    That of a NumPy scalar or array depends on the print options, so `value` must hold none.
    """
    return int.from_bytes(blake2b(repr(value).encode(), digest_size=8).digest()) >> 1


def gathering(comm: MPI.Intracomm, value: object, ranks: Sequence[int] = ()) -> Steps[list[Any]]:
    """`comm.allgather`, as steps; or just the values of `ranks`. Collective over `comm`."""
    mine = np.frombuffer(pickle.dumps(value), np.uint8)
    sizes = np.empty(comm.size, np.int64)
    yield comm.Iallgather(np.array([mine.size], np.int64), sizes)
    joined = np.empty(sizes.sum(), np.uint8)
    yield comm.Iallgatherv(mine, (joined, sizes.tolist()))
    ends = np.cumsum(sizes)
    return [pickle.loads(joined[ends[k] - sizes[k] : ends[k]].data) for k in ranks or range(comm.size)]


def gather_objects(comm: MPI.Intracomm, value: object, description: str) -> list[Any]:
    """`comm.allgather`, in our wait loop. Collective over `comm`."""
    values: list[Any] = run_step(comm, description, gathering(comm, value), description)
    return values


def agreement(
    comm: MPI.Intracomm,
    operation: str,
    arguments: Mapping[str, object],
    error: Exception | None = None,
    vote: int = 0,
    tally: _core.Tally | None = None,
) -> Steps[int]:
    """Raise on every rank if one has an `error` or their `arguments` differ by `repr`.

    Returns the largest `vote`. Collective over `comm`; one small reduction when all is well.
    That may have begun already, as a `tally`.
    """
    shown, turns = show(operation, arguments), turns_of(comm)
    if settings().check and turns.announce:
        try:
            yield turns.announce(operation)
        except Exception:
            turns.begun -= 1  # some ranks may be in an exchange, and all must count the same calls
            raise
    if turns.start_tally:
        offer = Offer(int(vote), "max", signature=digest(shown), declines=error is not None)
        largest = yield from tallied(turns, tally or turns.tally(offer)[0], lambda: shown)
        if largest is not None:
            return int(largest)
    return (yield from comparison(comm, operation, shown, error, vote))


def tallied(turns: Turns, tally: _core.Tally, shown: Callable[[], dict[str, str]]) -> Steps[Any]:
    """The result of a started tally; or None on all ranks, if they are to go on with a `comparison`."""
    yield cast(Request, tally)
    flags = tally._flags
    result = None if flags & (_core.TALLY_DIFFERS | _core.TALLY_DECLINED) else tally._result()
    turns.put_back(tally)
    if result is None and flags & _core.TALLY_ASYNC:
        raise another_call(shown())
    return result


def comparison(
    comm: MPI.Intracomm, operation: str, shown: dict[str, str], error: Exception | None = None, vote: int = 0
) -> Steps[int]:
    """An `agreement` through MPI's collectives, which can also say what differs."""
    largest = ballot(shown, error is not None, vote)
    if comm.size > 1:
        yield comm.Iallreduce(MPI.IN_PLACE, largest, MPI.MAX)
    if largest[2]:
        errors = yield from gathering(comm, (engine.world_rank, portable(error)))
        if error is not None:
            raise error
        rank, first = next((rank, other) for rank, other in errors if other is not None)
        raise blame(first, operation, rank)
    if largest[0] != -largest[1]:
        raise difference(operation, (yield from gathering(comm, (engine.world_rank, shown))))
    return int(largest[3])


def agree(
    comm: MPI.Intracomm,
    operation: str,
    arguments: Mapping[str, object],
    error: Exception | None = None,
    vote: int = 0,
) -> int:
    """Wait for an `agreement`."""
    steps = agreement(comm, operation, arguments, error, vote, turns_of(comm).take_handed())
    return int(run_step(comm, (operation, arguments, repr(error)), steps, awaiting_all(comm, operation)))


@shortcut
def vote(turns: Turns, operation: str, arguments: Mapping[str, object], signature: int, value: int) -> int:
    """`agree`, with no Python if all is well. The `signature` is `digest(show(operation, arguments))`."""
    return agree(turns.comm, operation, arguments, vote=value)


def awaiting_all(comm: MPI.Intracomm, operation: str) -> str:
    return f"{operation} waiting for all of its {comm.size} ranks to call it"


def ballot(shown: dict[str, str], failed: bool = False, vote: int = 0) -> NDArray[np.int64]:
    """Reduced with MAX, its first two entries still cancel only if all ranks show the same."""
    mine = digest(shown)
    return np.array([mine, -mine, failed, vote], np.int64)


def show(operation: str, arguments: Mapping[str, object]) -> dict[str, str]:
    return {"operation": operation} | {name: repr(value) for name, value in arguments.items()}


@contextmanager
def agreeing(comm: MPI.Intracomm, operation: str) -> Iterator[dict[str, object]]:
    """`agree` on a block of local work: on its error, or on the arguments that it puts in the dict."""
    arguments: dict[str, object] = {}
    try:
        yield arguments
    except Exception as error:
        agree(comm, operation, {}, error)
        raise
    agree(comm, operation, arguments)


def portable(error: Exception | None) -> Exception | None:
    """The error if other ranks can rebuild it, else a plain one with its text."""
    if error is None or type(error).__module__.split(".")[0] in ("builtins", "middleware", "mpi4py"):
        return error
    return RuntimeError(f"{type(error).__name__}: {error}")


def blame(error: Exception, operation: str, rank: int) -> Exception:
    blamed = f"{operation} failed on rank {rank}"
    if type(error) in (TypeError, ValueError, IndexError, RuntimeError):
        return type(error)(f"{blamed}: {error}")
    error.add_note(blamed)
    return error


def difference(operation: str, calls: list[tuple[int, dict[str, str]]]) -> ValueError:
    for name in dict.fromkeys(name for _, shown in calls for name in shown):
        holders: dict[str, list[int]] = {}
        for rank, shown in calls:
            holders.setdefault(shown.get(name, "nothing"), []).append(rank)
        if len(holders) > 1:
            sides = "; ".join(f"{value} on {name_ranks(ranks)}" for value, ranks in holders.items())
            return ValueError(
                f"{operation}: ranks differ in {name}: {sides}. Make the same call on every rank"
            )
    return ValueError(f"{operation}: ranks differ in their arguments. Make the same call on every rank")


def another_call(shown: dict[str, str]) -> ValueError:
    """For a rank that knows that the calls differ, but not how."""
    ours = ", ".join(f"{name}={value}" for name, value in shown.items() if name != "operation")
    return ValueError(
        f"{shown['operation']}: some rank made another call than this one, which has {ours}. "
        "Make the same call on every rank; MIDDLEWARE_CHECK=1 names the argument that differs"
    )

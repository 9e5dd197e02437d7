"""gmove: NumPy's assignment between sections of distributed and local arrays."""

from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any

from ..binding import _core
from ..binding.replay import shortcut
from ..requests.async_ids import checked_async_id, join_async
from ..requests.request import Prequest
from ..requests.settings import settings
from ..transfer.holding import resume
from ..transfer.work import Work
from .assignment import Assignment, assignment_of, kept_work, local_values, parties, shares_among
from .checks import ArgumentCheck, Checked, run_after, sharing_errors
from .onesided_gmove import OneSidedMove, one_sided_parties
from .sections import Subscriptable


@shortcut
def gmove(target: Any, source: Any, async_id: int | None = None, *, mode: str | None = None) -> None:
    """`target[...] = source` as in NumPy, between any distributions and nodes.

    Shadows are neither read nor written.

    Collective over the nodes of both sides; with an ndarray as the target, over all executing nodes. With a
    `mode` it is collective over the executing nodes.

    Parameters
    ----------
    target : Array, section or ndarray
        An `Array`, a section such as `u[::2, 3]`, or an ndarray that each rank has.
    source : Array, section, ndarray or scalar
        The same, or a scalar. It is broadcast, and cast by NumPy's `same_kind` rule or between any integers,
        but never from bytes to str.
    async_id : int, optional
        With one, the call returns at once, and both sides are off limits until `wait_async`.
    mode : str, optional
        Lets the owners of the source ("in") or the target ("out") lie outside the executing nodes, if the
        array was exposed: see `Array.expose`.

    Examples
    --------
    >>> a, b = mw.zeros(4, int), mw.zeros(mw.Template(4, ["cyclic"]), int)
    >>> mw.gmove(a, np.arange(4))
    >>> mw.gmove(b, a[::-1])
    >>> b.gather(root=None)
    array([3, 2, 1, 0])
    """
    if async_id is not None:
        async_id = checked_async_id(async_id)
    if mode is None and not settings().check:
        work = _work_of(target, source)
        return work() if async_id is None else work.start(async_id)
    assignment, work, claim = _prepare(target, source, mode, async_id is None)
    checks = _checks("gmove", assignment, mode)
    if async_id is not None:
        started = [check.start() for check in checks]
        (request := claim()).Start()
        join_async(async_id, *started, request)
    elif not resume(work):
        run_after([check.start() for check in checks], claim, work)


def gmove_init(target: Any, source: Any, *, mode: str | None = None) -> Prequest:
    """A persistent request that does `gmove(target, source)` at each `Start`, with the values they have then.

    Collective over the same nodes as `gmove`, as is each `Start`.

    Parameters
    ----------
    target, source : Array, section or ndarray
        The two sides, as in `gmove`.
    mode : str, optional
        "in" or "out", as in `gmove`.

    Returns
    -------
    Prequest
        An inactive request.

    Examples
    --------
    >>> rows, columns = mw.zeros((8, 8)), mw.zeros(mw.Template((8, 8), ["*", "block"]))
    >>> with mw.gmove_init(columns, rows) as move:
    ...     move.Start()
    ...     move.Wait()
    True
    """
    assignment, work, claim = _prepare(target, source, mode, blocking=True)
    for check in _checks("gmove" if mode else "gmove_init", assignment, mode):
        check.start().Wait()
    if mode:
        return claim()
    checks = [check.start for check in _checks("gmove", assignment, mode)]
    return Checked(work.persistent(), checks) if checks else work.persistent()


def _prepare(
    target: object, source: object, mode: str | None, blocking: bool
) -> tuple[Assignment, Work, Callable[[], Prequest]]:
    """The last gives an inactive request. In check mode, all parties raise if one has bad arguments."""
    nodes = parties("gmove", target, source) if mode is None else one_sided_parties(mode, target, source)
    stream = tuple(share.identity for share in shares_among(target, source))
    with sharing_errors([nodes], "gmove", stream, blocking) if settings().check else nullcontext():
        assignment = assignment_of("gmove", nodes, target, source)
        work = assignment.work()
        if mode is None:
            return assignment, work, work.claim
        move = OneSidedMove(assignment, work.binding.plan, mode)
    return assignment, work, lambda: move


def _checks(name: str, assignment: Assignment, mode: str | None) -> list[ArgumentCheck]:
    label, arguments = (
        assignment.label._replace(operation=name),
        assignment.arguments | ({"mode": mode} if mode else {}),
    )
    return [ArgumentCheck(assignment.nodes, label, arguments)] if settings().check else []


def _work_of(target: Any, source: Any) -> Work:
    """A repeated call finds its whole work in the cache, where the shortcut looks first."""
    nodes = parties("gmove", target, source)
    if isinstance(target, Subscriptable) and not isinstance(source, Subscriptable):
        source = local_values("source", source, target._share.padded.dtype)
    if (key := _core.gmove_key(target, source)) is None:
        return assignment_of("gmove", nodes, target, source).work()
    slot = (
        0 if not isinstance(source, Subscriptable) else 1 if not isinstance(target, Subscriptable) else None
    )
    make = partial(assignment_of, "gmove", nodes, target, source)
    return kept_work(key, make, shares_among(target, source), slot, source if slot == 0 else target)

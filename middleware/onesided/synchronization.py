"""Orders one-sided accesses: what a node did before it notifies another is seen there after the wait."""

import threading
from collections.abc import Iterable
from dataclasses import dataclass
from weakref import WeakKeyDictionary

from ..arrays.nodes import Nodes
from ..arrays.tasks import Target, executing, nodes_of
from ..binding import _core
from ..collectives.calls import meet
from ..context.context import Context
from ..context.interrupts import Turns
from ..context.peer import Kind
from ..context.window_pool import sync_windows
from ..geometry.arguments import integer, position
from ..requests.composite import Composite, Steps, each_of
from ..requests.diagnosis import name_ranks
from ..requests.lifetime import require_mpi

_LARGEST_TAG = 2**63 - 1


def sync_memory() -> None:
    """Refresh this image's view of its memory, and serve pending accesses. Local.

    Examples
    --------
    >>> for step in range(3):  # a long computation
    ...     mw.sync_memory()
    """
    require_mpi("sync_memory")
    _core.progress()
    _core.give_way()
    sync_windows()


def sync_all(on: Target | None = None) -> None:
    """A barrier, after which every image sees what all wrote before it.

    Collective over `on`.

    Parameters
    ----------
    on : Nodes, Template or template section, optional
        The nodes that meet: by default, the executing nodes.

    Examples
    --------
    >>> a = mw.Coarray(dtype=int)
    >>> a.local = 7
    >>> mw.sync_all()
    >>> int(a[0][...])
    7
    """
    require_mpi("sync_all")
    sync_windows()
    meet("sync_all", on, None)
    sync_windows()


def sync_images(images: int | Iterable[int] | Target, on: Target | None = None) -> None:
    """Synchronise with each of `images`: our k-th call that names an image pairs with its k-th that names us.

    Collective over each such pair.

    Parameters
    ----------
    images : int, iterable of int, Nodes or template section
        The images to meet, each named once.
    on : Nodes, Template or template section, optional
        The nodes that images are numbered among: by default, the executing nodes.

    Examples
    --------
    >>> nodes = mw.Nodes()
    >>> mw.sync_images({(nodes.rank - 1) % nodes.size, (nodes.rank + 1) % nodes.size})
    """
    nodes, ranks = _resolve("sync_images", "images", images, on)
    if len(set(ranks)) < len(ranks):
        raise ValueError(f"images={images!r} names an image twice")
    channel, awaited = nodes._context.channel, _Awaited(set(ranks))

    def all_came() -> bool:
        while came := channel.take(Kind.SYNC, awaited.ranks):
            awaited.ranks.remove(came.sender)
        return not awaited.ranks

    def steps() -> Steps[None]:
        for rank in ranks:
            channel.send(rank, Kind.SYNC)
        yield all_came

    sync_windows()
    turns = nodes._context.service(_turns_by_thread).setdefault(threading.current_thread(), Turns())
    turns.check_peers = lambda _, subject: channel.require_present(awaited.ranks, subject)
    turns.run(sorted(ranks), steps(), awaited)
    sync_windows()


def _turns_by_thread(context: Context) -> WeakKeyDictionary[threading.Thread, Turns]:
    return WeakKeyDictionary()


@dataclass
class _Awaited:
    ranks: set[int]

    def __str__(self) -> str:
        return f"sync_images waiting for {name_ranks(self.ranks)}"


def post(node: int | Target, tag: int = 0, on: Target | None = None) -> None:
    """Notify a node, without waiting. Posts accumulate until `wait` consumes them. Local.

    Parameters
    ----------
    node : int, Nodes or template section
        The one node to notify.
    tag : int
        A label for `wait` to match, from 0 to 2**63 - 1.
    on : Nodes, Template or template section, optional
        The nodes that `node` is numbered among: by default, the executing nodes.

    Examples
    --------
    >>> nodes = mw.Nodes()
    >>> mw.post((nodes.rank + 1) % nodes.size, tag=7)
    >>> sender, tag = mw.wait(tag=7)
    """
    nodes, rank = _one_rank("post", node, on)
    tag = _checked_tag(tag)
    sync_windows()
    nodes._context.channel.send(rank, Kind.POST, tag)


def wait(
    node: int | Target | None = None, tag: int | None = None, on: Target | None = None
) -> tuple[int | None, int]:
    """Wait for the oldest `post` that matches, and consume it. Local.

    Parameters
    ----------
    node : int, Nodes or template section, optional
        The one node that it must come from. None matches any.
    tag : int, optional
        The tag that it must have. None matches any.
    on : Nodes, Template or template section, optional
        The nodes that numbers count among: by default, the executing nodes.

    Returns
    -------
    node : int or None
        The sender's number, or None if it is not among `on`.
    tag : int
        The post's tag.

    Examples
    --------
    >>> nodes = mw.Nodes()
    >>> left, right = (nodes.rank - 1) % nodes.size, (nodes.rank + 1) % nodes.size
    >>> mw.post(right, tag=7)
    >>> mw.wait(left) == (left, 7)
    True
    """
    senders: tuple[int] | None = None
    if node is None:
        nodes, whom = _resolve("wait", "node", (), on)[0], "any rank"
    else:
        nodes, rank = _one_rank("wait", node, on)
        senders, whom = (rank,), f"rank {rank}"
    tag = None if tag is None else _checked_tag(tag)
    channel = nodes._context.channel
    subject = f"wait for a post{'' if tag is None else f' with tag {tag}'} waiting for {whom}"
    # The request stands for the wait in its checks only, so that an interrupted wait takes no post.
    awaited = Composite(
        each_of([]), subject, check_peers=lambda: channel.require_present(senders or (), subject)
    )
    sender, (found,), _ = channel.wait_for(Kind.POST, senders, tag, awaited)
    sync_windows()
    ranks = nodes._grid.ranks
    return ranks.index(sender) if sender in ranks else None, found


def _resolve(operation: str, name: str, named: object, on: Target | None) -> tuple[Nodes, list[int]]:
    """The nodes that numbers count in, and the ranks of their communicator that are `named`."""
    require_mpi(operation)
    if isinstance(named, Target):
        # Not `Nodes()`, which may be the first use of COMM_WORLD, and so wait for all of its ranks.
        given = nodes_of(named)
        nodes = executing(given) if on is None else nodes_of(on)
        return nodes if given._context is nodes._context else given, list(given._grid.ranks)
    nodes = Nodes() if on is None else nodes_of(on)
    numbers = named if isinstance(named, Iterable) else [named]
    return nodes, [nodes._grid.ranks[position(name, number, nodes.size)] for number in numbers]


def _one_rank(operation: str, node: object, on: Target | None) -> tuple[Nodes, int]:
    nodes, ranks = _resolve(operation, "node", node, on)
    if len(ranks) != 1:
        raise ValueError(f"{operation}: node={node!r} names {len(ranks)} nodes; pass exactly one")
    return nodes, ranks[0]


def _checked_tag(tag: object) -> int:
    number = integer("tag", tag, 0)
    if number > _LARGEST_TAG:
        raise ValueError(f"tag must be below 2**63, not {number}")
    return number

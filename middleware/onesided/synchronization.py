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
    """Refresh this image's view of its memory, and serve pending accesses. Local."""
    require_mpi("sync_memory")
    _core.progress()
    _core.give_way()
    sync_windows()


def sync_all(on: Target | None = None) -> None:
    """A barrier, after which every image sees what all wrote before it.

    Collective over `on`: nodes or a template section, and by default the executing nodes.
    """
    require_mpi("sync_all")
    sync_windows()
    meet("sync_all", on, None)
    sync_windows()


def sync_images(images: int | Iterable[int] | Target, on: Target | None = None) -> None:
    """Synchronise with each of `images`: our k-th call that names an image pairs with its k-th that names us.

    Images are numbered among `on`, by default the executing nodes. Collective over each such pair.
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
    """Notify a node, numbered among `on` (by default the executing nodes), without waiting. Local."""
    nodes, rank = _one_rank("post", node, on)
    tag = _checked_tag(tag)
    sync_windows()
    nodes._context.channel.send(rank, Kind.POST, tag)


def wait(
    node: int | Target | None = None, tag: int | None = None, on: Target | None = None
) -> tuple[int | None, int]:
    """Consume one `post` from `node` with `tag`, and return its node and tag. None matches any.

    Nodes are numbered among `on`, by default the executing nodes; any other is returned as None. Local.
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

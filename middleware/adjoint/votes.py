"""The agreement with which a collective call on a tape or a tangent begins."""

from collections.abc import Callable, Hashable, Mapping
from functools import lru_cache, partial

from ..context.agreement import agree, digest, show, vote
from ..context.context import Context
from ..context.interrupts import Turns, turns_of
from ..transfer.hosts import Host
from ..transfer.teams import form_voters


class Votes:
    """A service of the context. Local to make."""

    def __init__(self, context: Context) -> None:
        self.turns = turns_of(context.channel.comm)
        form_voters(context, context.existing_service(Host))

    def prepared(self, operation: str, arguments: Mapping[str, Hashable]) -> Callable[[int], int]:
        """Takes this rank's vote, and gives the largest. Each call is collective."""
        return partial(vote, self.turns, operation, arguments, _signature(operation, *arguments.items()))


def largest_vote(
    turns: Turns,
    operation: str,
    arguments: Mapping[str, Hashable],
    error: Exception | None = None,
    value: int = 0,
) -> int:
    """`agreement.agree` among the ranks of `turns`, by its shortcut."""
    if error is not None:
        return agree(turns.comm, operation, arguments, error)
    return vote(turns, operation, arguments, _signature(operation, *arguments.items()), value)


@lru_cache(256)
def _signature(operation: str, *arguments: tuple[str, Hashable]) -> int:
    return digest(show(operation, dict(arguments)))

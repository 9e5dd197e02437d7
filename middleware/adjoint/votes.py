"""The agreement with which a collective call on a tape or a tangent begins."""

from collections.abc import Callable, Mapping
from functools import partial

from ..context.agreement import agree, digest, show, vote
from ..context.context import Context
from ..context.interrupts import turns_of
from ..context.journal import once
from ..transfer.hosts import Host
from ..transfer.teams import form_voters


class Votes:
    """A service of the context. Local to make."""

    def __init__(self, context: Context) -> None:
        self._turns = turns_of(context.channel.comm)
        form_voters(context, context.existing_service(Host))

    def prepared(self, operation: str, arguments: Mapping[str, object]) -> Callable[[bool], int]:
        """Takes this rank's vote, and says whether any rank has voted True. Each call is collective."""
        return partial(vote, self._turns, operation, arguments, digest(show(operation, arguments)))

    def agree(
        self,
        operation: str,
        arguments: Mapping[str, object],
        error: Exception | None = None,
        vote: bool = False,
    ) -> bool:
        """`agreement.agree`, as a stage."""
        if error is None:
            return bool(once(self.prepared(operation, arguments), vote))
        return bool(once(agree, self._turns.comm, operation, arguments, error))

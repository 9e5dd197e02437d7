"""The agreement with which a collective call on a tape or a tangent begins.

Every `reverse` needs one, and a reduction takes far longer than reversing a short tape. So a few ranks
first send each other one word by persistent requests, and make the reduction only if the words differ.
"""

from array import array
from collections.abc import Mapping
from typing import Any

from mpi4py import MPI

from ..binding import _core
from ..compat.handles import address_of
from ..context.agreement import agree, digest
from ..context.context import Context
from ..context.journal import once
from ..context.tags import VOTE_TAG
from ..requests.failures import clarified
from ..requests.request import Prequest
from ..requests.settings import settings
from ..requests.shutdown import on_drop

MOST_RANKS_BY_MESSAGE = 8
_FAILED = 0


class Votes:
    """A service of the context. Local to make."""

    def __init__(self, context: Context) -> None:
        self._comm, self._rank = context.channel.comm, context.rank
        self._by_message = context.size <= MOST_RANKS_BY_MESSAGE and not settings().check
        self._words = array("Q", [_FAILED] * context.size if self._by_message else [])
        self._interrupted = False
        self._outcome: BaseException | bool | None = None
        peers = [peer for peer in range(len(self._words)) if peer != self._rank]
        cells = [memoryview(self._words)[rank : rank + 1] for rank in range(len(self._words))]
        check = context.channel.require_present
        self._requests = [_Word(self._comm.Send_init, cells[self._rank], peer, check) for peer in peers]
        self._requests += [_Word(self._comm.Recv_init, cells[peer], peer, check) for peer in peers]

    def agree(
        self,
        operation: str,
        arguments: Mapping[str, object],
        error: Exception | None = None,
        vote: bool = False,
        signature: int | None = None,
    ) -> bool:
        """`agreement.agree`, as stages. A frequent caller passes the `signature` that it has kept."""
        if self._by_message:
            if signature is None:
                signature = digest((operation, arguments))
            if once(self._is_unanimous, operation, 2 * signature + vote if error is None else _FAILED):
                return vote
        return bool(once(agree, self._comm, operation, arguments, error, vote))

    def all_decline(self, operation: str, signature: int) -> bool:
        """The first stage of a vote of False, with no journal. Unless it succeeds, `agree` must follow."""
        if self._by_message:
            try:
                if not self._requests or self._is_unanimous(operation, 2 * signature):
                    return True
                self._outcome = False
            except MPI.Exception:
                raise
            except BaseException as error:
                self._outcome = error
        return False

    def _is_unanimous(self, operation: str, word: int) -> bool:
        if self._outcome is not None:
            outcome, self._outcome = self._outcome, None
            if isinstance(outcome, BaseException):
                raise outcome
            return outcome
        words = self._words
        if not self._interrupted:
            words[self._rank], self._interrupted = word, True
            _core.start_all(self._requests)
        try:
            self._wait(operation)
        except MPI.Exception:
            self._by_message = False  # Open MPI frees a persistent request that fails
            raise
        return word != _FAILED and words.count(word) == len(words)

    def _wait(self, operation: str) -> None:
        """For all at once, so that a rank that has died is noticed even behind one that has given up."""
        if left := _core.wait_all(operation, self._requests, None, False):
            errors = (each._error if isinstance(each, _Word) else each for each in left)
            error = next(filter(None, errors))
            raise clarified(error, operation) if isinstance(error, MPI.Exception) else error
        self._interrupted = False


class _Word(_core.Native, Prequest):
    def __init__(self, init: Any, cell: memoryview, peer: int, require_present: Any) -> None:
        self._require_present = require_present
        native, self._peer = init([cell, MPI.BYTE], peer, VOTE_TAG), peer
        on_drop(self, native.free)
        self._attach(native.Start, native.Test, None, (address_of(native), 0))
        self._open(persistent=True, driven=False)

    def _check_peers(self) -> None:
        if not self._advance():
            self._require_present([self._peer], self)

    def _describe(self) -> str:
        return f"waiting for rank {self._peer} to make the same collective call"

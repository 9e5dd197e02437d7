"""The communicator on which adjoints and collectives with derivatives travel, and its tags."""

from typing import Any

from mpi4py import MPI

from ..context.context import Context, duplicate

FIRST_ADJOINT_TAG = 4
MANIFEST_TAG, PRODUCT_TAG, VOTE_TAG, LABELLED_TAG = range(FIRST_ADJOINT_TAG)


def private_comm(context: Context) -> MPI.Intracomm:
    """A service of the context. Collective."""
    return context.own(duplicate(context.comm))


class AdjointNumbers:
    """A service of the context: numbers for the adjoints that this rank awaits. Local.

    None is used twice, so a reverse never takes an adjoint of another that encloses it, or that failed.
    An adjoint has a tag of its own while there is one to spare, and else carries its number as a label.
    """

    def __init__(self, context: Context) -> None:
        self._tags = context.tag_ub + 1 - FIRST_ADJOINT_TAG
        self.first_unused = 0
        self.unfinished_reverses = 0
        """Those under way, and those that failed, whose adjoints may arrive at any time."""
        self._first_in_use = 0
        self.labelled: dict[tuple[int, int], Any] = {}
        """Adjoints that came while another was awaited, by peer and number."""

    def first_untagged(self) -> int:
        """The first number whose tag may still be another's, for a reverse that is about to begin."""
        if not self.unfinished_reverses:
            self._first_in_use = self.first_unused
        return self._first_in_use + self._tags

    def tag(self, number: int) -> int:
        return FIRST_ADJOINT_TAG + number % self._tags

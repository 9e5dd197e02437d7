"""The communicator on which adjoints and collectives with derivatives travel, and its tags."""

from mpi4py import MPI

from ..runtime.context import Context, duplicate

FIRST_ADJOINT_TAG = 3
MANIFEST_TAG, PRODUCT_TAG, VOTE_TAG = range(FIRST_ADJOINT_TAG)


def private_comm(context: Context) -> MPI.Intracomm:
    """A service of the context. Collective."""
    return context.own(duplicate(context.comm))


class AdjointNumbers:
    """A service of the context: numbers for the adjoints that this rank awaits. Local.

    None is used twice, so a reverse never takes an adjoint of another that encloses it, or that failed.
    """

    def __init__(self, context: Context) -> None:
        self._tags = context.tag_ub + 1 - FIRST_ADJOINT_TAG
        self.first_unused = 0

    def tag(self, number: int) -> int:
        return FIRST_ADJOINT_TAG + number % self._tags

"""The numbers and tags of adjoints."""

from mpi4py import MPI

from ..context.context import Context
from ..context.tags import tag_ranges


def private_comm(context: Context) -> MPI.Intracomm:
    """A service of the context: the communicator of derivatives."""
    return context.channel.comm


class AdjointNumbers:
    """A service of the context: numbers for the adjoints that this rank awaits. Local.

    None is used twice, so a reverse never takes an adjoint of another that encloses it, or that failed.
    An adjoint has a tag of its own while there is one to spare, and else carries its number as a label.
    """

    def __init__(self, context: Context) -> None:
        self._tags = tag_ranges(context.tag_ub).adjoints
        self.first_unused = 0
        self.unfinished_reverses = 0
        """Those under way, and those that failed, whose adjoints may arrive at any time."""
        self._first_in_use = 0

    def first_untagged(self) -> int:
        """The first number whose tag may still be another's, for a reverse that is about to begin."""
        if not self.unfinished_reverses:
            self._first_in_use = self.first_unused
        return self._first_in_use + len(self._tags)

    def tag(self, number: int) -> int:
        return self._tags[number % len(self._tags)]

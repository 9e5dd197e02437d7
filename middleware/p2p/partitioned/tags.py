"""The tags of one rank's data messages to another."""

from mpi4py import MPI

from ...requests.errors import Error
from .wire import NOTE_TAG


class Tags:
    def __init__(self, upper_bound: int) -> None:
        self._upper_bound = upper_bound
        self._highest = NOTE_TAG
        self._returned: list[int] = []

    @property
    def in_use(self) -> int:
        return self._highest - len(self._returned)

    @property
    def left(self) -> int:
        return self._upper_bound - self.in_use

    def on_offer(self, wanted: int) -> int:
        """Up to `wanted`. Half of all tags are kept for requests that then get one each."""
        if not self.left:
            raise Error(
                MPI.ERR_TAG,
                f"Psend_init: all {self._upper_bound} tags to that rank belong to live partitioned requests; "
                "free some, on both ranks",
            )
        return max(1, min(wanted, self.left - self._upper_bound // 2))

    def take(self) -> int:
        if self._returned:
            return self._returned.pop()
        self._highest += 1
        return self._highest

    def give_back(self, tags: tuple[int, ...]) -> None:
        self._returned += tags

"""A request for several nonblocking MPI calls at once."""

from collections.abc import Callable

from mpi4py import MPI

from .agreement import another_call, ballot
from .failures import clarified
from .request import Request

# MPI may never end collective calls that do not match, nor let go of their buffers.
_unmatched: list["NativeCalls"] = []


class Vote:
    """Compares a call across `comm` with no wait at its start. Collective, just before that call."""

    def __init__(self, comm: MPI.Intracomm, shown: dict[str, str]) -> None:
        self.shown, self._largest = shown, ballot(shown)
        self.native = comm.Iallreduce(MPI.IN_PLACE, self._largest, MPI.MAX)

    def is_unanimous(self) -> bool:
        return bool(self._largest[0] == -self._largest[1])


class NativeCalls(Request):
    """Calls that are under way, with what to do at the wait. The `str` of `subject` says what they await.

    `buffers` live until the calls end, even if a wait does not: mpi4py's reductions keep none.
    """

    def __init__(
        self,
        natives: list[MPI.Request],
        subject: object,
        finish: Callable[[], object] = lambda: None,
        buffers: object = None,
        vote: Vote | None = None,
    ) -> None:
        self._natives, self._subject, self._at_wait, self._buffers = natives, subject, finish, buffers
        self._vote = vote
        self._open(persistent=False, driven=False)
        self._start()

    def _poll(self) -> bool:
        try:
            if self._vote and not self._is_carried(self._vote):
                return False
            return all(map(MPI.Request.Test, self._natives))  # Testall would hide the class of an error
        except MPI.Exception as error:
            raise clarified(error, self._subject) from None

    def _is_carried(self, vote: Vote) -> bool:
        if not vote.native.Test():
            return False
        if not vote.is_unanimous():
            _unmatched.append(self)
            raise another_call(vote.shown)
        return True

    def _finish(self) -> None:
        self._at_wait()

    def _describe(self) -> str:
        return str(self._subject)

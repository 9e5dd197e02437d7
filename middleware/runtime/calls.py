"""A request for several nonblocking MPI calls at once."""

from collections.abc import Callable

from mpi4py import MPI

from .failures import clarified
from .request import Request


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
    ) -> None:
        self._natives, self._subject, self._at_wait, self._buffers = natives, subject, finish, buffers
        self._open(persistent=False, driven=False)
        self._start()

    def _poll(self) -> bool:
        try:
            return all(map(MPI.Request.Test, self._natives))  # Testall would hide the class of an error
        except MPI.Exception as error:
            raise clarified(error, self._subject) from None

    def _finish(self) -> None:
        self._at_wait()

    def _describe(self) -> str:
        return str(self._subject)

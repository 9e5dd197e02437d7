"""Failed ranks, on an MPI that survives them (ULFM). Only a wait that stands still comes here."""

from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import cache

from mpi4py import MPI

from ..binding import _core
from ..compat.world import free
from .engine import engine
from .errors import Error

# Where the MPI lacks these error classes, mpi4py makes them all one.
SURVIVABLE = MPI.ERR_PROC_FAILED != MPI.ERR_REVOKED


class Lifeline:
    """Ties our private channels to a communicator of the user's, so that its `Revoke` reaches them."""

    def __init__(self, user_comm: MPI.Comm) -> None:
        self._user_comm: MPI.Comm | None = MPI.Comm(user_comm)
        self._revokers: list[Callable[[], object]] = []
        self._was_revoked = False
        if SURVIVABLE:
            engine.lifelines.append(self)
            user_comm.Set_attr(_keyval(), self)

    def tie(self, revoke: Callable[[], object]) -> None:
        """Call `revoke` once the user's communicator is seen to be revoked."""
        self._revokers.append(revoke)

    def is_revoked(self) -> bool:
        if not self._was_revoked and self._user_comm and self._user_comm.Is_revoked():
            self._was_revoked = True
            for revoke in self._revokers:
                revoke()
        return self._was_revoked


@cache
def _keyval() -> int:
    """A `delete_fn` is unsafe on MPICH, but mpi4py offers no ULFM there."""
    return MPI.Comm.Create_keyval(delete_fn=lambda _, __, lifeline: _unwatch(lifeline))


def _unwatch(lifeline: Lifeline) -> None:
    engine.lifelines.remove(lifeline)
    if not _core.engine.closed:
        lifeline.is_revoked()
    lifeline._user_comm = None


def pass_on_revocations() -> None:
    for lifeline in list(engine.lifelines):
        lifeline.is_revoked()


def revoke(comms: Iterable[MPI.Comm]) -> None:
    for comm in comms:
        with suppress(MPI.Exception):
            if comm and not comm.Is_revoked():
                comm.Revoke()


def failed_ranks(comm: MPI.Intracomm) -> list[int]:
    failed, everyone = comm.Get_failed(), comm.Get_group()
    try:
        return failed.Translate_ranks(None, everyone) if failed.size else []
    finally:
        free(failed)
        free(everyone)


def any_rank_has_failed() -> bool:
    has_world = MPI.Is_initialized() and not MPI.Is_finalized()
    return SURVIVABLE and has_world and bool(failed_ranks(MPI.COMM_WORLD))


def clarified(error: MPI.Exception, subject: object) -> MPI.Exception:
    """Open MPI's nonblocking collectives may report a failure or a revocation as `ERR_OTHER`."""
    if SURVIVABLE and error.Get_error_class() == MPI.ERR_OTHER:
        if any_rank_has_failed():
            return Error(MPI.ERR_PROC_FAILED, f"{subject}: a rank failed")
        if any(lifeline.is_revoked() for lifeline in list(engine.lifelines)):
            return Error(MPI.ERR_REVOKED, f"{subject}: the communicator was revoked")
    return error


def is_pending(error: BaseException | None) -> bool:
    """Whether `error` leaves its request active: a wildcard receive may yet hear from a live rank."""
    return (
        SURVIVABLE
        and isinstance(error, MPI.Exception)
        and error.Get_error_class() == MPI.ERR_PROC_FAILED_PENDING
    )

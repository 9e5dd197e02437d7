"""Filling in `MPI.Status` objects."""

from typing import Any

from mpi4py import MPI

_EMPTY = MPI.Status().tomemory()


def clear_status(status: MPI.Status) -> None:
    """Make it the standard's empty status."""
    status.tomemory()[:] = _EMPTY


def copy_status(source: MPI.Status, target: MPI.Status) -> None:
    target.tomemory()[:] = source.tomemory()


def check_status(status: object) -> None:
    if status is not None and not isinstance(status, MPI.Status):
        raise TypeError(f"status={status!r}: pass an MPI.Status() or None")


def check_statuses(statuses: Any) -> None:
    if statuses is None:
        return
    if not isinstance(statuses, list | tuple):
        raise TypeError(f"statuses={statuses!r}: pass a list, which may be empty, or None")
    for k, status in enumerate(statuses):
        if not isinstance(status, MPI.Status):
            raise TypeError(f"statuses[{k}]={status!r}: pass an MPI.Status(), or an empty list")


def deliver_statuses(filled: list[MPI.Status], statuses: Any) -> None:
    """Copy into the user's statuses. As in mpi4py, a list that is too short grows."""
    for source, target in zip(filled, statuses, strict=False):
        copy_status(source, target)
    if isinstance(statuses, list):
        statuses += filled[len(statuses) :]

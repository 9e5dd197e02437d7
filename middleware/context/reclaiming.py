"""MPI has only so many communicators and windows: takes back our unused ones, and names the limit."""

import gc
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import TypeVar

from mpi4py import MPI

from ..compat.vendor import means_no_communicator_left
from ..requests.engine import engine
from ..requests.errors import Error
from .channel import free_retired_channels
from .window_pool import free_dropped_windows

T = TypeVar("T")

# Leaving a channel takes a few steps to say goodbye, and then one for each round of its meeting.
_RETRIES = 3


class LimitError(Error):
    """MPI has no communicator left. All ranks of the call learn that together."""


@contextmanager
def naming_the_limit() -> Iterator[None]:
    try:
        yield
    except MPI.Exception as error:
        if not means_no_communicator_left(error):
            raise
        raise LimitError(
            MPI.ERR_OTHER,
            "a rank has reached MPI's limit on communicators and windows, which is 2048 in MPICH. "
            "Each of your communicators takes one or two private ones, and each coarray or exposed array a "
            "window; Free the communicators that you no longer need, and drop their arrays and requests",
        ) from error


def with_room(make: Callable[[], T], comm: MPI.Intracomm | None) -> T:
    """The communicator or window that `make` gives, if need be once all that is unused has been freed.

    Collective over the ranks of `make`. If they have a `comm`, their dropped windows count as unused.
    """
    for _ in range(_RETRIES + (comm.size.bit_length() if comm else 1)):
        with suppress(LimitError):
            return _attempt(make)
        gc.collect()
        if comm is not None:
            free_dropped_windows(comm, "freeing unused windows")
    for channel in list(engine.retiring_channels):  # they may wait for ranks that are not in this call
        channel.free_siblings()
    return _attempt(make)


def reclaim() -> None:
    """Free what no rank uses any more, and take a step towards freeing the rest. Local."""
    engine.attachments_of_freed.clear()
    free_retired_channels()


def _attempt(make: Callable[[], T]) -> T:
    reclaim()
    with naming_the_limit():
        return make()

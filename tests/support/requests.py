"""What the tests of requests share."""

from contextlib import contextmanager

import numpy as np
import pytest
from mpi4py import MPI

import middleware as mw

SIZES = [1, 40_000]  # doubles: on both sides of every eager limit
HAS_PERSISTENT_COLLECTIVES = MPI.get_vendor()[1] >= {"Open MPI": (5,), "MPICH": (4,)}.get(
    MPI.get_vendor()[0], ()
)


def ring(comm):
    """The ranks to the left and to the right."""
    return (comm.rank - 1) % comm.size, (comm.rank + 1) % comm.size


def payload(rank, length, round=0):
    return np.arange(length) + 1e6 * rank + 1e8 * round


def envelope(status):
    return status.source, status.tag, status.count


EMPTY = MPI.ANY_SOURCE, MPI.ANY_TAG, 0


def used_status():
    """A status in which every field must be overwritten."""
    status = MPI.Status()
    status.source, status.tag, status.count, status.cancelled = 77, 78, 79, True
    return status


def completed(value=None):
    request = mw.Grequest.Start()
    request.complete(value)
    return request


def outcome(call, *arguments, **keywords):
    """What a program sees of a call: its result, or the kind of its error."""
    try:
        return call(*arguments, **keywords)
    except MPI.Exception as error:
        return "MPI.Exception", error.Get_error_class()
    except Exception as error:
        return type(error).__name__


@contextmanager
def raises_mpi(error_class, match=None):
    with pytest.raises(MPI.Exception, match=match) as caught:
        yield caught
    assert caught.value.Get_error_class() == error_class

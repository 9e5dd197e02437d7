import time
from dataclasses import replace

import numpy as np
import pytest
from mpi4py import MPI

import middleware as mw
from middleware.requests import diagnosis
from middleware.requests.settings import settings
from support.derivatives import LEFT, RANK, RIGHT, WORLD

pytestmark = pytest.mark.mpi_ranks(1, 2)


def test_records_run_backwards_until_cleared():
    tape, calls = mw.Tape(), []
    tape.record(calls.append, 1)
    tape.record(lambda: calls.append(2))
    tape.reverse()
    tape.reverse()
    tape.clear()
    tape.reverse()
    assert calls == [2, 1, 2, 1]


def test_outstanding_requests_are_refused_until_their_wait():
    tape = mw.Tape()
    x, y = tape.active(np.ones(2)), tape.active(np.zeros(2))
    requests = [tape.Irecv(y, LEFT, 5), tape.Isend(x, RIGHT, 5)]
    with pytest.raises(MPI.Exception, match="2 requests outstanding, such as Irecv with tag 5"):
        tape.reverse()
    mw.Request.Waitall(requests)
    y.adjoint = 3
    tape.reverse()
    assert x.adjoint.tolist() == [3, 3]


def test_a_recorded_function_may_reverse_another_tape():
    """As a checkpoint does, here while an adjoint of the outer tape is in flight."""
    outer, inner = mw.Tape(), mw.Tape()
    x, y, a, b = (tape.active(np.zeros(1)) for tape in (outer, outer, inner, inner))

    def recompute():
        inner.Sendrecv(a, RIGHT, 0, b, LEFT, 0)
        inner.reverse()

    send = outer.Isend(x, RIGHT)
    receive = outer.Irecv(y, LEFT)
    send.Wait()
    outer.record(recompute)
    receive.Wait()
    y.adjoint, b.adjoint = 1, 2
    outer.reverse()
    assert (x.adjoint, a.adjoint) == (1, 2)


def test_zero_adjoints_reaches_what_only_a_view_or_the_record_keeps():
    tape = mw.Tape()
    view, x = tape.active(np.zeros(3), np.ones(6)[::2])[1:], tape.active(np.zeros(1))
    work = tape.active(np.zeros(1))
    tape.Sendrecv(work, RIGHT, 0, x, LEFT, 0)
    tape.Sendrecv(view[:1], RIGHT, 0, work, LEFT, 0)
    del work
    for _ in range(2):
        tape.zero_adjoints()
        x.adjoint = 1
        tape.reverse()
        assert view.adjoint.tolist() == [0, 0]


@pytest.mark.mpi_ranks(2)
def test_a_barrier_is_a_barrier_in_reverse():
    tape, arrivals = mw.Tape(), []
    if RANK == 0:
        word = WORLD.Irecv(bytearray(), 1)
        tape.record(lambda: arrivals.append(word.Test()))
    tape.Barrier()
    if RANK == 1:
        tape.record(WORLD.Ssend, b"", 0)
        tape.record(time.sleep, 0.02)
    tape.reverse()
    assert arrivals == [True] * (RANK == 0)


@pytest.mark.mpi_ranks(2)
def test_ranks_that_reverse_different_tapes_are_told():
    tapes = mw.Tape(), mw.Tape()
    for tape in tapes * 100:
        tape.reverse()
    with pytest.raises(ValueError, match="ranks differ in tape"):
        tapes[RANK].reverse()


@pytest.mark.mpi_ranks(2, 4)
@pytest.mark.parametrize("has_arrays", [False, True])
def test_ranks_that_reverse_while_one_makes_another_call_are_told(has_arrays):
    comm = WORLD.Dup()
    tape = mw.Tape(comm)
    tape.reverse()
    if has_arrays:  # from here on, the ranks of a host vote through shared memory
        mw.Nodes(comm=comm)
    for other in lambda: tape.Bcast(np.zeros(1)), lambda: mw.Tangent(comm):
        with pytest.raises(ValueError, match="ranks differ in operation"):
            tape.reverse() if RANK else other()
        tape.reverse()
    comm.Free()


@pytest.mark.mpi_ranks(2)
def test_a_reverse_that_timed_out_still_counts_for_the_late_rank(monkeypatch):
    tape = mw.Tape()
    if RANK == 0:
        impatient = replace(settings(), timeout=0.01)
        with monkeypatch.context() as patch, pytest.raises(TimeoutError, match="reverse: waiting for rank 1"):
            patch.setattr(diagnosis, "settings", lambda: impatient)
            tape.reverse()
    WORLD.Barrier()
    if RANK == 1:
        tape.reverse()
    x = tape.active(np.zeros(1), np.ones(1))
    (tape.Recv if RANK else tape.Send)(x, 1 - RANK)
    tape.reverse()
    assert x.adjoint[0] == (0 if RANK else 2)


@pytest.mark.parametrize("late", ["send", "receive"])
def test_a_reverse_that_failed_leaves_nothing_for_the_next(late):
    tape, faults = mw.Tape(), [0]
    x, y = tape.active(np.zeros(2)), tape.active(np.zeros(2))
    u, v = tape.active(mw.zeros(6, shadow=1)), tape.active(mw.zeros(6))
    requests = {"receive": tape.Irecv(y, LEFT), "send": tape.Isend(x, RIGHT)}
    last = requests.pop(late)
    mw.Request.Waitall(list(requests.values()))
    tape.reflect(u, periodic=True, async_id=0)
    tape.gmove(v, u[::-1], async_id=0)
    tape.record(lambda: faults and 1 / faults.pop())
    mw.wait_async(0)
    last.Wait()
    y.adjoint = u.adjoint = v.adjoint = 100
    with pytest.raises(ZeroDivisionError):
        tape.reverse()
    with pytest.raises(RuntimeError, match="call zero_adjoints or clear"):
        tape.reverse()
    tape.zero_adjoints()
    y.adjoint = u.adjoint = v.adjoint = 1
    tape.reverse()
    assert x.adjoint.tolist() == [1, 1]
    assert u.adjoint.gather(root=None).sum() == 12 + 2 * WORLD.size


@pytest.mark.parametrize("action", ["reverse", "clear", "record"])
def test_a_recorded_function_may_not_change_its_own_tape(action):
    tape = mw.Tape()
    tape.record(getattr(tape, action), *[print] * (action == "record"))
    with pytest.raises(RuntimeError, match="its own tape"):
        tape.reverse()


@pytest.mark.parametrize("kind", [mw.Tape, mw.Tangent])
def test_bad_arguments(kind):
    calls = kind()
    x, u = calls.active(np.zeros((4, 2))), calls.active(mw.zeros(4, shadow=1))
    for error, text, call in [
        (TypeError, "int64, which carries no derivative", lambda: calls.active(np.arange(3))),
        (TypeError, "int64, which carries no derivative", lambda: calls.active(mw.zeros(3, int))),
        (TypeError, "pass an ndarray", lambda: calls.active(1.0)),
        (ValueError, "shape, dtype and layout", lambda: calls.active(np.zeros(2), np.zeros(3))),
        (ValueError, "shares memory", lambda: calls.active(x.value, x.value)),
        (AttributeError, "only a whole active mw.Array", lambda: x.local),
        (IndexError, "would copy", lambda: x[[0, 1]]),
        (TypeError, "lose its derivative", lambda: np.sum(x)),
        (ValueError, "another Tape or Tangent", lambda: kind().Send(x, 0)),
        (ValueError, "another Tape or Tangent", lambda: kind().reflect(u)),
        (TypeError, "whole mw.Array", lambda: calls.reflect(x)),
        (ValueError, "exceeds the shadow", lambda: calls.reflect(u, width=2)),
        (TypeError, "its .local or .padded", lambda: calls.Send(u, 0)),
        (ValueError, "reach cell 9 of 8", lambda: calls.Send([x, 9], 0)),
        (TypeError, "not the plain one", lambda: calls.Send([x, MPI.INT64_T], 0)),
        (MPI.Exception, "dest=7", lambda: calls.Send(x, 7)),
        (ValueError, "C-contiguous", lambda: calls.Psend_init(x[:, 0], 2, 0)),
        (ValueError, "do not divide by 3", lambda: calls.Psend_init(x, 3, 0)),
        (
            TypeError,
            "needs an order",
            lambda: calls.Allreduce(x.value + 0j, calls.active(x.value + 0j), MPI.MAX),
        ),
        (ValueError, "'bundled' or 'shadow'", lambda: mw.Tangent(mode="both")),
    ]:
        with pytest.raises(error, match=text):
            call()

"""A call with derivatives that a signal breaks off on one rank is made once, or the next call raises."""

from contextlib import ExitStack
from functools import partial
from itertools import cycle

import numpy as np
import pytest
from mpi4py import MPI

import middleware as mw
from middleware.requests.native import NativeOperation
from middleware.requests.settings import settings
from support.derivatives import LEFT, RANK, RIGHT, SIZE, SKEW, WORLD
from support.interrupts import Alarm, interrupting
from support.ndarray_functions import ndarray_functions, reverse_of

pytestmark = pytest.mark.mpi_ranks(2, 3)
equal = np.testing.assert_array_equal
OUT_OF_STEP = "interrupted in an earlier call .* Repeat that call first"


def interrupted(call):
    """Rank 0 is interrupted in `call`, and gets the error. Only then do the others make it."""
    error = None
    if RANK == 0:
        with pytest.raises(Alarm) as caught, interrupting(Alarm):
            call()
        error = caught.value
    WORLD.Barrier()
    return error


def repeated(call):
    interrupted(call)
    return call()


def at_every_wait(call, monkeypatch):
    """As `repeated`, and rank 0 is also interrupted once in each later stage that moves data."""
    turns, wait = cycle([True, False]), NativeOperation.Wait

    def wait_or_not(operation):
        if RANK == 0 and operation and next(turns):
            raise KeyboardInterrupt
        wait(operation)

    interrupted(call)
    with monkeypatch.context() as patch:
        patch.setattr(NativeOperation, "Wait", wait_or_not)
        while True:
            try:
                return call()
            except KeyboardInterrupt:
                pass


class Data:
    def __init__(self, calls):
        self.calls, self.is_tape = calls, isinstance(calls, mw.Tape)
        self.other = calls.on(WORLD)
        template = mw.Template(3 * SIZE, onto=mw.Nodes(comm=calls.comm))
        self.u, self.v = (calls.active(mw.zeros(template, shadow=1)) for _ in range(2))
        self.x, self.y = (calls.active(np.zeros(SIZE)) for _ in range(2))
        self.all = self.u.padded, self.v.padded, self.x, self.y
        self.fill(0)

    def derivatives(self):
        return [each.adjoint if self.is_tape else each.tangent for each in self.all]

    def fill(self, step):
        rng = np.random.default_rng([step, RANK])
        for cells in *(each.value for each in self.all), *self.derivatives():
            cells[...] = rng.integers(1, 9, cells.shape)

    def outcome(self):
        return np.concatenate([*(each.value for each in self.all), *self.derivatives()])


def ring(calls, d):
    calls.Recv(d.y, LEFT) if RANK == 0 else calls.Send(d.x, 0) if RANK == SIZE - 1 else None


CALLS = {
    "reflect": lambda calls, d: calls.reflect(d.u, periodic=True),
    "reduce_shadow": lambda calls, d: calls.reduce_shadow(d.u, periodic=True),
    "gmove": lambda calls, d: calls.gmove(d.v, d.u[::-1]),
    "Recv": ring,
    "Ssend": lambda calls, d: calls.Ssend(d.x, 1) if RANK == 0 else calls.Recv(d.y, 0) if RANK == 1 else None,
    "Sendrecv": lambda calls, d: calls.Sendrecv(d.x, RIGHT, 0, d.y, LEFT),
    "Sendrecv_replace": lambda calls, d: calls.Sendrecv_replace(d.x, RIGHT, 0, LEFT),
    "Barrier": lambda calls, d: calls.Barrier(),
    "Bcast": lambda calls, d: calls.Bcast(d.x, 0),
    "product": lambda calls, d: calls.Allreduce(MPI.IN_PLACE, d.x, MPI.PROD),
    "maximum": lambda calls, d: calls.Allreduce(d.x, d.y, MPI.MAX),
    "Alltoallv": lambda calls, d: calls.Alltoallv(d.x, d.y),
    "Operator": lambda calls, d: calls.Scan(d.x, d.y, SKEW),
    "on": lambda calls, d: d.other.Allreduce(d.x, d.y),
    "reduction": lambda calls, d: calls.reduction(d.x, "prod"),
    "bcast": lambda calls, d: calls.bcast(d.x, 1),
    "passive": lambda calls, d: calls.Allreduce(MPI.IN_PLACE, d.x.value),
}
NONBLOCKING = {"Iallreduce": lambda calls, d: calls.Iallreduce(d.x, d.y).Wait()}
MAKERS = {"tape": mw.Tape, "bundled": mw.Tangent, "shadow": partial(mw.Tangent, mode="shadow")}


@pytest.mark.parametrize("kind", MAKERS)
@pytest.mark.parametrize("name", CALLS)
def test_a_repeated_call_counts_once(name, kind, comm, monkeypatch):
    calls, outcomes = MAKERS[kind](comm), []
    data = Data(calls)
    call = partial(CALLS[name], calls, data)
    for make in lambda call: call(), partial(at_every_wait, monkeypatch=monkeypatch):
        data.fill(1)
        make(call)
        outcomes.append(data.outcome())
        data.fill(2)
        call()
        calls.Iallreduce(MPI.IN_PLACE, data.y).Wait()  # it goes by the number of the calls so far
        calls.reduction(data.y, async_id=0)
        mw.wait_async(0)
        if data.is_tape:
            make(calls.reverse)
            calls.clear()
        outcomes.append(data.outcome())
    equal(outcomes[:2], outcomes[2:])


@pytest.mark.parametrize("name", sorted((CALLS | NONBLOCKING).keys() - {"Recv", "passive"}))
def test_a_reverse_resumes_where_it_waited(name, comm):
    tape, outcomes = mw.Tape(comm), []
    data, meeting, stack = Data(tape), [], ExitStack()
    (CALLS | NONBLOCKING)[name](tape, data)
    if name == "reflect":  # once it has been reversed, it is recorded as its work
        tape.reverse()
        CALLS[name](tape, data)
    tape.record(lambda: meeting and (WORLD.Barrier() if RANK else stack.enter_context(interrupting(Alarm))))
    for is_interrupted in False, True:
        data.fill(1)
        if is_interrupted:
            meeting.append(True)
        if is_interrupted and RANK == 0:
            with pytest.raises(Alarm, match="still pending"), stack:
                tape.reverse()
            for other in tape.zero_adjoints, tape.clear, partial(tape.reflect, data.u), tape.Barrier:
                with pytest.raises(MPI.Exception, match=OUT_OF_STEP):
                    other()
            data.y.adjoint[0] += 1
            with pytest.raises(MPI.Exception, match=OUT_OF_STEP):
                tape.reverse()
            data.y.adjoint[0] -= 1
            WORLD.Barrier()
        tape.reverse()
        outcomes.append(data.outcome())
    equal(*outcomes)


@pytest.mark.parametrize("name", ["reflect", "gmove"])
def test_a_tape_that_went_on_must_be_cleared(name, comm):
    tape = mw.Tape(comm)
    data = Data(tape)
    call = partial(CALLS[name], tape, data)
    if not interrupted(call):
        call()
    data.fill(1)
    call()
    with pytest.raises(RuntimeError, match="clear the tape on every rank"):
        tape.reverse()
    tape.clear()
    error = interrupted(call)
    error.request.Wait() if error else call()
    assert len(tape._steps) == 1
    tape.reverse()


def test_a_bundled_reflect_may_be_left_behind(comm, monkeypatch):
    monkeypatch.setitem(vars(settings()), "check", False)
    data = Data(tangent := mw.Tangent(comm))
    call = partial(CALLS["reflect"], tangent, data)
    if not interrupted(call):
        call()
    data.u.value.local, data.u.tangent.local = 11, 12
    call()
    assert (data.u.value.padded == 11).all() and (data.u.tangent.padded == 12).all()


@pytest.mark.parametrize(
    ("kind", "name"),
    [
        ("tape", "product"),
        ("tape", "passive"),
        ("bundled", "gmove"),
        ("shadow", "reflect"),
        ("bundled", "Ssend"),
    ],
)
def test_a_call_of_several_stages_cannot_be_left_behind(kind, name, comm):
    data = Data(calls := MAKERS[kind](comm))
    call = partial(CALLS[name], calls, data)
    if error := interrupted(call):
        assert "still pending" in error.__notes__[0] and not hasattr(error, "request")
        data.fill(1)
        with pytest.raises(MPI.Exception, match=OUT_OF_STEP):
            call()
        data.fill(0)
    call()


def test_an_interrupted_receive_is_withdrawn(comm):
    data = Data(tape := mw.Tape(comm))
    interrupted(partial(ring, tape, data))
    data.y = tape.active(np.zeros(SIZE))
    ring(tape, data)
    assert RANK or data.y.value.all()
    tape.reverse()


def test_a_reverse_cannot_resume_in_a_recorded_function(comm):
    def interrupt():
        raise KeyboardInterrupt

    tape = mw.Tape(comm)
    tape.record(interrupt)
    with pytest.raises(KeyboardInterrupt):
        tape.reverse()
    with pytest.raises(RuntimeError, match="cannot resume"):
        tape.reverse()
    tape.clear()
    tape.reverse()


@pytest.mark.parametrize("kind", MAKERS)
def test_making_one_resumes(kind):
    comm = WORLD.Dup()
    data = Data(calls := repeated(partial(MAKERS[kind], comm)))
    data.x.value = 1
    calls.Allreduce(data.x, data.y)
    equal(data.y.value, SIZE)
    comm.Free()


@pytest.mark.parametrize("name", ["reflect", "gmove", "allreduce", "sendrecv"])
def test_the_functions_of_the_frameworks_resume(name, comm):
    u = mw.zeros(mw.Template(3 * SIZE, onto=mw.Nodes(comm=comm)), shadow=1)
    functions, cells = ndarray_functions(maps := []), np.arange(5.0) + 10 * RANK
    forward = {
        "reflect": lambda x: functions.reflect(x, u, periodic=True),
        "gmove": lambda x: functions.gmove(x, x, u, u[::-1]),
        "allreduce": lambda x: functions.allreduce(x, MPI.MAX, comm),
        "sendrecv": lambda x: functions.sendrecv(x, RIGHT, LEFT, 0, comm),
    }[name]
    for call in forward, lambda x: reverse_of(maps[0], x):
        expected = call(cells), call(2 * cells)
        equal((repeated(partial(call, cells)), call(2 * cells)), expected)

"""Exchanges in which one rank's own step fails, is broken off, or comes at an odd moment."""

import _thread
import operator
import signal
from contextlib import suppress

import numpy as np
import pytest
from mpi4py import MPI

import middleware as mw
from middleware.geometry.cells import Cells
from support.interrupts import Alarm, interrupting

pytestmark = pytest.mark.mpi_ranks(2)
WORLD = MPI.COMM_WORLD
RANK = WORLD.rank
equal = np.testing.assert_array_equal


@pytest.fixture
def casting(comm):
    """A source on rank 0, and a target of another dtype on rank 1."""
    nodes = mw.Nodes(comm=comm)
    return [mw.zeros(mw.Template(4, "block", nodes[k : k + 1]), t) for k, t in enumerate(["f8", "f4"])]


def before_next_cast(monkeypatch, action):
    def view(*arguments):
        monkeypatch.undo()
        action()
        return Cells.view(*arguments)

    monkeypatch.setattr(Cells, "view", view)


def test_a_failed_pack_fails_the_receiver_and_keeps_the_ranks_in_step(casting, monkeypatch):
    source, target = casting
    if RANK == 0:
        before_next_cast(monkeypatch, lambda: 1 / 0)
    with pytest.raises((ZeroDivisionError, RuntimeError)[RANK], match=("zero", "0 failed to pack")[RANK]):
        mw.gmove(target, source)
    source.local = 2
    mw.gmove(target, source)
    equal(target.local, [2] * 4 * RANK)


def test_a_signal_in_a_cast_leaves_a_call_that_resumes(casting, monkeypatch):
    def handle(*_):
        raise Alarm

    (source, target), interrupts = casting, 0
    earlier = signal.signal(signal.SIGALRM, handle)
    for step in range(1, 4):
        source.local = step
        if (RANK, step) == (0, 2):
            before_next_cast(monkeypatch, lambda: signal.raise_signal(signal.SIGALRM))
        try:
            mw.gmove(target, source)
        except Alarm:
            interrupts += 1
            mw.gmove(target, source)
        equal(target.local, [step] * 4 * RANK)
    signal.signal(signal.SIGALRM, earlier)
    assert interrupts == 1 - RANK


def test_a_signal_as_an_array_dies_leaves_nothing_to_the_next():
    source = mw.zeros(8)
    source.local = 7
    earlier = signal.signal(signal.SIGINT, signal.default_int_handler)
    for _ in range(300):
        box = [mw.zeros(source.template)]
        mw.gmove(box[0], source)
        equal(box[0].local, 7)
        with suppress(KeyboardInterrupt):
            list(map(operator.call, [_thread.interrupt_main, box.clear]))
            (lambda: None)()
    signal.signal(signal.SIGINT, earlier)


@pytest.mark.parametrize("other", [np.zeros_like, np.transpose])
def test_a_gmove_resumes_into_the_ndarray_of_the_second_call(other, comm):
    u, whole = mw.zeros(mw.Template((4, 4), onto=comm)), np.arange(16.0).reshape(4, 4)
    u.scatter(whole)
    first = np.zeros((4, 4))
    if RANK == 0:
        with pytest.raises(Alarm), interrupting(Alarm):
            mw.gmove(first, u)
        first[...] = -1
    WORLD.Barrier()
    mw.gmove(second := other(first), u)
    equal(second, whole)
    assert other is np.transpose or (first == RANK - 1).all()


def test_a_pending_call_that_was_seen_to_be_over_can_be_freed(comm):
    u = mw.zeros(mw.Template(4, onto=comm), shadow=1)
    if RANK == 0:
        with pytest.raises(Alarm) as caught, interrupting(Alarm):
            u.reflect()
    WORLD.Barrier()
    if RANK == 0:
        while not caught.value.request.Get_status():
            pass
        caught.value.request.Free()
    else:
        u.reflect()
    u.local = 5
    u.reflect(periodic=True)
    equal(u.padded, 5)


def test_small_gathers_run_ahead_of_their_root():
    u = mw.zeros(8)
    if RANK == 0:
        WORLD.Barrier()
    for step in range(5):
        u.local = step
        whole = u.gather()
        assert RANK or (whole == step).all()
    if RANK == 1:
        WORLD.Barrier()

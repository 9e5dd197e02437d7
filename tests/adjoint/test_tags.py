"""Adjoints keep apart however few tags there are."""

import numpy as np
import pytest

import middleware as mw
from middleware.context.context import context_of
from middleware.context.tags import FIRST_ADJOINT_TAG
from support.derivatives import LEFT, RANK, RIGHT, WORLD

pytestmark = pytest.mark.mpi_ranks(1, 2, 3)
TAGS = 4


@pytest.fixture
def comm():
    plain = WORLD.Dup()
    context_of(plain).tag_ub = 4 * (FIRST_ADJOINT_TAG + TAGS) - 1
    yield plain
    plain.Free()


def shifted(tape, count, size=1, order=None, between=lambda: None):
    """Records `count` messages to the right. Returns a call that reverses them, and checks their adjoints."""
    sent, received = ([tape.active(np.zeros(size)) for _ in range(count)] for _ in range(2))
    sends = [tape.Isend(x, RIGHT, k) for k, x in enumerate(sent)]
    receives = [tape.Irecv(y, LEFT, k) for k, y in enumerate(received)]
    for k in range(count) if order is None else order:
        receives[k].Wait()
    between()
    mw.Request.Waitall(sends)

    def reverse(seed):
        for k in range(count):
            sent[k].adjoint, received[k].adjoint = 0, seed + k
        tape.reverse()
        assert [set(x.adjoint) for x in sent] == [{seed + k} for k in range(count)]

    return reverse


@pytest.mark.parametrize("size", [1, 50_000])
@pytest.mark.parametrize("count", [TAGS - 1, TAGS, TAGS + 1, 5 * TAGS])
def test_more_adjoints_than_tags_in_another_order_than_they_are_awaited(comm, count, size):
    order = np.random.default_rng(RANK).permutation(count)
    reverse = shifted(mw.Tape(comm), count, size, order)
    for seed in 100, 200, 300:
        reverse(seed)


def test_a_reverse_within_another_takes_none_of_its_adjoints(comm):
    outer, inner = mw.Tape(comm), shifted(mw.Tape(comm), 3)
    reverse = shifted(outer, 2, between=lambda: outer.record(lambda: [inner(10 * k) for k in range(TAGS)]))
    reverse(100)
    reverse(200)


def test_the_adjoints_of_a_reverse_that_failed_are_never_taken_later(comm):
    failing = mw.Tape(comm)
    x, y = failing.active(np.zeros(1)), failing.active(np.zeros(1), np.full(1, -1.0))
    send, receive = failing.Isend(x, RIGHT), failing.Irecv(y, LEFT)
    send.Wait()
    failing.record(lambda: 1 / 0)
    receive.Wait()
    with pytest.raises(ZeroDivisionError):
        failing.reverse()
    reverse = shifted(mw.Tape(comm), 3)
    for seed in range(TAGS):
        reverse(10 * seed)

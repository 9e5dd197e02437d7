"""Who pairs with whom, and what a pairing leaves behind."""

from contextlib import ExitStack

import numpy as np
import pytest
from mpi4py import MPI

import middleware as mw
from middleware.context.context import context_of
from middleware.p2p.partitioned.link import link_to
from middleware.requests.engine import engine
from support.memory import live_blocks
from support.partitioned import ROUNDS, Transfer, poll_until, values

pytestmark = pytest.mark.mpi_ranks(1, 2)


@pytest.fixture
def narrow_comm():
    """A communicator with the smallest TAG_UB that the standard allows."""
    plain = MPI.COMM_WORLD.Dup()
    context_of(plain).tag_ub = 32767
    yield mw.Comm(plain)
    plain.Free()


def test_requests_with_one_tag_pair_in_the_order_of_init_not_of_start():
    with ExitStack() as stack:
        transfers = [stack.enter_context(Transfer(4 * (k + 1), 2, 4)) for k in range(70)]
        for _ in ROUNDS:
            for t in transfers if MPI.COMM_WORLD.rank else reversed(transfers):
                t.start()
                t.ready()
            for t in transfers:
                t.finish()


@pytest.mark.mpi_ranks(1, 2, 4)
@pytest.mark.parametrize("size", [8, 40000])
def test_each_rank_sends_to_both_neighbours(size):
    comm = mw.Comm(MPI.COMM_WORLD)
    peers = [(comm.rank + step) % comm.size for step in (1, -1)]
    source, targets = np.empty(size), np.empty((2, size))
    sends = [comm.Psend_init(source, 4, peer, tag) for tag, peer in enumerate(peers)]
    receives = [comm.Precv_init(targets[tag], 2, peer, tag) for tag, peer in enumerate(reversed(peers))]
    for round_number in ROUNDS:
        source[:] = values(size, round_number) + comm.rank
        mw.Prequest.Startall(sends + receives)
        for send in sends:
            send.Pready_list([3, 1, 0, 2])
        for request in sends + receives:
            request.Wait()
        assert np.array_equal(targets, values(size, round_number) + np.c_[peers[::-1]])
    for request in sends + receives:
        request.Free()


@pytest.mark.mpi_ranks(4)
def test_sub_communicators_and_ranks_that_make_no_partitioned_call():
    world = mw.Comm(MPI.COMM_WORLD)
    half = world.Split(world.rank % 2, -world.rank)
    with Transfer(64, 4, comm=world) as outer, Transfer(32, 2, comm=half) as inner:
        outer.run(len(ROUNDS))
        inner.run(len(ROUNDS))
    half.Free()


def test_the_handshake_and_the_users_messages_never_meet():
    comm, letter = mw.Comm(MPI.COMM_WORLD), np.zeros(1)
    wildcard = MPI.COMM_WORLD.Irecv(letter, MPI.ANY_SOURCE, MPI.ANY_TAG)
    with Transfer(8, 2, tag=0) as t:
        t.run(len(ROUNDS))
    assert not wildcard.Test()
    comm.Barrier()
    letters = [MPI.COMM_WORLD.Isend(np.array([k]), comm.size - 1 - comm.rank, 0) for k in (1.0, 2.0)]
    wildcard.Wait()
    with Transfer(8, 2, tag=0) as t:
        t.run(2)
    assert letter == 1
    MPI.COMM_WORLD.Recv(letter, MPI.ANY_SOURCE, 0)
    assert letter == 2
    MPI.Request.Waitall(letters)


def test_both_free_before_start_and_reuse_the_tag():
    for size in (8, 16):
        with Transfer(size, 2):
            pass
    Transfer(24, 2)  # dropped
    with Transfer(32, 4) as t:
        t.run(len(ROUNDS))


def test_the_sender_may_be_gone_before_the_receiver_starts():
    comm, target = mw.Comm(MPI.COMM_SELF), np.zeros(50000)
    with comm.Precv_init(target, 2, 0, 3) as receive:
        with comm.Psend_init(values(50000, 1), 5, 0, 3) as send:
            send.Start()
            send.Pready_range(0, 4)
            send.Wait()
        assert not target.any()
        receive.Start()
        receive.Wait()
    assert np.array_equal(target, values(50000, 1))


def test_tags_stay_under_the_smallest_upper_bound(narrow_comm):
    with ExitStack() as stack:
        transfers = [stack.enter_context(Transfer(1024, 1024, 1, 0, narrow_comm)) for _ in range(40)]
        transfers.append(stack.enter_context(Transfer(65536, 65536, 1, 8, narrow_comm, tag=32767)))
        if narrow_comm.rank == 0:
            tags = [tag for t in transfers for tag in t.send._terms.group_tags]
            assert len(set(tags)) == len(tags) > 12000 and max(tags) <= 32767
        for t in transfers[0], transfers[-2], transfers[-1]:
            for _ in range(2):
                t.start()
                if t.send:
                    t.source[:] = t.expected
                    t.send.Pready_range(0, t.parts - 1)
                t.finish()


def test_running_out_of_tags_raises_until_some_are_freed():
    plain = MPI.COMM_SELF.Dup()
    context_of(plain).tag_ub = 15
    comm = mw.Comm(plain)
    with ExitStack() as stack:
        for _ in range(12):
            stack.enter_context(Transfer(4, 1, comm=comm, tag=0))
        with pytest.raises(MPI.Exception, match="all 12 tags"):
            comm.Psend_init(np.zeros(4), 1, 0)
    with Transfer(4, 2, comm=comm, tag=0) as t:
        t.run(2)
    plain.Free()


def test_init_and_free_cycles_leave_memory_and_tags_level(narrow_comm):
    def cycles(tags):
        for tag in tags:
            with Transfer(8, 4, aggregate=0, comm=narrow_comm, tag=tag) as t:
                t.run(3 if tag % 20 == 0 else 0)
        return live_blocks()

    before, after = cycles(range(101)), cycles(range(101, 1101))
    assert after - before < 500
    if narrow_comm.rank == 0:
        link = link_to(narrow_comm._context, narrow_comm.size - 1)
        poll_until(lambda: link.poll() or link.tags_left == len(link._tags))
        assert len(link._returned_tags) < 200


def test_freed_communicators_are_returned_and_leave_no_message_behind():
    live = len(engine.channels)
    for _ in range(60):
        comm = mw.Comm(MPI.COMM_WORLD.Dup())
        assert not comm.Iprobe()
        with Transfer(8, 2, comm=comm) as t:
            t.run()
        comm.Free()
    assert len(engine.channels) < live + 20

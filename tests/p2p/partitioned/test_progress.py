"""A legal program ends, whichever side sits in a plain MPI call and whichever threads call Pready."""

import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from mpi4py import MPI

from middleware.p2p.partitioned import background
from support.partitioned import ROUNDS, UNSET, Transfer, poll_until

pytestmark = pytest.mark.mpi_ranks(2)
WORLD = MPI.COMM_WORLD
SIZES = pytest.mark.parametrize("size", [16, 40000, 600000])


@SIZES
@pytest.mark.parametrize("split", [False, True])
def test_the_receiver_sits_in_a_barrier_from_before_the_senders_init(size, split):
    Transfer(0, 1).run()  # wraps the communicator, which is collective
    if WORLD.rank == 0:
        WORLD.Barrier()
    with Transfer(size, 16, 4) as t:
        for round_number in ROUNDS:
            t.start()
            if t.send:
                t.ready([5])
                assert not (split and t.send.Test())
                t.ready(set(range(16)) - {5})
                t.send.Wait()
                t.source[:] = np.nan
            elif round_number == 1:
                WORLD.Barrier()
            WORLD.Barrier()
            t.finish()


@SIZES
def test_the_sender_sits_in_a_barrier_from_before_the_receivers_init(size):
    Transfer(0, 1).run()
    if WORLD.rank == 1:
        WORLD.Barrier()
    with Transfer(size, 16, 4) as t:
        for round_number in ROUNDS:
            t.start()
            t.ready()
            if t.receive:
                t.finish()
            elif round_number == 1:
                WORLD.Barrier()
            WORLD.Barrier()
            t.finish()


@SIZES
def test_pready_needs_no_start_from_the_receiver_whose_buffer_stays_untouched(size):
    with Transfer(size, 4) as t, Transfer(4, 1) as other:
        for _ in ROUNDS:
            if t.send:
                t.start()
                t.ready()
            t.target[:] = UNSET
            other.run()  # advances everything that is under way
            assert (t.target == UNSET).all()
            if t.receive:
                t.start()
            t.finish()


def test_held_partitions_leave_at_any_test_even_without_the_thread(monkeypatch):
    monkeypatch.setattr(background, "watch", lambda task: None)
    with Transfer(64, 8) as t, Transfer(4, 1) as other:
        for _ in ROUNDS:
            t.start()
            other.start()
            t.ready([0, 1])
            if t.send:
                assert not other.send.Test()
            else:
                poll_until(lambda: t.receive.Parrived(0) and t.receive.Parrived(1))
            WORLD.Barrier()
            for transfer, rest in (t, range(2, 8)), (other, [0]):
                transfer.ready(rest)
                transfer.finish()


@pytest.mark.mpi_ranks(1, 2)
@pytest.mark.parametrize(("size", "aggregate"), [(256, None), (256, 0), (256, 64), (256000, None)])
def test_threads_mark_partitions_while_another_waits(size, aggregate):
    def mark(partitions):
        for partition in partitions:
            t.ready([partition])
            if partition % 16 == 0:
                time.sleep(0)

    def watch(partition):
        poll_until(lambda: t.receive.Parrived(partition))
        part = slice(partition * size // 4, (partition + 1) * size // 4)
        assert np.array_equal(t.target[part], t.expected[part])

    rng = np.random.default_rng(0)
    with Transfer(size, 64, 4, aggregate) as t, ThreadPoolExecutor(8) as pool:
        for _ in range(8):
            t.start()
            jobs = [pool.submit(mark, share) for share in rng.permutation(64).reshape(4, -1)]
            jobs += [pool.submit(watch, partition) for partition in (0, 3) if t.receive]
            t.finish()
            for job in jobs:
                job.result()

"""Both ends of a partitioned transfer from the first rank to the last, which may be the same."""

import time

import numpy as np
from mpi4py import MPI

import middleware as mw

UNSET = -1.0
# The first round is copied, the second goes in groups, and shared memory has taken over by the fourth.
ROUNDS = range(1, 5)


def values(size, round_number):
    return np.arange(size, dtype=float) + 0.25 * round_number


def poll_until(condition, seconds=20):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "it never happened"


class Transfer:
    """`send` and `receive` are None on the ranks that do not have them."""

    def __init__(self, size, send_parts, receive_parts=None, aggregate=None, comm=None, tag=5):
        self.comm = comm or mw.Comm(MPI.COMM_WORLD)
        self.size, self.parts, self.round = size, send_parts, 0
        self.source, self.target = np.full(size, np.nan), np.full(size, UNSET)
        self.send = self.receive = None
        last = self.comm.size - 1
        if self.comm.rank == 0:
            info = MPI.Info.Create({} if aggregate is None else {"aggregate": str(aggregate)})
            self.send = self.comm.Psend_init(self.source, send_parts, last, tag, info)
            info.Free()
        if self.comm.rank == last:
            self.receive = self.comm.Precv_init(self.target, receive_parts or send_parts, 0, tag)
        self.requests = [request for request in (self.receive, self.send) if request]

    def start(self):
        """Partitions hold NaN until they are ready, so one that leaves early shows."""
        self.round += 1
        self.expected = values(self.size, self.round)
        self.source[:], self.target[:] = np.nan, UNSET
        mw.Prequest.Startall(self.requests)

    def fill(self, partition):
        part = slice(partition * self.size // self.parts, (partition + 1) * self.size // self.parts)
        self.source[part] = self.expected[part]

    def ready(self, partitions=None):
        if self.send:
            for partition in range(self.parts) if partitions is None else partitions:
                self.fill(partition)
                self.send.Pready(partition)

    def finish(self):
        for request in self.requests:
            request.Wait()
        if self.receive:
            assert np.array_equal(self.target, self.expected)

    def run(self, rounds=1):
        for _ in range(rounds):
            self.start()
            self.ready()
            self.finish()
            self.comm.Barrier()

    def __enter__(self):
        return self

    def __exit__(self, *error):
        for request in self.requests:
            request.__exit__(*error)

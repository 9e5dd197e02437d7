"""What the soak's main thread does to the others: interrupts, forks, signals, garbage and a slow rank."""

import gc
import linecache
import os
import random
import re
import signal
import time
import warnings
from collections import Counter

import numpy as np
from mpi4py import MPI

import middleware as mw
from middleware.requests import diagnosis
from support.interrupts import Alarm

_WAITS = re.compile(r"\.(Wait|wait|reflect|reduction)\(")


def _line_of(frame):
    return linecache.getline(frame.f_code.co_filename, frame.f_lineno or 0)


def require_equal(found, expected):
    assert np.all(found == expected), f"{found} is not {expected}"


class Disturber:
    """Its steps are collective, on a communicator of its own. `common` draws alike on every rank."""

    def __init__(self, seed, shared):
        self.comm = shared.Dup()
        self.rank, self.size, self.nodes = self.comm.rank, self.comm.size, mw.Nodes(comm=self.comm)
        self.common, self.own = random.Random(seed), random.Random(f"{seed} {self.rank}")
        self.u, self.v = self.rows(9000), self.rows(9000)
        self.step, self.counts = 0, Counter()
        self.pending_interrupt = self.last_place = None
        diagnosis._print = self.read_report
        signal.signal(signal.SIGALRM, self.on_tick)
        signal.setitimer(signal.ITIMER_REAL, 0.005, 0.005)

    def stop(self):
        signal.setitimer(signal.ITIMER_REAL, 0)

    def rows(self, columns):
        return mw.zeros(mw.Template((self.size, columns), ("block", "*"), self.nodes), np.int64, (1, 0))

    def read_report(self, text):
        self.counts["reports printed"] += 1

    def on_tick(self, _, frame):
        """Collects garbage wherever the main thread is, and interrupts it once it sits in a wait."""
        if self.own.random() < 0.2:
            gc.collect(self.own.choice([0, 0, 1]))
        earlier, self.last_place = self.last_place, (id(frame), frame.f_lasti)
        if self.pending_interrupt and earlier == self.last_place and _WAITS.search(_line_of(frame)):
            kind, self.pending_interrupt = self.pending_interrupt, None
            raise kind

    def disturb(self):
        self.step += 1
        gc.set_threshold(self.own.choice([20, 700, 700, 5000]), 10, 100)
        choices = (
            self.interrupt_a_call,
            self.fork_a_worker,
            self.gather_for_a_slow_root,
            self.ask_for_a_report,
        )
        (action,) = self.common.choices(choices, [12, 1, 1, 1])
        action()
        self.counts[action.__name__.replace("_", " ")] += 1

    def interrupt_a_call(self):
        u, step = self.u, self.step

        def reflect():
            u.reflect(periodic=True)
            require_equal(u.padded[0], step + (self.rank - 1) % self.size)

        def reduction():
            mw.reduction(u.local, on=self.nodes)
            require_equal(u.local, self.size * step + sum(range(self.size)))

        def scalar():
            require_equal(mw.reduction(step + self.rank, "max", self.nodes), step + self.size - 1)

        call, victim = self.common.choice([reflect, reduction, scalar]), self.common.randrange(self.size)
        u.padded, is_due = step + self.rank, True
        if self.rank == victim and self.size > 1:
            try:
                self.last_place, self.pending_interrupt = None, self.own.choice([Alarm, KeyboardInterrupt])
                call()
                raise AssertionError("the call ended without the other ranks")
            except (Alarm, KeyboardInterrupt):
                is_due = self.own.random() < 0.7
        self.comm.Ibarrier().Wait()
        if is_due:
            call()

    def fork_a_worker(self):
        """With garbage for it to free, and a halo on its way that it must not spoil."""
        garbage = [self.rows(20_000)]
        garbage[0].reflect(periodic=True)
        garbage.append(garbage)
        u = self.rows(20_000)
        u.local, forker = self.step + self.rank, self.common.randrange(self.size)
        del garbage
        if self.rank == forker:
            u.reflect(periodic=True, async_id=-1)
            with warnings.catch_warnings(category=DeprecationWarning, action="ignore"):
                child = os.fork()
            if not child:
                gc.collect()
                os._exit(int(u.local.min() != self.step + self.rank))
            require_equal(os.waitpid(child, 0)[1], 0)
        self.comm.Ibarrier().Wait()
        mw.wait_async(-1) if self.rank == forker else u.reflect(periodic=True)
        require_equal(u.padded[0], self.step + (self.rank - 1) % self.size)

    def gather_for_a_slow_root(self):
        root = self.common.randrange(self.size)
        for step in range(self.step, self.step + 20):
            time.sleep(0.002 * (self.rank == root))
            self.v.local = step + self.rank
            if (whole := self.v.gather(root)) is not None:
                require_equal(whole, step + np.c_[: self.size])

    def ask_for_a_report(self):
        signal.raise_signal(signal.SIGUSR1)

    def all_are_done(self, is_done):
        self.comm.Iallreduce(MPI.IN_PLACE, everywhere := np.array([is_done], np.int8), MPI.MIN).Wait()
        return bool(everywhere[0])

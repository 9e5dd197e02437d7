"""A seeded random program that mixes every kind of request in several threads, and checks every byte.

    PYTHONPATH=tests mpiexec -n 2 python -m support.soak --operations 1000000

Each rank starts that many operations: sends, receives, exchanges and so on. Meanwhile the main thread
disturbs them. It fails on a wrong value, on a minute without progress, and if memory grows. The seed fixes
the program, but not the threads' timing.
"""

import argparse
import asyncio
import faulthandler
import gc
import os
import random
import time
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from itertools import count
from pathlib import Path

from mpi4py import MPI

import middleware as mw
from support.soak_activities import heavy_activities, light_activities
from support.soak_disturbances import Disturber

STAGES, WARM_UP_STAGES = 10, 3
MOST_HEAVY_AT_ONCE, IDS_PER_LANE, TAGS_PER_LANE = 3, 3, 100
SECONDS_OF_A_HANG, SECONDS_BETWEEN_DISTURBANCES = 60, 0.01
MOST_GROWTH_IN_MB, FEWEST_OPERATIONS_TO_JUDGE_GROWTH = 16, 100_000


def poll(test):
    while not test():
        pass


def one_by_one(requests):
    for request in requests:
        mw.Request.Waitall([request]) if type(request) is MPI.Request else request.Wait()


def peek_then_wait(requests):
    poll(lambda: mw.Request.Get_status_all(requests))
    mw.Request.Get_status_any(requests)
    mw.Request.Get_status_some(requests)
    mw.Request.Waitall(requests)


async def awaiting(requests):
    await mw.when_all(requests)


COMPLETIONS = [
    mw.Request.Waitall,
    mw.Request.waitall,
    one_by_one,
    peek_then_wait,
    lambda requests: mw.Request.Waitall(requests, []),
    lambda requests: mw.when_all(requests).Wait(),
    lambda requests: poll(mw.when_all(requests).Test),
    lambda requests: poll(lambda: mw.Request.Testall(requests)),
    lambda requests: poll(lambda: mw.Request.Waitany(requests) == MPI.UNDEFINED),
    lambda requests: poll(lambda: mw.Request.Testany(requests) == (MPI.UNDEFINED, True)),
    lambda requests: poll(lambda: mw.Request.Waitsome(requests) is None),
    lambda requests: poll(lambda: mw.Request.Testsome(requests) is None),
]


class Lane:
    """One thread's part. All lanes share a communicator, except for collectives, which must keep an order."""

    def __init__(self, number, seed, shared, helpers):
        self.shared, self.private, self.rank, self.helpers = shared, shared.Dup(), shared.rank, helpers
        self.nodes = mw.Nodes(comm=self.private)
        self.common = random.Random(f"{seed} {number}")
        self.own = random.Random(f"{seed} {number} {self.rank}")
        self.new_tag = count(number * TAGS_PER_LANE).__next__
        self.ids = range(number * IDS_PER_LANE, (number + 1) * IDS_PER_LANE)
        self.name, self.step, self.operations = f"thread {number} of rank {self.rank}", 0, 0
        self.light = [each for _ in range(3) for each in light_activities(self)]
        self.heavy = heavy_activities(self)

    def async_id(self):
        return self.own.choice(self.ids)

    def in_background(self, function, *arguments):
        return self.helpers.submit(_after, self.delay(0.2), function, arguments)

    def delay(self, chance):
        """Mostly none; rarely one long enough to make the other ranks' waits nap."""
        draw = self.own.random()
        return 0.06 if draw < chance / 500 else self.own.random() * 3e-4 * (draw < chance)

    def dawdle(self):
        if seconds := self.delay(0.01):
            time.sleep(seconds)

    def run(self, until):
        while self.operations < until:
            self.step += 1
            chosen = self.choose()
            self.complete(self.start(chosen))
            for activity in chosen:
                try:
                    activity.verify()
                except AssertionError as error:
                    error.add_note(f"in {type(activity).__name__}, step {self.step}, {self.name}")
                    raise
            self.operations += sum(activity.operations for activity in chosen)

    def choose(self):
        common = self.common
        chosen = common.sample(self.light, common.randint(1, len(self.light)))
        chosen += common.sample(self.heavy, common.randint(0, MOST_HEAVY_AT_ONCE))
        return common.sample(chosen, len(chosen))

    def start(self, chosen):
        requests = []
        shuffled = self.own.sample(chosen, len(chosen))
        for call in [each.start for each in shuffled] + [each.in_turn for each in chosen]:
            self.dawdle()
            requests += call()
        self.own.shuffle(requests)
        return requests

    def complete(self, requests):
        own = self.own
        cut = own.choice([0, own.randint(0, len(requests))])
        mw.join_async(self.async_id(), *requests[:cut])
        finish = own.choice(COMPLETIONS) if own.random() < 0.99 else lambda some: asyncio.run(awaiting(some))
        steps = [lambda: finish(requests[cut:]), self.wait_for_ids if own.random() < 0.7 else self.poll_ids]
        for step in own.sample(steps, 2):
            self.dawdle()
            step()

    def wait_for_ids(self):
        mw.wait_async(*self.own.sample(self.ids, IDS_PER_LANE))

    def poll_ids(self):
        poll(lambda: all([mw.test_async(each) for each in self.ids]))  # noqa: C419


def _after(seconds, function, arguments):
    time.sleep(seconds)
    function(*arguments)


def footprint():
    """Resident megabytes, Python objects and open files."""
    gc.collect()
    pages = int(Path("/proc/self/statm").read_text().split()[1])
    return pages * os.sysconf("SC_PAGE_SIZE") / 1e6, len(gc.get_objects()), len(os.listdir("/proc/self/fd"))


def run_together(threads, lanes, disturber, until):
    runs, steps = [threads.submit(lane.run, until) for lane in lanes], None
    while not disturber.all_are_done(all(run.done() for run in runs)):
        if steps != (steps := [lane.step for lane in lanes]):
            faulthandler.dump_traceback_later(SECONDS_OF_A_HANG, exit=True)
        disturber.disturb()
        for run in wait(runs, SECONDS_BETWEEN_DISTURBANCES, FIRST_EXCEPTION).done:
            run.result()
    for run in runs:
        run.result()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--operations", type=int, default=10_000)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()

    comm, helpers, threads = mw.Comm(MPI.COMM_WORLD), ThreadPoolExecutor(2), ThreadPoolExecutor(args.threads)
    mw.Attach_buffer(MPI.BUFFER_AUTOMATIC)
    lanes = [Lane(number, args.seed, comm, helpers) for number in range(args.threads)]
    disturber, began, resident = Disturber(args.seed, comm), time.monotonic(), []
    for stage in range(1, STAGES + 1):
        run_together(threads, lanes, disturber, args.operations * stage / STAGES / len(lanes))
        megabytes, objects, files = map(max, zip(*comm.allgather(footprint()), strict=True))
        resident.append(megabytes)
        if comm.rank == 0:
            done, seconds = sum(lane.operations for lane in lanes), time.monotonic() - began
            print(
                f"{done:9} done {seconds:6.0f} s {megabytes:6.1f} MB {objects} objects {files} files",
                flush=True,
            )
    disturber.stop()
    mw.Detach_buffer()
    faulthandler.cancel_dump_traceback_later()
    growth = resident[-1] - max(resident[:WARM_UP_STAGES])
    if comm.rank == 0:
        print("Disturbances:", ", ".join(f"{name} {count}" for name, count in disturber.counts.items()))
        print(f"No wrong value and no hang. Memory grew by {growth:.1f} MB after the warm-up.")
    return int(args.operations >= FEWEST_OPERATIONS_TO_JUDGE_GROWTH and growth > MOST_GROWTH_IN_MB)


if __name__ == "__main__":
    raise SystemExit(main())

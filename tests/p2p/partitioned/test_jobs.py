"""What takes a job of its own: thread levels, settings, the exit, and very large buffers."""

import os

import pytest

START = """
import threading, time
import numpy as np
from mpi4py import MPI
import middleware as mw

comm = mw.Comm(MPI.COMM_WORLD)
sends = comm.rank == 0

def init(data, partitions):
    return comm.Psend_init(data, partitions, 1, 0) if sends else comm.Precv_init(data, partitions, 0, 0)
"""

FUNNELED = """
for size in 64, 400000:
    data = np.zeros(size)
    request = init(data, 8)
    for round_number in range(1, 6):
        request.Start()
        if sends:
            data[:] = round_number
            request.Pready(0)
            threads = [threading.Thread(target=request.Pready, args=[k]) for k in range(1, 8)]
            for thread in threads:
                thread.start()
            request.Wait()
        comm.Barrier()
        request.Wait()
        assert (data == round_number).all()
assert MPI.Query_thread() == MPI.THREAD_FUNNELED
assert not any("sweeper" in thread.name for thread in threading.enumerate())
"""

UNTIDY = """
never_started, in_flight = init(np.zeros(8), 2), init(np.zeros(8), 2)
unmatched = comm.Psend_init(np.zeros(8), 2, 0, 9)
for _ in range(2):
    in_flight.Start()
    if sends:
        in_flight.Pready_range(0, 1)
    in_flight.Wait()
in_flight.Start()

data = np.full(1000000, 7.0 if sends else 0.0)
last = init(data, 4)
last.Start()
if sends:
    last.Pready_range(0, 3)
else:
    time.sleep(0.3)  # the sender is at its exit by now
last.Wait()
assert (data == 7).all()
"""

DESERTED = """
request = init(np.zeros(8), 2)
for round_number in range(4 if sends else 5):
    request.Start()
    if sends:
        request.Pready_range(0, 1)
    try:
        request.Wait()
    except MPI.Exception as error:
        assert round_number == 4 and "exited, after 4 rounds" in str(error), error
    else:
        assert round_number < 4
"""

TIMEOUT = """
request = init(np.zeros(8), 4)
request.Start()
try:
    request.Wait()
except TimeoutError as error:
    assert f"waiting for rank {1 - comm.rank}" in str(error).splitlines()[0], error
else:
    raise SystemExit("no timeout")
comm.Barrier()
assert not sends or len(request._terms.group_tags) == 2
"""

HUGE = """
size = 2**31 + 4096
data = np.zeros(size, np.uint8)
places = [0, 2**30, 2**31 - 1, 2**31, size - 1]
with init(data, 1 if sends else 2) as request:
    for round_number in 1, 2:
        request.Start()
        if sends:
            data[places] = round_number
            request.Pready(0)
        request.Wait(status := MPI.Status())
        assert (data[places] == round_number).all()
        assert sends or status.Get_count(MPI.DOUBLE) == size // 8
"""


@pytest.mark.parametrize(
    ("program", "env"),
    [
        (FUNNELED, {"MPI4PY_RC_THREAD_LEVEL": "funneled"}),
        (UNTIDY, {}),
        (UNTIDY + "MPI.Finalize()", {}),
        (DESERTED, {}),
        (TIMEOUT, {"MIDDLEWARE_TIMEOUT": "1", "MIDDLEWARE_AGGREGATE": "32"}),
    ],
    ids=[
        "funneled",
        "nothing freed",
        "nothing freed before Finalize",
        "a peer exits early",
        "timeout and aggregation settings",
    ],
)
def test_the_job_ends_silently(mpiexec, program, env):
    job = mpiexec(2, "-c", START + program, env=env)
    assert (job.returncode, job.stdout, job.stderr) == (0, "", "")


@pytest.mark.skipif(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") < 12e9, reason="needs 12 GB")
def test_a_partition_above_two_gibibytes(mpiexec):
    job = mpiexec(2, "-c", START + HUGE, timeout=120)
    assert (job.returncode, job.stderr) == (0, "")

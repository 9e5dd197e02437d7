"""A container's small /dev/shm, a killed job, and messages too long for a 32-bit count."""

import os
import shlex
import shutil
import subprocess

import pytest

from middleware.testing.launcher import find_launcher

MOUNT = "mount -t tmpfs -o size=64m tmpfs /dev/shm"
SHARING = {"MIDDLEWARE_SHARED_MEMORY": "1", "PYTHONWARNINGS": "always::RuntimeWarning"}

START = """
import os, shutil, signal, time
import numpy as np
from mpi4py import MPI
import middleware as mw

world = MPI.COMM_WORLD

def exchange(columns):
    '''Reflect, reduce_shadow and gmove, with messages of 16 bytes a column.'''
    u = mw.zeros(mw.Template((4, columns), dist=("block", "*")), shadow=(1, 0))
    v = mw.zeros(mw.Template((4, columns), dist=("cyclic", "*")))
    for step in range(3):
        whole = np.arange(4.0 * columns).reshape(4, columns) + step
        u.local = whole[2 * world.rank :][:2]
        u.reflect(periodic=True)
        assert (u.padded == whole[np.arange(-1, 3) - 2 * world.rank]).all()
        u.reduce_shadow(periodic=True)
        mw.gmove(v, u)
        assert (v.local == 2 * whole[world.rank :: 2]).all()
    return u
"""

TOO_LARGE = """
assert shutil.disk_usage("/dev/shm").total == 64 << 20
exchange(100)
exchange(2_200_000)  # the two ranks' messages exceed /dev/shm
exchange(100)
"""

FILLS_UP = """
kept = exchange(100)
world.Sendrecv_replace(np.zeros(1 << 21), 1 - world.rank)  # MPI touches the pages that it will need
world.Barrier()
if world.rank == 0:
    with open("/dev/shm/filler", "wb") as filler:
        os.posix_fallocate(filler.fileno(), 0, shutil.disk_usage("/dev/shm").free - (1 << 20))
world.Barrier()
exchange(150_000)
kept.reflect(periodic=True)
world.Barrier()
nodes = mw.Nodes()
source, target = (mw.zeros(mw.Template((300_000,), onto=nodes[k : k + 1])) for k in range(2))
source.local = 7
if world.rank == 1:
    time.sleep(0.3)  # the sender is at its exit by now
mw.gmove(target, source)
assert (target.local == 7).all()
if world.rank == 1:
    os.unlink("/dev/shm/filler")
"""

KILLED = """
u, coarray = exchange(10_000), mw.Coarray(100_000)
comm, data = mw.Comm(world), np.zeros(1000)
request = comm.Psend_init(data, 2, 1, 0) if comm.rank == 0 else comm.Precv_init(data, 2, 0, 0)
for _ in range(4):
    request.Start()
    if comm.rank == 0:
        request.Pready_range(0, 1)
    request.Wait()
u.reflect(async_id=0)
with open("/proc/self/maps") as maps:
    print("mapped", sum("/dev/shm/middleware-" in line for line in maps), flush=True)
world.Barrier()
os.kill(os.getpid(), signal.SIGKILL)
"""

HUGE = """
size = 2**31 + 4096
nodes = mw.Nodes()
source, target = (mw.zeros(mw.Template((size,), onto=nodes[k : k + 1]), np.uint8) for k in range(2))
places = [0, 2**30 - 1, 2**30, 2**31 - 1, 2**31, size - 1]
if world.rank == 0:
    source.local[places] = range(1, 7)
mw.gmove(target, source)
if world.rank == 1:
    assert target.local[places].tolist() == [1, 2, 3, 4, 5, 6]
    assert np.count_nonzero(target.local) == 6
"""


@pytest.fixture
def in_container(mpiexec, monkeypatch):
    """Runs a job with a 64 MB /dev/shm and System V segments of its own, and lists what it left in them."""
    unshare = ["unshare", "--mount", "--ipc", "sh", "-c"]
    if not shutil.which("unshare"):
        pytest.skip("needs the unshare command")
    trial = subprocess.run([*unshare, MOUNT], capture_output=True, text=True)
    if trial.returncode:
        pytest.skip(f"needs the privilege to mount a tmpfs: {trial.stderr.strip()}")
    script = (
        f'{MOUNT} || exit; "$@" & job=$!; trap "kill $job" TERM; wait $job; status=$?; '
        "echo left:; ls /dev/shm; sed 1d /proc/sysvipc/shm; exit $status"
    )
    monkeypatch.setenv("MIDDLEWARE_MPIEXEC", shlex.join([*unshare, script, "sh", *find_launcher()]))
    return lambda program: mpiexec(2, "-c", START + program, env=SHARING)


@pytest.mark.parametrize(
    ("program", "problem"),
    [(TOO_LARGE, "has too little room"), (FILLS_UP, "has no room left")],
    ids=["too large", "fills up later"],
)
def test_exchanges_go_by_message_with_one_warning_a_rank(in_container, program, problem):
    job = in_container(program)
    assert (job.returncode, job.stdout) == (0, "left:\n"), job.stderr
    assert "Traceback" not in job.stderr
    assert job.stderr.count("Warning: ") == job.stderr.count(f"/dev/shm {problem}") == 2, job.stderr


def test_a_killed_job_leaves_nothing_of_ours(in_container):
    job = in_container(KILLED)
    output, _, left = job.stdout.partition("left:\n")
    assert job.returncode != 0
    assert output.count("mapped 2") == 2, job.stdout + job.stderr
    assert not [line for line in left.splitlines() if "middleware" in line or line.split()[0].isdigit()]


@pytest.mark.skipif(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") < 12e9, reason="needs 12 GB")
def test_a_message_above_two_gibibytes(mpiexec):
    job = mpiexec(2, "-c", START + HUGE, timeout=120)
    assert job.returncode == 0, job.stderr

"""Writes that are in flight when the program ends, a disk that is really full, and memory."""

import json
import tracemalloc

import numpy as np
import pytest

import middleware as mw
from support.small_disk import mount_a_small_disk

IN_FLIGHT = """
import os, sys, time
import mpi4py
mpi4py.rc.thread_level, ending = sys.argv[1:]
from mpi4py import MPI
import middleware as mw

def slow(*arguments, pwrite=os.pwrite):
    time.sleep(600 if ending == "raise" else 0.1)
    if ending == "fail" and u.nodes.rank == 1:
        raise OSError(28, "No space left")
    return pwrite(*arguments)

u = mw.zeros(8)
mw.save("restart", {"u": u, "step": 0})
u.local, os.pwrite = 1, slow
mw.save("restart", {"u": u, "step": 1}, async_id=1)
if ending == "finalize":
    MPI.Finalize()
if ending == "raise" and u.nodes.rank == 1:
    raise RuntimeError("the solver has failed")
"""


@pytest.mark.parametrize(
    ("level", "ending", "complaint"),
    [
        ("multiple", "return", None),
        ("multiple", "finalize", None),
        ("single", "return", None),
        ("funneled", "finalize", None),
        ("serialized", "fail", "No space left: 'restart'"),
        ("multiple", "raise", "the solver has failed"),
    ],
)
def test_the_end_of_the_program_waits_for_a_write(mpiexec, tmp_path, level, ending, complaint):
    job = mpiexec(2, "-c", IN_FLIGHT, level, ending, cwd=tmp_path)
    assert (job.returncode and complaint in job.stderr) if complaint else not job.returncode, job.stderr
    step = json.loads((tmp_path / "restart" / "state.json").read_text())["values"]["step"]
    assert np.load(tmp_path / "restart" / "u.npy").tolist() == [step] * 8 and step == (not complaint)


FULL = """
import errno, os
from functools import partial
import middleware as mw

os.chdir("disk")
u = mw.zeros(40_000)
series = mw.Series("run.zarr", dims=["x"])
u.local = 1
series.append(1, u=u)
mw.save("restart", {"u": u})
u.local, failures = 2, 0
series.append(2, u=u)
for async_id in None, 1:
    for write in partial(mw.save, "restart", {"u": u}), partial(series.append, 3, u=u):
        try:
            write(async_id=async_id)
            mw.wait_async(1)
        except OSError as error:
            failures += error.errno == errno.ENOSPC
mw.load("restart", {"u": u})
found = mw.reduction(failures), u.min(), u.max(), len(os.listdir("restart")), sorted(os.listdir("run.zarr/u"))
if u.nodes.rank == 0:
    print(*found)
"""


def test_a_full_disk(mpiexec, tmp_path, monkeypatch):
    mount_a_small_disk(tmp_path, monkeypatch)
    job = mpiexec(2, "-c", FULL, cwd=tmp_path)
    assert job.stdout == "8 1.0 1.0 2 ['.zarray', '.zattrs', '0.0', '0.1', '1.0', '1.1']\n", job.stderr


@pytest.mark.mpi_ranks(2)
@pytest.mark.parametrize("name", ["restart", "run.zarr", "run.pvd"])
def test_nothing_is_gathered(mpi_tmp_path, monkeypatch, name):
    monkeypatch.setattr("middleware.files.fields.SLAB_BYTES", 1 << 17)
    u = mw.zeros(mw.Template((64, 64, 256), ["*", "*", "balanced"]))
    tracemalloc.start()
    try:
        if name == "restart":
            mw.save(mpi_tmp_path / name, {"u": u})
            mw.load(mpi_tmp_path / name, {"u": u})
        else:
            mw.Series(mpi_tmp_path / name, dims=list("xyz")).append(0, u=u)
        assert tracemalloc.get_traced_memory()[1] < u.local.nbytes / 2
    finally:
        tracemalloc.stop()

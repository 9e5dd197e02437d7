"""Saves that are killed, or that fill a disk."""

import numpy as np

from support.small_disk import mount_a_small_disk

KILLED = """
import os, signal
import middleware as mw
from middleware.files import disk

u = mw.zeros(1000)
u.local = 1
u.save("u.npy")
u.local = 2
if u.nodes.rank == 1:
    disk.DataFile.write = lambda *_: os.kill(os.getpid(), signal.SIGKILL)
u.save("u.npy")
"""

FULL = """
import errno, os
import numpy as np
import middleware as mw

u = mw.zeros(80_000)
u.local = 1
u.save("disk/u.npy")
u.local = 2
try:
    u.save("disk/u.npy")
except OSError as error:
    named = mw.reduction(error.errno == errno.ENOSPC and "disk/u.npy" in str(error))
    if u.nodes.rank == 0:
        print(named, os.listdir("disk"), np.unique(np.load("disk/u.npy")))
"""


def test_a_killed_save_leaves_the_earlier_file_whole(mpiexec, tmp_path):
    assert mpiexec(2, "-c", KILLED, cwd=tmp_path).returncode != 0
    np.testing.assert_array_equal(np.load(tmp_path / "u.npy"), np.ones(1000))
    (draft,) = tmp_path.glob("u.npy.*.partial")
    assert not draft.read_bytes().startswith(b"\x93NUMPY")


def test_a_full_disk_raises_on_every_rank(mpiexec, tmp_path, monkeypatch):
    mount_a_small_disk(tmp_path, monkeypatch)
    done = mpiexec(2, "-c", FULL, cwd=tmp_path)
    assert (done.returncode, done.stdout) == (0, "2 ['u.npy'] [1.]\n"), done.stderr

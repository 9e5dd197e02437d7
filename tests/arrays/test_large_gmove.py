"""Sizes at which the kernels bypass the cache and pack for several peers in one pass."""

import numpy as np
import pytest
from mpi4py import MPI

import middleware as mw

pytestmark = pytest.mark.mpi_ranks(2)
BYTES = 17 << 20


def misaligned(template, dtype, by):
    nbytes = np.prod(template.local_shape) * np.dtype(dtype).itemsize
    return mw.Array(template, data=np.zeros(nbytes + by, "u1")[by:].view(dtype).reshape(template.local_shape))


@pytest.mark.parametrize(
    ("dtype", "row", "to", "key", "by"),
    [
        ("u4", None, "cyclic", np.s_[::-1], 4),
        ("u8", None, "cyclic", np.s_[:], 8),
        ("u8", None, "cyclic", np.s_[:], 3),
        ("V16", None, "cyclic", np.s_[:], 0),
        ("u2", None, mw.Cyclic(3), np.s_[:], 0),
        ("u1", 1003, "block", np.s_[::-1], 1),
        ("u8", 1003, "cyclic", np.s_[:], 0),
    ],
)
def test_large_redistributions(dtype, row, to, key, by):
    size = np.dtype(dtype).itemsize
    shape = (BYTES // size // row, row) if row else (BYTES // size - 1,)
    noise = np.random.default_rng(0).bit_generator.random_raw(BYTES // 8)
    whole = noise.view(dtype)[: np.prod(shape)].reshape(shape)
    source = misaligned(mw.Template(shape, ["balanced", "*"][: len(shape)]), dtype, by)
    target = misaligned(mw.Template(shape, ["*", to][-len(shape) :]), dtype, by)
    source.local = np.array_split(whole, 2)[MPI.COMM_WORLD.rank]
    for _ in range(2):
        target.local.view("u1")[...] = 0
        mw.gmove(target, source[key])
    assert target.local.tobytes() == whole[key].take(target.indices()[-1].ravel(), axis=-1).tobytes()


def test_a_large_overlapping_move_reads_first():
    u = mw.zeros(BYTES // 8)
    (mine,) = u.indices()
    u.local = mine
    mw.gmove(u[1::2], u[:-1:2])
    mw.gmove(u, u[::-1])
    assert np.array_equal(u.local, (BYTES // 8 - 1 - mine) // 2 * 2)

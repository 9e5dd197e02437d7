"""Arrays that keep no ghost cells beyond the global ends."""

from itertools import product

import numpy as np
import pytest
from mpi4py import MPI

import middleware as mw
from middleware.geometry.block_sizes import owned_sizes
from middleware.testing import assert_array_equal

RANK, SIZE = MPI.COMM_WORLD.rank, MPI.COMM_WORLD.size
pytestmark = pytest.mark.mpi_ranks(1, 2, 3, 4)
equal = np.testing.assert_array_equal


def held(sizes, part, lo, hi, outer=False):
    start, stop = sum(sizes[:part]) - lo, sum(sizes[: part + 1]) + hi
    return np.arange(start, stop) if outer else np.arange(max(start, 0), min(stop, sum(sizes)))


@pytest.mark.mpi_ranks(1)
def test_the_extents_tell_the_sizes_or_are_refused():
    for parts, lo, hi in product((1, 2, 3), range(3), range(3)):
        ways = {}
        for sizes in product(range(9), repeat=parts):
            ways.setdefault(tuple(len(held(sizes, k, lo, hi)) for k in range(parts)), []).append(list(sizes))
        for extents in product(range(7), repeat=parts):
            found, right = owned_sizes(extents, lo, hi), ways.get(extents, [])
            assert len(found) == min(len(right), 2) and all(each in right for each in found)


def test_random_blocks_equal_the_model(mpi_tmp_path):
    rng, nodes = np.random.default_rng(SIZE), mw.Nodes((-1, -1))
    for _ in range(25):
        shadow, outer = rng.integers(4, size=(2, 2)).tolist(), [False, bool(rng.integers(2))]
        sizes = [rng.integers(5, size=parts).tolist() for parts in nodes.shape]
        for each in sizes:
            each[0], each[-1] = each[0] + 3 * (rng.random() < 0.7), each[-1] + 3
        spans = [
            held(*each, *width, o) for *each, width, o in zip(sizes, nodes.coords, shadow, outer, strict=True)
        ]
        extents = [
            [len(held(each, k, *w)) for k in range(len(each))] for each, w in zip(sizes, shadow, strict=True)
        ]
        block = np.full([len(span) for span in spans], -1.0)
        if any(not o and len(owned_sizes(e, *w)) > 1 for e, w, o in zip(extents, shadow, outer, strict=True)):
            with pytest.raises(ValueError, match="fit blocks of both"):
                mw.Array.from_local(block, shadow, nodes, outer_shadow=outer)
            continue
        wall = [None, mw.Dirichlet() if outer[1] else None]
        u = mw.Array.from_local(block, shadow, nodes, outer_shadow=outer, wall=wall)
        assert u.padded is block and u.shape == tuple(map(sum, sizes))
        assert [each.ravel().tolist() for each in u.indices(padded=True)] == [each.tolist() for each in spans]
        whole = rng.integers(1, 99, u.shape).astype(float)
        u.scatter(whole)
        assert_array_equal(u, whole)
        assert u.sum() == whole.sum()
        for box in u.loop().boxes:
            equal(block[box.at()], u.local)
        extended = np.c_[-whole[:, 2::-1], whole, -whole[:, :-4:-1]]
        expected = extended[np.ix_(spans[0], spans[1] + 3)] if u.local.size else block.copy()
        with mw.partitioned_reflect_init(u, 2) as slabs:
            for call in u.reflect, lambda: (slabs.Start(), slabs.Pready_range(0, 1), slabs.Wait()):
                u.padded, u.local = -1, whole[u.indices()]
                call()
                equal(block, expected)
        u.padded = weights = rng.integers(9, size=(99, 99))[: block.shape[0], : block.shape[1]] * (
            u.local.size > 0
        )
        u.reduce_shadow()
        assert mw.reduction(np.vdot(expected, weights)) == np.vdot(whole, u.gather(None))
        u.local = whole[u.indices()]
    u.save(mpi_tmp_path / "u.npy")
    equal(np.load(mpi_tmp_path / "u.npy"), u.gather(None))


def test_walls_wraps_and_seams_are_refused_there():
    block = np.zeros(len(held([3] * SIZE, RANK, 1, 1)))
    u = mw.Array.from_local(block, 1, outer_shadow=False)
    for call in [
        lambda: u.reflect(periodic=True),
        lambda: u.reduce_shadow(wall=[(None, 0)]),
        lambda: u.beyond(0, "lo"),
        lambda: mw.Array.from_local(block, 1, outer_shadow=False, wall="edge"),
    ]:
        with pytest.raises(ValueError, match="outer_shadow=False"):
            call()
    if SIZE > 1:
        with pytest.raises(ValueError, match="differ in outer_shadow"):
            mw.Array.from_local(block, 1, outer_shadow=RANK == 0)
        with pytest.raises(ValueError, match="fit no blocks"):
            mw.Array.from_local(np.zeros(0 if RANK else 5), 1, outer_shadow=False)

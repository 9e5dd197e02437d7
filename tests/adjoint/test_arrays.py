import gc
import tracemalloc

import numpy as np
import pytest
from mpi4py import MPI

import middleware as mw
from support.assignments import random_keys
from support.derivatives import RANK, SIZE, WORLD, Plain, check, mix
from support.halos import random_options
from support.layouts import random_case

pytestmark = pytest.mark.mpi_ranks(1, 2, 4)


def random_array(rng, dtype=float):
    count = SIZE if rng.random() < 0.7 else int(rng.integers(1, SIZE + 1))
    first, case = int(rng.integers(SIZE - count + 1)), random_case(rng, count)
    template = case.template(mw.Nodes()[first : first + count])
    return mw.zeros(template, dtype, case.shadow, rng.choice(["C", "F"])), case


def finish(async_id):
    if async_id is not None:
        mw.wait_async(async_id)


@pytest.mark.mpi_ranks(2)
def test_known_adjoint_of_reflect():
    tape = mw.Tape(WORLD)
    x = tape.active(mw.zeros(6, shadow=1))
    tape.reflect(x, periodic=True)
    x.adjoint.padded = 1
    tape.reverse()
    assert x.adjoint.padded.tolist() == [0, 2, 1, 2, 0]


@pytest.mark.parametrize("async_id", [None, 5])
@pytest.mark.parametrize("operation", ["reflect", "reduce_shadow"])
def test_halos_of_random_layouts(operation, async_id):
    rng = np.random.default_rng([len(operation), async_id or 0])
    for seed in range(8):
        u, case = random_array(rng, rng.choice(["f8", "f8", "c16", "f4"]))
        options = random_options(rng, case)

        def program(calls, x, options=options):
            for _ in range(2):
                getattr(calls, operation)(x, **options, async_id=async_id)
                finish(async_id)

        check(program, [u], seed)


@pytest.mark.parametrize("async_id", [None, 5])
def test_gmove_of_random_sections(async_id):
    rng = np.random.default_rng(async_id or 0)
    for seed in range(16):
        dtypes = [("f8", "f8"), ("f8", "f8"), ("c16", "c16"), ("c16", "f8"), ("f4", "f8")][rng.integers(5)]
        arrays = [random_array(rng, dtype)[0] for dtype in dtypes[: 1 + (rng.random() < 0.7)]]
        arrays = [np.zeros(u.shape, u.dtype) if rng.random() < 0.2 else u for u in arrays]
        to, of = random_keys(rng, arrays[0].shape, arrays[-1].shape)

        def program(calls, *sides, to=to, of=of):
            calls.gmove(sides[0][to], sides[-1][of], async_id)
            finish(async_id)

        check(program, arrays, seed)


def test_gmove_with_overlap_broadcast_and_constants():
    passive = mw.zeros(12)
    passive.local = 3

    def program(calls, u, v):
        calls.gmove(u[1:], u[:-1])
        calls.gmove(u[::-1], u)
        calls.gmove(v[2:], u[4])
        calls.gmove(u[:3], 7.0)
        calls.gmove(v[::3], passive[:4])
        calls.gmove(mw.zeros(12), v)

    check(program, [mw.zeros(12, shadow=1), mw.zeros(mw.Template(12, "cyclic"))])


def test_async_operations_waited_for_in_another_order_on_each_rank():
    def program(calls, u, v, a, b):
        calls.reflect(u, width=[(1, 0)], periodic=True, async_id=0)
        calls.reflect(u, width=[(0, 1)], periodic=True, async_id=1)
        calls.gmove(a, v, async_id=2)
        calls.gmove(b, v, async_id=3)
        for async_id in np.random.default_rng(RANK + 2).permutation(4):
            while not mw.test_async(async_id):
                pass

    check(program, [mw.zeros(8, shadow=1), mw.zeros(8), np.zeros(8), np.zeros(8)])


def test_work_between_the_start_and_the_wait():
    def program(calls, u, w):
        calls.reflect(u, periodic=True, async_id=0)
        mix(calls, w, u.local)
        mw.wait_async(0)
        calls.reduce_shadow(u, periodic=True, async_id=0)
        mix(calls, u.local, w)
        mw.wait_async(0)

    u = mw.zeros(mw.Template((4 * SIZE, 600), ("block", "*")), shadow=1)
    check(program, [u, np.zeros(u.local_shape)])


def test_a_test_that_fails_is_not_the_place_of_the_sums():
    def program(calls, u, w):
        gate = mw.Grequest.Start()
        calls.reduce_shadow(u, periodic=True, async_id=0)
        mw.join_async(0, gate)
        assert not mw.test_async(0)
        mix(calls, u.local, w)
        gate.Complete()
        mw.wait_async(0)

    check(program, [mw.zeros(4 * SIZE, shadow=1), np.zeros(4)])


def test_passive_arrays_pass_through():
    for calls in mw.Tape(), mw.Tangent(), Plain():
        u = mw.zeros(2 * SIZE, int, shadow=1)
        u.local = RANK + 1
        calls.reflect(u, periodic=True)
        calls.reduce_shadow(u, periodic=True)
        assert u.padded.tolist() == [(RANK - 1) % SIZE + 1, 2 * RANK + 2, 2 * RANK + 2, (RANK + 1) % SIZE + 1]


@pytest.mark.parametrize("async_id", [None, 1])
def test_a_recorded_reflect_is_small_even_if_its_wall_changes(async_id):
    tape = mw.Tape()
    x = tape.active(mw.zeros((64, 64), shadow=1))

    def record(walls):
        for wall in walls:
            tape.reflect(x, async_id=async_id, wall=wall)
            finish(async_id)
        gc.collect(1)
        return tracemalloc.get_traced_memory()[0]

    record([1.0, 0.0])
    tracemalloc.start()
    used = record([1.0] * 200 + [0.0] * 200)
    tracemalloc.stop()
    assert used < 400 * 500
    record([2.0, 3.0])
    owners = {getattr(step, "__self__", step) for step in tape._steps}
    assert len(owners) == 1


def test_an_unfinished_async_id_is_refused_until_its_wait():
    tape = mw.Tape()
    x = tape.active(mw.zeros(8, shadow=1))
    tape.reflect(x, async_id=9)
    for action in tape.reverse, tape.clear:
        with pytest.raises(MPI.Exception, match=r"outstanding.*async_id=9"):
            action()
    mw.wait_async(9)
    tape.reverse()

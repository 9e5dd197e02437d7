"""reflect, reduce_shadow and gmove on GPU arrays, against the serial models."""

from math import prod

import numpy as np
import pytest
from mpi4py import MPI

import middleware as mw
from middleware.arrays.assignment import assignment_of, parties
from middleware.gpu.devices import assign, to_host
from middleware.gpu.launches import DeviceProgram
from middleware.requests.settings import settings
from middleware.testing import assert_array_equal
from middleware.transfer.work import Work
from support.assignments import numbered, random_keys
from support.halos import padded_shape, padded_with, random_options, reduced, reflected
from support.layouts import random_case

WORLD = MPI.COMM_WORLD
pytestmark = [pytest.mark.mpi_ranks(1, 2, 4), pytest.mark.usefixtures("cupy")]


def any_device(rng):
    """Mostly the GPU, but the ranks may differ."""
    return str(rng.choice(["cuda", "cuda", "cuda", "cpu"], WORLD.size)[WORLD.rank])


def ring(shadow=1, length=3, **options):
    return mw.zeros((length * WORLD.size,), shadow=shadow, device="cuda", **options)


def wrapped(whole, u):
    width = u.shadow[0][0]
    return whole.take(np.arange(-width, u.local_shape[0] + width) + u.indices()[0][0], mode="wrap")


@pytest.mark.parametrize("ndim", [1, 2, 3])
def test_random_halos(cupy, either_route, ndim):
    rng = np.random.default_rng([ndim, WORLD.size])
    for _ in range(6):
        case, dtype = random_case(rng, WORLD.size, ndim), rng.choice(["f8", "f4", "i2", "c16"])
        template, shape = case.template(mw.Nodes()), padded_shape(case, WORLD.rank)
        if rng.random() < 0.3:
            u = mw.Array(template, case.shadow, cupy.zeros((*shape, 2), dtype)[::-1, ..., 1])
        else:
            u = mw.zeros(template, dtype, case.shadow, rng.choice(["C", "F"]), any_device(rng))
        options = random_options(rng, case)
        for turn in 10, 20:
            whole = numbered(case.shape, turn).astype(dtype)
            u.padded = before = padded_with(case, WORLD.rank, whole, 9)
            u.reflect(**options)
            np.testing.assert_array_equal(
                to_host(u.padded), reflected(case, WORLD.rank, before, whole, **options)
            )
        terms = [rng.integers(4, size=padded_shape(case, rank)).astype(dtype) for rank in range(WORLD.size)]
        u.padded = terms[WORLD.rank]
        u.reduce_shadow(**options, async_id=1)
        mw.wait_async(1)
        np.testing.assert_array_equal(to_host(u.padded), reduced(case, WORLD.rank, terms, **options))


class Side:
    """A random distributed or local array, wherever it is, and the NumPy array that it should equal."""

    def __init__(self, rng, cupy, dtype):
        count = WORLD.size if rng.random() < 0.6 else int(rng.integers(1, WORLD.size + 1))
        case, device = random_case(rng, count), any_device(rng)
        self.model = rng.integers(1, 999, case.shape).astype(dtype)
        if rng.random() < 0.2:
            self.array = self.model.copy() if device == "cpu" else cupy.asarray(self.model, blocking=True)
        else:
            template = case.template(mw.Nodes()[WORLD.size - count :])
            self.array = mw.zeros(template, dtype, case.shadow, rng.choice(["C", "F"]), device)
            self.array.scatter(self.model)

    def check(self):
        if isinstance(self.array, mw.Array):
            assert_array_equal(self.array, self.model)
        else:
            np.testing.assert_array_equal(to_host(self.array), self.model)


def test_random_gmoves(cupy, either_route):
    rng = np.random.default_rng(WORLD.size)
    for _ in range(20):
        target = Side(rng, cupy, float)
        source = target if rng.random() < 0.25 else Side(rng, cupy, rng.choice(["f8", "f8", "i2"]))
        to, of = random_keys(rng, target.model.shape, source.model.shape)
        for _ in range(2):
            mw.gmove(target.array[to], source.array[of])
            target.model[to] = source.model[of].copy()
        target.check()


def test_transposed_gmoves_add_what_the_host_adds(either_route):
    rng = np.random.default_rng(WORLD.size)
    for _ in range(10):
        cases, devices = [random_case(rng, WORLD.size) for _ in range(2)], [any_device(rng), any_device(rng)]
        to, of = random_keys(rng, cases[0].shape, cases[1].shape)
        results = []
        for where in devices, ["cpu", "cpu"]:
            a, b = (
                mw.zeros(case.template(mw.Nodes()), device=one)
                for case, one in zip(cases, where, strict=True)
            )
            a.scatter(numbered(a.shape))
            b.padded = 5
            nodes = parties("gmove", a, b)
            forward = assignment_of("gmove", nodes, a[to], b[of])
            plan = forward.work().binding.plan.transposed()
            with Work(
                nodes._context, forward.label, plan, [a.padded], [b.padded], adds=True
            ).persistent() as back:
                back.Start()
                back.Wait()
            results.append(to_host(b.padded))
        np.testing.assert_array_equal(*results)


def test_scalars_gather_and_scatter(cupy):
    u, whole = ring(dtype="f4"), numbered((3 * WORLD.size,))
    u.scatter(cupy.asarray(whole, blocking=True) if WORLD.rank == 0 else None)
    mw.gmove(u[1:], u[0])
    mw.gmove(u[-1], 7)
    gathered = u.gather(None)
    assert type(gathered) is np.ndarray and gathered.tolist() == [0] * (whole.size - 1) + [7]
    cell = cupy.zeros(())
    mw.gmove(cell, u[-1])
    assert cell.get() == 7


def test_one_request_for_several_dtypes_on_both_sides(either_route):
    arrays = [ring(dtype="u1"), ring(2, dtype="c16"), mw.zeros((3 * WORLD.size,), "i2", 1), ring(dtype="f8")]
    whole = numbered((3 * WORLD.size,))
    for chosen in arrays, arrays[:2]:
        with mw.reflect_init(*chosen, periodic=True) as request:
            for turn in range(2):
                for u in chosen:
                    u.local = whole[u.indices()] + turn
                request.Start()
                request.Wait()
                for u in chosen:
                    np.testing.assert_array_equal(to_host(u.padded), wrapped(whole + turn, u))


@pytest.mark.parametrize("streams", [1, 3])
def test_rounds_follow_the_users_stream_with_no_wait_between(cupy, either_route, streams):
    u, rounds = ring(300, 400), 6
    wholes = numbered((rounds, *u.shape))
    values = cupy.asarray(np.ascontiguousarray(wholes[:, u.indices()[0]]), blocking=True)
    log = cupy.asarray(np.zeros((rounds, *u.padded.shape)), blocking=True)
    pool, last = [cupy.cuda.Stream(non_blocking=True) for _ in range(streams)], cupy.cuda.Event()
    for turn in range(rounds):
        with pool[turn % streams] as stream:
            stream.wait_event(last)
            u.local = values[turn]
            u.reflect(periodic=True)
            log[turn] = u.padded
            stream.record(last)
    last.synchronize()
    np.testing.assert_array_equal(log.get(), [wrapped(whole, u) for whole in wholes])


def test_a_request_waits_for_its_own_work_on_another_stream(cupy, either_route):
    u, total = ring(), 0
    first, second = (cupy.cuda.Stream(non_blocking=True) for _ in range(2))
    u.padded = np.ones(5)
    u.padded.get()
    for stream in first, second, first, second:
        with stream:
            u.reduce_shadow(periodic=True)
        total += 1
    with second:
        assert u.padded.get().tolist() == [1, 1 + total, 1, 1 + total, 1]


def test_a_dropped_request_keeps_its_buffers_until_the_gpu_is_done(cupy, either_route):
    u, whole = ring(), numbered((3 * WORLD.size,))
    u.local = whole[u.indices()]
    request = mw.reflect_init(u, periodic=True)
    request.Start()
    request.Wait()
    del request
    np.testing.assert_array_equal(u.padded.get(), wrapped(whole, u))


@pytest.mark.mpi_ranks(1, 2, 4, 8)
@pytest.mark.parametrize("operation", ["reflect", "reduce_shadow"])
def test_one_kernel_packs_and_one_unpacks(simulated, operation):
    u = mw.zeros((6, 6, 6), shadow=1, device="cuda")
    u.padded = 1
    before = simulated.RawKernel.launches
    getattr(u, operation)(periodic=True)
    assert simulated.RawKernel.launches - before == (1 if WORLD.size == 1 else 2)
    assert u.local.get().sum() == prod((u.local if operation == "reflect" else u.padded).shape)


@pytest.mark.mpi_ranks(2)
def test_ranks_that_differ_raise_and_write_nothing(either_route):
    u = ring(2)
    u.local = 1
    with mw.reflect_init(u, periodic=True) as wide, mw.reflect_init(u, width=1, periodic=True) as narrow:
        wide.Start()
        wide.Wait()
        u.local = 2
        request = narrow if WORLD.rank else wide
        with pytest.raises(ValueError, match="made another call"):
            request.Start()
            request.Wait()
    assert u.padded.get().tolist() == [1, 1, 2, 2, 2, 1, 1]


@pytest.mark.mpi_ranks(2)
def test_a_failed_launch_raises_on_both_ranks(either_route, monkeypatch):
    def fail(_):
        raise RuntimeError("launch failed")

    u = ring()
    u.reflect(periodic=True)
    u.local = 3
    with monkeypatch.context() as patch:
        if WORLD.rank:
            patch.setattr(DeviceProgram, "__call__", fail)
        with pytest.raises((RuntimeError, ValueError), match="launch failed" if WORLD.rank else "rank 1"):
            u.reflect(periodic=True)
    assert u.padded.get().tolist() == [0, 3, 3, 3, 0]
    u.reflect(periodic=True)
    assert u.padded.get().tolist() == [3] * 5


def test_check_mode_watches_the_sources(monkeypatch):
    monkeypatch.setitem(vars(settings()), "check", True)
    u = ring()
    u.reflect(periodic=True, async_id=1)
    assign(u.local[1:2], 5)
    mw.wait_async(1)
    u.reflect(periodic=True, async_id=1)
    u.local = 5
    with pytest.raises(RuntimeError, match="wrote to a source cell"):
        mw.wait_async(1)

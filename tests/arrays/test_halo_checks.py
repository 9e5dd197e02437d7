"""What MIDDLEWARE_CHECK=1 catches in halo exchanges."""

import sys
import time

import numpy as np
import pytest
from mpi4py import MPI

import middleware as mw
from middleware.requests.settings import settings

WORLD = MPI.COMM_WORLD
ODD = WORLD.rank == 1
pytestmark = pytest.mark.mpi_ranks(2, 4)


@pytest.fixture
def u(monkeypatch):
    monkeypatch.setitem(vars(settings()), "check", True)
    return mw.zeros((16, 4), shadow=2)


@pytest.mark.parametrize("odd", [{"width": 1}, {"periodic": True}, {"orthogonal": True}, {"wall": 0}])
def test_arguments_that_differ_raise_everywhere(u, odd):
    u.reflect()
    for collective in u.reflect, u.reduce_shadow, lambda **options: mw.reflect_init(u, **options):
        with pytest.raises(ValueError, match=f"differ in {next(iter(odd))}.*rank 1"):
            collective(**odd if ODD else {})
    u.reflect()


def test_other_operations_arrays_and_errors_raise_everywhere(u):
    v = mw.zeros(u.template, shadow=2)
    with pytest.raises(ValueError, match="differ in operation"):
        u.reduce_shadow() if ODD else u.reflect()
    with pytest.raises(ValueError, match="differ in array"):
        v.reflect() if ODD else u.reflect()
    with pytest.raises(ValueError, match="exceeds"):
        u.reflect(3 if ODD else 2)


def test_async_arguments_that_differ_raise_at_the_wait(u):
    u.reflect(width=(0, 1 + ODD), async_id=41)
    with pytest.raises(ValueError, match=r"differ in width.*rank 1"):
        mw.wait_async(41)
    mw.wait_async(41)


def test_async_calls_may_still_start_in_any_order(u):
    v = mw.zeros(u.template, shadow=2)
    u.local, v.local = 1, 2
    for each in (u, v) if ODD else (v, u):
        each.reflect(periodic=True, async_id=0)
    mw.wait_async(0)
    assert (u.padded == 1).all() and (v.padded == 2).all()


def test_a_source_written_before_the_wait_is_caught(u):
    u.reflect(width=(1, 0), periodic=True, async_id=42)
    u.local[1:-1] = 1
    mw.wait_async(42)
    u.reflect(width=(1, 0), periodic=True, async_id=42)
    u.local[0, 0] = 1
    with pytest.raises(RuntimeError, match="wrote to a source"):
        mw.wait_async(42)
    mw.wait_async(42)


def test_a_source_written_during_a_persistent_reflect_is_caught(u):
    with mw.reflect_init(u, width=(1, 0), periodic=True) as request:
        request.Start()
        u.local[0, 0] = 1
        with pytest.raises(RuntimeError, match="wrote to a source"):
            request.Wait()
        request.Start()
        u.local[1:-1] = 2
        request.Wait()


def test_ranks_may_differ_in_blocking_async_and_persistent(u):
    v = mw.zeros(u.template)
    u.local = 3
    forms = [
        (lambda **how: u.reflect(periodic=True, **how), mw.reflect_init(u, periodic=True)),
        (lambda **how: mw.gmove(v, u, **how), mw.gmove_init(v, u)),
    ]
    for call, request in forms:
        for turn in range(3):
            form = (WORLD.rank + turn) % 3
            if form == 2:
                request.Start()
                request.Wait()
            else:
                call(async_id=5 if form else None)
                mw.wait_async(5)
    assert (u.padded == 3).all() and (v.local == 3).all()


def test_a_late_rank_that_started_in_another_order_is_no_mismatch(u):
    v = mw.zeros(u.template, shadow=2)
    if ODD:
        v.reflect(async_id=1)
        u.reflect(async_id=2)
        mw.reduction(1)
        mw.wait_async(1, 2)
    else:
        time.sleep(0.3)
        u.reflect()
        v.reflect()
        mw.reduction(1)


@pytest.mark.parametrize("other", ["gmove", "reduction", "gather", "scatter"])
def test_a_reflect_against_another_operation_raises_everywhere(u, other):
    v = mw.zeros(u.template)
    calls = {
        "gmove": lambda: mw.gmove(v, u),
        "reduction": lambda: mw.reduction(np.zeros(3)),
        "gather": u.gather,
        "scatter": lambda: u.scatter(None),
    }
    with pytest.raises(ValueError, match=f"differ in operation: reflect on rank.*; {other} on rank 1"):
        calls[other]() if ODD else u.reflect()
    u.reflect()
    assert mw.reduction(1) == WORLD.size


def test_async_calls_on_different_arrays_raise_at_the_wait(u):
    v = mw.zeros(u.template, shadow=2)
    (v if ODD else u).reflect(width=0, async_id=7)
    with pytest.raises(ValueError, match=r"differ in array.*rank 1"):
        mw.wait_async(7)


def test_a_bad_async_call_makes_the_others_raise(u):
    with pytest.raises(ValueError, match="exceeds"):
        u.reflect(3 if ODD else 0, async_id=8)
        mw.wait_async(8)


@pytest.mark.parametrize(
    ("name", "odd"),
    [("shape", {"shape": (16, 5)}), ("dtype", {"dtype": int}), ("dist", {"dist": ("cyclic", "*")})],
)
def test_arrays_that_differ_raise_everywhere(u, name, odd):
    def make(shape=(16, 4), dist=("block", "*"), dtype=float):
        return mw.zeros(mw.Template(shape, dist), dtype)

    with pytest.raises(ValueError, match=f"differ in {name}.*rank 1"):
        make(**odd if ODD else {})


def test_with_checks_off_a_repeated_reflect_runs_no_python(monkeypatch):
    monkeypatch.setitem(vars(settings()), "check", False)
    u, calls = mw.zeros(mw.Template((4, 4), onto=MPI.COMM_SELF), shadow=1), []
    u.reflect(periodic=True)
    sys.setprofile(lambda frame, event, _: event == "call" and calls.append(frame.f_code.co_filename))
    try:
        u.reflect(periodic=True)
    finally:
        sys.setprofile(None)
    assert not [path for path in calls if "arrays" in path or "settings" in path]  # other requests advance

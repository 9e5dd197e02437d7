"""What MIDDLEWARE_CHECK=1 catches in halo exchanges."""

from dataclasses import replace

import pytest
from mpi4py import MPI

import middleware as mw
from middleware.arrays import array, schedules
from middleware.runtime.settings import settings

WORLD = MPI.COMM_WORLD
ODD = WORLD.rank == 1
pytestmark = pytest.mark.mpi_ranks(2, 4)


@pytest.fixture
def u(monkeypatch):
    checking = replace(settings(), check=True)
    for module in array, schedules:
        monkeypatch.setattr(module, "settings", lambda: checking)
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

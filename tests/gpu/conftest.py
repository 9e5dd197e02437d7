"""These tests run on the stand-in, or with GPU_TESTS=device (see ci/gpu) on CuPy and a real GPU."""

import os
import sys
from contextlib import nullcontext
from dataclasses import replace

import pytest

from support.gpu import cupy as stand_in
from support.gpu.machine import machine

ON_DEVICE = os.environ.get("GPU_TESTS") == "device"


@pytest.fixture
def cupy(monkeypatch):
    if ON_DEVICE:
        import cupy

        return cupy
    monkeypatch.setitem(sys.modules, "cupy", stand_in)
    stand_in.cuda._as_at_start()
    return stand_in


@pytest.fixture
def simulated(cupy):
    if ON_DEVICE:
        pytest.skip("needs the stand-in")
    return cupy


@pytest.fixture(params=["staged", "direct"])
def either_route(request, monkeypatch):
    """Directly means by MPI, so the mailbox is left out. The stand-in then lets MPI read its pages."""
    from middleware.requests.settings import settings
    from middleware.transfer import device_staging, hosts

    direct = request.param == "direct"
    if direct and ON_DEVICE and not settings().gpu_aware_mpi:
        pytest.skip("needs a GPU-aware MPI and MIDDLEWARE_GPU_AWARE_MPI=1")
    chosen = replace(settings(), gpu_aware_mpi=direct)
    monkeypatch.setattr(device_staging, "settings", lambda: chosen)
    if direct:
        monkeypatch.setattr(hosts.Host, "neighbour", lambda *_: None)
    with machine().reachable() if direct and not ON_DEVICE else nullcontext():
        yield request.param

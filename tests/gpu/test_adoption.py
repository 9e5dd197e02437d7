"""Making arrays on a GPU and from tensors, and the errors on the way."""

import os
import sys
from types import SimpleNamespace

import numpy as np
import pytest
from mpi4py import MPI

import middleware as mw
from middleware.gpu.devices import to_host
from support.gpu.torch import Tensor, torch_with

WORLD = MPI.COMM_WORLD
SHAPE = (3 * WORLD.size,)
pytestmark = pytest.mark.mpi_ranks(1, 2)


def test_a_cupy_array_is_used_in_place(cupy):
    data = cupy.asarray(np.array([0.0, 1, 2, 3, 0]), blocking=True)
    u = mw.Array.from_local(data, 1)
    u.reflect(periodic=True)
    assert u.padded is data and data.get().tolist() == [3, 1, 2, 3, 1]
    assert u.device == f"cuda:{data.device.id}" and mw.zeros(SHAPE).device == "cpu"
    with pytest.raises(ValueError, match=r"data is on cuda:\d, not device='cpu'"):
        mw.Array(u.template, 1, data, device="cpu")


def test_every_spelling_of_a_device(simulated):
    for device in 1, np.int32(1), "cuda:1", simulated.cuda.Device(1):
        u = mw.zeros(SHAPE, shadow=1, device=device)
        u.local = [1, 2, 3]
        u.reflect(periodic=True)
        assert (u.device, u.padded.get().tolist()) == ("cuda:1", [3, 1, 2, 3, 1])
    with simulated.cuda.Device(1):
        assert mw.zeros(SHAPE, device="cuda").device == "cuda:1"
    with pytest.raises(ValueError, match=r"on GPUs \[0, 1\]"):
        mw.gmove(u, mw.zeros(SHAPE, device=0))


@pytest.mark.parametrize(
    ("options", "kind", "text"),
    [
        ({"device": "gpu"}, ValueError, "device='gpu': pass 'cpu', 'cuda'"),
        ({"device": -1}, ValueError, "device=-1"),
        ({"device": True}, ValueError, "device=True"),
        ({"device": 99}, ValueError, "this rank sees"),
        ({"device": "cuda", "dtype": "S3"}, TypeError, "cannot be on a GPU"),
        ({"device": "cuda", "dtype": ">f8"}, TypeError, "cannot be on a GPU"),
    ],
)
def test_one_ranks_bad_request_raises_on_all(cupy, options, kind, text):
    with pytest.raises(kind, match=text):
        mw.zeros(SHAPE, **(options if WORLD.rank == 0 else {}))


def test_without_cupy_or_a_gpu_every_rank_is_told(simulated, monkeypatch):
    def no_driver():
        raise RuntimeError("cudaErrorInsufficientDriver")

    device = "cuda" if WORLD.rank == 0 else None
    monkeypatch.setattr(simulated.cuda.runtime, "getDeviceCount", no_driver)
    with pytest.raises(RuntimeError, match=r"CUDA finds no GPU \(cudaErrorInsufficientDriver\)"):
        mw.zeros(SHAPE, device=device)
    monkeypatch.setitem(sys.modules, "cupy", None)
    with pytest.raises(ImportError, match=r"need CuPy.*\[cuda12\]"):
        mw.zeros(SHAPE, device=device)


def test_host_arrays_never_import_cupy(monkeypatch):
    asked = []
    monkeypatch.delitem(sys.modules, "cupy", raising=False)
    spy = SimpleNamespace(find_spec=lambda name, *_: asked.append(name))
    monkeypatch.setattr(sys, "meta_path", [spy, *sys.meta_path])
    u = mw.zeros(SHAPE, shadow=1)
    u.reflect(periodic=True)
    mw.gmove(u, 1)
    assert u.gather(None).all() and "cupy" not in asked


def test_work_is_ordered_on_pytorchs_stream(simulated, monkeypatch):
    stream = simulated.cuda.Stream(non_blocking=True)
    monkeypatch.setitem(sys.modules, "torch", torch_with(stream))
    data = simulated.asarray(np.zeros(5), blocking=True)
    u = mw.Array.from_local(Tensor(data), 1)
    for value in 1, 2:
        with stream:  # only PyTorch knows of this stream when the library runs
            data[1:-1] = value
        u.reflect(periodic=True)
        with stream:
            assert data.get().tolist() == [value] * 5


@pytest.mark.frameworks
@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_real_tensors_are_used_in_place(device):
    torch = pytest.importorskip("torch")
    if device == "cuda" and not (os.environ.get("GPU_TESTS") == "device" and torch.cuda.is_available()):
        pytest.skip("needs a GPU and ci/gpu")
    with torch.cuda.stream(torch.cuda.Stream() if device == "cuda" else None):
        tensor = torch.zeros(5, 2, device=device)[:, 1]
        u = mw.Array.from_local(tensor, 1)
        tensor[1:-1] = torch.arange(1, 4)
        u.reflect(periodic=True)
        assert tensor.tolist() == to_host(u.padded).tolist() == [3, 1, 2, 3, 1]
        whole = torch.zeros(SHAPE, device=device)
        mw.gmove(whole, u)
        mw.gmove(u[::-1], whole)
        assert tensor[1:-1].tolist() == [3, 2, 1]
    with pytest.raises(ValueError, match=r"pass padded\.detach\(\)"):
        mw.Array.from_local(torch.zeros(5, device=device, requires_grad=True), 1)
    with pytest.raises(TypeError, match="bfloat16"):
        mw.Array.from_local(torch.zeros(5, dtype=torch.bfloat16, device=device), 1)

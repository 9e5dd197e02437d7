"""The GPU kernel against NumPy."""

import ctypes
import os
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest

from middleware.binding.programs import numpy_program
from middleware.geometry.plan import Loop, Section
from middleware.gpu.boxes import boxes_of, rivals_of
from middleware.gpu.devices import pinned_bytes
from middleware.gpu.launches import KERNEL_NAME, OPTIONS, DeviceProgram, kernel_source
from support.programs import ADD, COPY, lowered, on_host

EXTENT = 13


def random_section(rng, ndim, shape, distinct):
    """Unless `distinct`, loops may share an axis or stand still, and so name a cell many times."""
    axes = rng.permutation(ndim) if distinct else rng.integers(ndim, size=len(shape))
    steps = rng.choice([1, 1, 1, -1, 2, 1 if distinct else 0], len(shape))
    loops = tuple(Loop(int(axis), int(step), n) for axis, step, n in zip(axes, steps, shape, strict=True))
    origin = []
    for axis in range(ndim):
        reaches = [loop.step * (loop.length - 1) for loop in loops if loop.axis == axis]
        low, high = sum(min(0, each) for each in reaches), sum(max(0, each) for each in reaches)
        origin.append(int(rng.integers(-low, EXTENT - high)))
    return Section(0, tuple(origin), loops)


def twins(rng, cupy, ndim, dtype):
    """An array with gaps and reversed axes, on the host and on the GPU. Its sums depend on their order."""
    steps = rng.choice([1, 1, 1, 2, -1], ndim).tolist()
    shape, kind = [EXTENT * abs(step) for step in steps], np.dtype(dtype).kind
    values = (
        rng.normal(size=shape) * (1 + 2j if kind == "c" else 1)
        if kind in "fc"
        else rng.integers(2**62, size=shape)
    )
    values, key = values.astype(dtype), tuple(slice(None, None, step) for step in steps)
    return values[key], cupy.asarray(values, blocking=True)[key]


def run_both(pairs, add):
    """`pairs` has a (twins, section) for each end of each step."""
    host, gpu = ([[(both[k], at) for both, at in ends] for ends in pairs] for k in (0, 1))
    on_host(numpy_program, host, ADD if add else COPY)
    device_program(gpu, add)()


def device_program(moves, add):
    return DeviceProgram(*lowered(moves), add)


@pytest.mark.parametrize("dtype", ["?", "u1", "f2", "f4", "f8", "c8", "c16"])
def test_copies_match_numpy(cupy, dtype):
    for seed in range(12):
        rng = np.random.default_rng(seed)
        ndim, pairs = int(rng.integers(1, 4)), []
        for _ in range(3):
            shape = rng.integers(1, 4, ndim).tolist()
            pairs.append(
                [
                    (twins(rng, cupy, ndim, dtype), random_section(rng, ndim, shape, one))
                    for one in (True, False)
                ]
            )
        run_both(pairs, add=False)
        for ((expected, target), _), _ in pairs:
            np.testing.assert_array_equal(target.get(), expected, f"seed {seed}")


@pytest.mark.parametrize("dtype", ["i1", "u2", "i4", "i8", "f2", "f4", "f8", "c8", "c16"])
def test_sums_into_overlapping_sections_match_numpy(cupy, dtype):
    for seed in range(25):
        rng = np.random.default_rng(seed)
        ndim = int(rng.integers(1, 3))
        target, source = twins(rng, cupy, ndim, dtype), twins(rng, cupy, ndim, dtype)
        shapes = [rng.integers(1, 4, rng.integers(4)).tolist() for _ in range(8)]
        run_both(
            [
                [(end, random_section(rng, ndim, shape, False)) for end in (target, source)]
                for shape in shapes
            ],
            True,
        )
        tolerance = 100 * np.finfo(dtype).eps if np.dtype(dtype).kind in "fc" else 0
        if tolerance:  # within a step, the kernel has an order of its own
            np.testing.assert_allclose(
                target[1].get(), target[0], tolerance, tolerance, err_msg=f"seed {seed}"
            )
        else:
            np.testing.assert_array_equal(target[1].get(), target[0], f"seed {seed}")


@pytest.mark.parametrize("dtype", ["f2", "f4", "f8"])
def test_sums_are_made_in_the_order_of_the_steps(cupy, dtype):
    rng = np.random.default_rng(0)
    target, source = twins(rng, cupy, 3, dtype), twins(rng, cupy, 3, dtype)
    run_both(
        [[(end, random_section(rng, 3, (7, 7, 7), True)) for end in (target, source)] for _ in range(12)],
        True,
    )
    assert target[1].get().tobytes() == target[0].tobytes()


def row(array, start, length, step=1):
    return array, Section(0, (start,), (Loop(0, step, length),))


def test_two_views_of_one_memory_get_both_sums(cupy):
    target, ones = cupy.zeros((6,)), cupy.asarray(np.ones(4))
    device_program([(row(view, 0, 4), row(ones, 0, 4)) for view in (target, target[::-1])], add=True)()
    assert target.get().tolist() == [1, 1, 2, 2, 1, 1]


def test_terms_may_be_misaligned_or_subnormal(cupy):
    terms = pinned_bytes(13)[1:].view("f4")
    terms[:] = 1.5, 1e-42, -3
    target = cupy.zeros((3,), "f4")
    program = device_program([(row(target, 0, 3), row(terms, 0, 3))], add=True)
    program()
    assert target.get().tobytes() == terms.tobytes()


def test_sections_that_interleave_or_lie_apart_are_not_rivals(cupy):
    array = cupy.zeros((40,))
    targets = [row(array, 0, 5, 2), row(array, 1, 5, 2), row(array, 20, 5), row(array, 8, 13)]
    steps, arrays = lowered([(cells, cells) for cells in targets])
    boxes = [box for step in steps for box in boxes_of(step.target, step.source, arrays, add=True)]
    assert rivals_of(boxes, arrays) == [[3], [3], [3], [0, 1, 2]]


def test_a_section_outside_its_array_is_refused(cupy):
    array = cupy.zeros((4,))
    for step in (row(array, 2, 3), row(array, 0, 3)), (row(array, 0, 2), row(array, 0, 2, -1)):
        with pytest.raises(IndexError, match="outside its array"):
            device_program([step], add=False)


def test_the_stand_in_catches_races_stale_memory_and_host_accesses(simulated, mpiexec):
    def fault_of(*steps):
        program = device_program(steps, add=False)
        with pytest.raises(RuntimeError) as caught:
            program()
            simulated.cuda.get_current_stream().synchronize()
        return str(caught.value)

    a, b = simulated.zeros((4,)), simulated.zeros((4,))
    assert "race" in fault_of((row(a, 0, 3), row(b, 0, 3)), (row(a, 2, 2), row(b, 0, 2)))
    assert "not pinned" in fault_of((row(a, 0, 4), row(np.zeros(4), 0, 4)))
    device_program([(row(a, 0, 4), row(pinned_bytes(32).view(float), 0, 4))], add=False)()
    with pytest.raises(RuntimeError, match="not allocated"):
        a.get()
    with pytest.raises(TypeError):
        memoryview(a)
    peek = "import ctypes; from support.gpu import cupy; a = cupy.zeros((4,)); print(1, flush=True); "
    job = mpiexec(1, "-c", peek + "ctypes.string_at(a.data.ptr, 8)", cwd=Path(__file__).parents[1])
    assert job.stdout.startswith("1") and job.returncode


@pytest.mark.parametrize("architecture", [75, 90, 120])
def test_nvrtc_compiles_the_kernel(architecture):
    folders = find_spec("nvidia").submodule_search_locations if find_spec("nvidia") else []
    paths = [path for folder in folders for path in Path(folder).glob("cuda_nvrtc/lib/libnvrtc.so.12")]
    if not paths and os.environ.get("GPU_TESTS") != "nvrtc":
        pytest.skip("needs the nvrtc extra")
    nvrtc, program, size = ctypes.CDLL(str(paths[0])), ctypes.c_void_p(), ctypes.c_size_t()
    for builtins in paths[0].parent.glob("libnvrtc-builtins.so.*"):
        ctypes.CDLL(str(builtins))

    def fetch(what):
        getattr(nvrtc, f"nvrtcGet{what}Size")(program, ctypes.byref(size))
        result = ctypes.create_string_buffer(size.value)
        getattr(nvrtc, f"nvrtcGet{what}")(program, result)
        return result.raw

    options = [*OPTIONS, "-ftz=true", f"-arch=sm_{architecture}"]
    assert (
        nvrtc.nvrtcCreateProgram(ctypes.byref(program), kernel_source().encode(), b"moves.cu", 0, None, None)
        == 0
    )
    status = nvrtc.nvrtcCompileProgram(
        program, len(options), (ctypes.c_char_p * len(options))(*map(str.encode, options))
    )
    assert (status, fetch("ProgramLog").strip(b"\0").decode()) == (0, "")
    assert KERNEL_NAME.encode() in fetch("CUBIN")
    assert b"ftz" not in fetch("PTX") and b"atom." not in fetch("PTX")
    nvrtc.nvrtcDestroyProgram(ctypes.byref(program))

"""The compiled kernels against their NumPy oracle."""

import numpy as np
import pytest

from middleware.binding import _core
from middleware.binding.programs import build_program, numpy_program
from middleware.geometry.plan import Loop, Section
from support.programs import ADD, COPY, DRAIN, lowered, on_host

ADDABLE = ["i1", "u2", "i4", "u8", "f4", "f8", "g", "c8", "c16", "G"]


def compiled(steps):
    program = build_program(steps)
    assert isinstance(program, _core.Program)
    return program


def random_array(rng, ndim, dtype):
    """Extents of 9, in any axis order, with gaps and reversed axes."""
    steps = rng.choice([1, 1, 1, 2, -1], ndim)
    shape = [9 * abs(step) for step in steps]
    dtype = np.dtype(dtype)
    if dtype.kind in "SV":
        memory = rng.integers(1, 255, [*shape, dtype.itemsize], np.uint8).view(dtype)[..., 0]
    else:
        memory = (rng.integers(0, 250, shape) * (1 + 2j if dtype.kind == "c" else 1)).astype(dtype)
    view = memory[tuple(slice(None, None, step) for step in steps)]
    return view.transpose(rng.permutation(ndim)) if rng.random() < 0.4 else view


def random_section(rng, shape, repeats):
    origin, loops = [], []
    for axis, length in enumerate(shape):
        step = int(rng.choice([1, 1, 1, 2, -1, -2, 0 if repeats else 1]))
        reach = step * (length - 1)
        origin.append(int(rng.integers(max(0, -reach), 9 - max(0, reach))))
        loops.append(Loop(axis, step, length))
    return Section(0, tuple(origin), tuple(loops))


@pytest.mark.parametrize(
    ("dtype", "add"),
    [
        *((dtype, True) for dtype in ADDABLE),
        *((d, False) for d in ["u1", "f2", "f4", "f8", "c16", "S3", "M8[s]"]),
    ],
)
def test_packing_unpacking_and_direct_moves_match_numpy(dtype, add):
    for seed in range(40):
        results = []
        for build in compiled, numpy_program:
            rng = np.random.default_rng(seed)
            ndim = rng.integers(1, 4)
            shape = rng.integers(1, 6, ndim).tolist()
            source = random_array(rng, ndim, dtype)
            sources = [(source, random_section(rng, shape, True)) for _ in range(3)]
            targets = [(random_array(rng, ndim, dtype), random_section(rng, shape, add)) for _ in range(6)]
            buffer = np.zeros(1 + 3 * np.prod(shape) * source.itemsize, np.uint8)[1:]
            on_host(build, [(None, cells) for cells in sources], COPY, buffer)
            on_host(build, [(cells, None) for cells in targets[:3]], ADD if add else COPY, buffer)
            on_host(build, list(zip(targets[3:], sources, strict=True)), ADD if add else COPY)
            results.append([buffer.view(dtype), *(array for array, _ in targets)])
        for found, oracle in zip(*results, strict=True):
            np.testing.assert_array_equal(found, oracle, f"seed {seed}")


@pytest.mark.parametrize("dtype", ["f2", ">f8", ">i4", "m8[s]", "f8"])
def test_a_target_named_twice_gets_both_terms(dtype):
    target, source = np.array([10, 20]).astype(dtype), np.array([1, 2, 3]).astype(dtype)
    step = ((target, Section(0, (1,), (Loop(0, 0, 3),))), (source, Section(0, (0,), (Loop(0, 1, 3),))))
    on_host(build_program, [step], ADD)
    assert target.astype(int).tolist() == [10, 26]


@pytest.mark.parametrize(
    "section",
    [
        Section(0, (4, 0), ()),
        Section(0, (0, -1), ()),
        Section(0, (0,), ()),
        Section(0, (0, 0), (Loop(0, 1, 5),)),
        Section(0, (2, 0), (Loop(0, -1, 4),)),
        Section(0, (0, 0), (Loop(1, 3, 2), Loop(1, 1, 3))),
        Section(0, (0, 0), (Loop(2, 1, 2),)),
        Section(0, (0, 0), (Loop(0, 2**62, 5),)),
        Section(0, (0, 0), (Loop(0, 1, 0),)),
        Section(0, (0, 0), (Loop(0, 0, 2**40), Loop(0, 0, 2**40))),
    ],
)
def test_a_section_outside_its_array_is_refused_when_bound(section):
    cells = (np.zeros((4, 5)), section)
    for step in (cells, None), (None, cells):
        with pytest.raises((IndexError, ValueError), match=r"outside|axes|empty|too many"):
            build_program(lowered([step])[0])


def test_short_buffers_and_read_only_targets_are_refused():
    four = Section(0, (0,), (Loop(0, 1, 4),))
    with pytest.raises(ValueError, match="31 bytes cannot hold 32"):
        on_host(build_program, [(None, (np.zeros(4), four))], COPY, bytearray(31))
    with pytest.raises(ValueError, match="read-only"):
        _core.Work((np.zeros(4), np.frombuffer(bytes(32))), 1, 2)


@pytest.mark.parametrize("build", [compiled, numpy_program])
def test_one_program_runs_on_any_memory_of_its_layout(build):
    rng = np.random.default_rng(0)
    first, last = (Section(0, (k, 0), (Loop(1, 1, 5),)) for k in (0, 3))
    program = build(lowered([((like := np.zeros((8, 5))[::-2], first), (like, last))])[0])
    for _ in range(3):
        array = rng.random((8, 5))[::-2]
        program(bytearray(), _core.Work((array,), 0, 1))
        assert (array[0] == array[3]).all() and not like.any()


@pytest.mark.parametrize("dtype", ["f4", "f8", "c8", "c16"])
@pytest.mark.parametrize("width", [1, 2, 3, 40])
def test_draining_adds_and_zeroes_the_source(dtype, width):
    array = np.arange(3 * 4 * width).reshape(3, -1).astype(dtype)
    expected = array.copy()
    expected[:, width : 3 * width] += array[:, np.r_[3 * width : 4 * width, :width]]
    expected[:, :width] = expected[:, 3 * width :] = 0
    faces = [(array, Section(0, (0, k * width), (Loop(0, 1, 3), Loop(1, 1, width)))) for k in range(4)]
    on_host(compiled, [(faces[1], faces[3]), (faces[2], faces[0])], ADD | DRAIN)
    np.testing.assert_array_equal(array, expected)


@pytest.mark.parametrize("width", [1, 2, 3, 40])
def test_taking_packs_and_zeroes_the_source(width):
    array, packed = np.arange(1.0, 151).reshape(3, 50), np.zeros((3, width))
    before = array.copy()
    on_host(
        compiled, [(None, (array, Section(0, (0, 1), (Loop(0, 1, 3), Loop(1, 1, width)))))], DRAIN, packed
    )
    np.testing.assert_array_equal(packed, before[:, 1 : 1 + width])
    before[:, 1 : 1 + width] = 0
    np.testing.assert_array_equal(array, before)

import errno
import os
import resource
from pathlib import Path

import numpy as np
import pytest
from mpi4py import MPI

import middleware as mw
from middleware.files import fields
from support.assignments import numbered
from support.files import holding, on_first
from support.halos import padded_with
from support.layouts import random_case

pytestmark = pytest.mark.mpi_ranks(1, 2, 3, 4)
WORLD = MPI.COMM_WORLD
RANK, SIZE = WORLD.rank, WORLD.size
FIRST_RELEASE = Path(__file__).parents[1] / "data" / "checkpoint-0.1.npy"


@pytest.fixture
def path(mpi_tmp_path):
    return mpi_tmp_path / "u.npy"


@pytest.mark.parametrize("seed", range(3))
def test_any_layout_and_memory_against_numpy(path, seed, monkeypatch):
    rng = np.random.default_rng(seed)
    for turn in range(6):
        monkeypatch.setattr(fields, "SLAB_BYTES", int(rng.choice([40, 100, 1 << 20])))
        nodes = mw.Nodes()[int(turn == 5 and SIZE > 1) :]
        case = random_case(rng, nodes.size)
        whole, data = numbered(case.shape), None
        if nodes.is_member:
            padded = padded_with(case, nodes.rank, whole, -1)
            strided = np.empty((*padded.shape, 2))[::-1, ..., 1]
            data = [padded, np.asfortranarray(padded), strided][(turn + RANK) % 3]
            data[...] = padded
        u = mw.Array(case.template(nodes), case.shadow, data)
        u.save(path)
        WORLD.Barrier()
        np.testing.assert_array_equal(np.load(path), whole, strict=True)
        on_first(np.save, path, np.array(whole + 500, "<>"[turn // 2 % 2] + "f8", order="CF"[turn % 2]))
        u.load(str(path))
        if nodes.is_member:
            np.testing.assert_array_equal(u.padded, padded_with(case, nodes.rank, whole + 500, -1))
    assert os.listdir(path.parent) == ["u.npy"]


@pytest.mark.filterwarnings("ignore:Stored array in format 3.0")
@pytest.mark.parametrize("dtype", ["?", ">i2", "c8", "U3", "M8[s]", [("ω", "f4"), ("n", ">u2", (2,))]])
def test_dtypes_in_both_byte_orders(path, dtype):
    whole = np.arange(15).reshape(5, 3).astype(dtype)
    holding(whole).save(path)
    np.testing.assert_array_equal(np.load(path), whole, strict=True)
    on_first(np.save, path, whole.astype(whole.dtype.newbyteorder()))
    u = mw.zeros(whole.shape, dtype)
    u.load(path)
    np.testing.assert_array_equal(u.gather(None), whole, strict=True)


@pytest.mark.parametrize("key", [np.s_[:, :, -1], np.s_[::-2, 1:, ::3], np.s_[4, 2, 1, ...]])
def test_a_section(path, key):
    whole = numbered((5, 3, 4), 1)
    holding(whole, order="F")[key].save(path)
    np.testing.assert_array_equal(np.load(path), whole[key], strict=True)
    assert np.load(path).flags.c_contiguous
    (u := mw.zeros(whole.shape))[key].load(path)
    np.testing.assert_array_equal(u.gather(None), np.where(np.isin(whole, whole[key]), whole, 0))


def test_an_empty_array(path):
    u = mw.zeros((0, 4))
    u.save(path)
    u.load(path)
    assert np.load(path).shape == (0, 4)


def test_a_file_of_the_first_release_still_loads():
    u = mw.zeros(mw.Template((5, 3), ["cyclic", "*"]))
    u.load(FIRST_RELEASE)
    np.testing.assert_array_equal(u.gather(None), numbered((5, 3)))


@pytest.mark.parametrize("name", ["nfs:run 12:30/ü:1", "n" * 255])
def test_names_are_taken_as_they_are(path, name):
    path = path.parent / name
    on_first(path.parent.mkdir, exist_ok=True)
    holding(numbered(7)).save(os.fsencode(path))
    u = mw.zeros(7)
    u.load(path)
    np.testing.assert_array_equal(u.gather(None), numbered(7))


def cut(path, keep):
    np.save(path, np.ones((4, 3)))
    path.write_bytes(path.read_bytes()[:keep])


@pytest.mark.parametrize(
    ("spoil", "error", "cause"),
    [
        (lambda path: None, FileNotFoundError, "No such file"),
        (Path.mkdir, IsADirectoryError, "directory"),
        (os.mkfifo, OSError, "Not a regular file"),
        (lambda path: cut(path, -1), ValueError, "truncated"),
        (lambda path: cut(path, 30), ValueError, "truncated"),
        (lambda path: cut(path, 0), ValueError, "truncated"),
        (lambda path: path.write_text("not an array at all"), ValueError, "not a .npy file"),
        (lambda path: np.save(path, np.ones((3, 4))), ValueError, r"shape \(3, 4\), not \(4, 3\)"),
        (lambda path: np.save(path, np.ones((4, 3), "i8")), ValueError, "dtype int64, not float64"),
        (lambda path: np.save(path, np.full((4, 3), None)), ValueError, "pickled"),
    ],
)
def test_a_bad_file_raises_on_every_rank(path, spoil, error, cause):
    on_first(spoil, path)
    u = mw.zeros((4, 3))
    with pytest.raises(error, match=cause) as caught:
        u.load(path)
    assert str(path) in str(caught.value)
    assert not u.local.any()


def test_bad_places_to_save(path):
    u = mw.zeros(4)
    with pytest.raises(FileNotFoundError, match=r"missing/u\.npy"):
        u.save(path.parent / "missing" / "u.npy")
    with pytest.raises(IsADirectoryError):
        u.save(path.parent)
    with pytest.raises(TypeError, match="path=3"):
        u.save(path if RANK else 3)
    if SIZE > 1:
        with pytest.raises(ValueError, match="differ in path"):
            u.save(f"{path}{RANK}")
    assert not os.listdir(path.parent)


def test_a_write_that_fails_on_one_rank_keeps_the_earlier_file(path):
    u = holding(numbered(1000))
    u.save(path)
    u.local = 0
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    try:
        if RANK == SIZE - 1:
            resource.setrlimit(resource.RLIMIT_FSIZE, (7900, limits[1]))
        with pytest.raises(OSError, match=r"u\.npy") as caught:
            u.save(path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    WORLD.Barrier()
    assert caught.value.errno == errno.EFBIG
    assert os.listdir(path.parent) == ["u.npy"]
    np.testing.assert_array_equal(np.load(path), numbered(1000))

"""Bad input raises on every rank, and leaves arrays and files as they were."""

import errno
import json
import os
import resource
import shutil

import numpy as np
import pytest
from mpi4py import MPI

import middleware as mw
from support.assignments import numbered
from support.files import holding, on_first, refused

pytestmark = pytest.mark.mpi_ranks(2)
RANK, SIZE = MPI.COMM_WORLD.rank, MPI.COMM_WORLD.size


@pytest.fixture
def path(mpi_tmp_path):
    state = {"a": holding(numbered(4, 1)), "z": holding(numbered((4, 3))), "table": np.ones(9), "step": 1}
    mw.save(mpi_tmp_path / "restart", state)
    return mpi_tmp_path / "restart"


def cut(name, keep):
    return lambda path: (path / name).write_bytes((path / name).read_bytes()[:keep])


def edited(**changes):
    def edit(path):
        (path / "state.json").write_text(json.dumps(json.loads((path / "state.json").read_text()) | changes))

    return edit


@pytest.mark.parametrize(
    ("spoil", "error", "message"),
    [
        (shutil.rmtree, FileNotFoundError, "restart'"),
        (lambda path: (path / "state.json").unlink(), FileNotFoundError, "state.json"),
        (lambda path: (path / "z.npy").unlink(), FileNotFoundError, "z.npy"),
        (cut("z.npy", -1), ValueError, "z.npy' is truncated"),
        (cut("table.npy", -1), ValueError, "table.npy' is truncated"),
        (cut("table.npy", 0), ValueError, "table.npy' is truncated"),
        (cut("state.json", -9), ValueError, "state.json' is truncated"),
        (lambda path: np.save(path / "z.npy", np.ones((3, 4))), ValueError, r"z.npy' has shape \(3, 4\)"),
        (lambda path: np.save(path / "z.npy", np.ones((4, 3), "f4")), ValueError, "z.npy' has dtype float32"),
        (lambda path: np.save(path / "table.npy", np.array([None])), ValueError, "table.npy' .* plain cells"),
        (edited(version=2), ValueError, "state.json' has format version 2, .* newer"),
        (edited(version="1"), ValueError, "its version is '1', not a number"),
        (edited(format="other"), ValueError, "state.json' does not say"),
        (edited(arrays=["a"]), ValueError, r"restart' has no array named 'z'; it has \['a', 'table'\]"),
        (edited(arrays=["a"], values={"z": 1}), ValueError, "'z'; it is a value"),
        (edited(ndarrays=["../table"]), ValueError, "state.json' is damaged.* path separator"),
        (edited(values=None), ValueError, "state.json' is damaged"),
        (edited(values={"x": {"$set": []}}), ValueError, r"state.json' is damaged.*\$set"),
        (
            edited(values={"x": {"$ndarray": {"dtype": "O", "shape": [1], "bytes": ""}}}),
            ValueError,
            "objects",
        ),
        (
            edited(values={"x": {"$ndarray": {"dtype": "f8", "shape": [2], "bytes": ""}}}),
            ValueError,
            "damaged",
        ),
    ],
)
def test_a_bad_state_fills_no_array(path, spoil, error, message):
    on_first(spoil, path)
    a, z = mw.zeros(4), mw.zeros((4, 3))
    with refused(path, error, message):
        mw.load(path, {"a": a, "z": z})
    assert not a.local.any() and not z.local.any()


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_an_index_that_an_editor_has_saved(path, encoding):
    text = (path / "state.json").read_text().replace('"step": 1', '"step": "ω"')
    on_first((path / "state.json").write_text, text, encoding, newline="\r\n")
    assert mw.load(path)["step"] == "ω"


@pytest.mark.parametrize(
    "spoil",
    [
        lambda path: (path / "state.json").unlink(),
        lambda path: (path / "state.json").write_text('{"mine": 1}'),
        lambda path: (path / "state.json").write_text("[]"),
        lambda path: (shutil.rmtree(path), path.write_text("a file")),
        cut("state.json", 20),
        edited(version=2),
        edited(arrays=["../other"]),
    ],
)
def test_what_is_not_ours_is_never_replaced(path, spoil):
    on_first(spoil, path)
    with refused(path, FileExistsError, "Not a saved state .*restart'"):
        mw.save(path, {"a": mw.zeros(4)})


def test_bad_names(path):
    for name in "../u", "a/b", "a\\b", "/u", "", "..", "a\0", "a\n", "\udc80", "ω" * 101:
        for value in mw.zeros(4), 1:
            with refused(path, ValueError, "the name"):
                mw.save(path, {name: value})
    with refused(path, ValueError, "path separator"):
        mw.load(path, {"../restart/a": mw.zeros(4)})


def test_bad_arguments_on_one_rank(path):
    u, last, circle = mw.zeros(4), RANK == SIZE - 1, []
    circle.append(circle)
    for call, error, message in [
        (lambda: mw.save(3 if last else path, {"u": u}), TypeError, "path=3"),
        (lambda: mw.save("" if last else path, {"u": u}), ValueError, "path=''"),
        (lambda: mw.save(path, u if last else {"u": u}), TypeError, "pass a dict"),
        (lambda: mw.save(path, {1 if last else "u": u}), TypeError, "name 1 is of type int"),
        (lambda: mw.save(path, {"x": [u if last else 1]}), TypeError, r"state\['x'\]\[0\] is of type Array"),
        (lambda: mw.save(path, {"x": circle if last else 1}), ValueError, "contains itself"),
        (lambda: mw.save(path, {"u": u}, async_id="a" if last else 1), TypeError, "async_id='a'"),
        (
            lambda: mw.load(path, {"a": np.zeros(4) if last else u}),
            TypeError,
            r"arrays\['a'\] is of type ndarray",
        ),
        (lambda: mw.save(path / "x" / "y", {"u": u}), FileNotFoundError, "x/y"),
        (lambda: mw.load(path / "a.npy"), NotADirectoryError, "a.npy"),
    ]:
        with refused(path, error, message):
            call()


def test_ranks_that_differ(path):
    u, v, odd = mw.zeros(4), mw.zeros(4), RANK == 1
    for state, message in [
        ({"u": u, "step": RANK}, "the value 'step' .*from_local.*: '0' on rank 0; '1' on rank 1"),
        ({"step": 1.0 if odd else 1}, "the value 'step'"),
        ({"x": np.r_[np.zeros(2000), odd, np.zeros(2000)]}, "the value 'x'"),
        ({"rng": np.random.default_rng(RANK).bit_generator.state}, "the value 'rng'"),
        ({"u": v if odd else u}, "the array 'u'"),
        ({"u": u[odd:] if odd else u}, "the array 'u'"),
        ({"u": u} if odd else {}, "the array 'u'"),
    ]:
        with refused(path, ValueError, f"ranks differ in {message}"):
            mw.save(path, state)
    with refused(path, ValueError, "differ in path"):
        mw.save(f"{path}{RANK}", {})
    with refused(path, ValueError, "differ in in_background"):
        mw.save(path, {}, async_id=1 if odd else None)


@pytest.mark.parametrize("async_id", [None, 1])
def test_a_write_that_fails_on_one_rank_keeps_the_old_state(path, async_id):
    limits, u = resource.getrlimit(resource.RLIMIT_FSIZE), mw.zeros(1000)
    with refused(path, OSError, "restart'") as caught:
        try:
            if RANK == SIZE - 1:
                resource.setrlimit(resource.RLIMIT_FSIZE, (7900, limits[1]))
            mw.save(path, {"a": mw.zeros(4), "u": u, "z": u}, async_id=async_id)
            mw.wait_async(1)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert caught.value.errno == errno.EFBIG
    assert sorted(os.listdir(path)) == ["a.npy", "state.json", "table.npy", "z.npy"]


def test_an_array_that_is_read_only_on_one_rank(path):
    a, z = mw.zeros(4), mw.zeros((4, 3))
    z.padded.flags.writeable = RANK < SIZE - 1
    for fill in (
        lambda: mw.load(path, {"a": a, "z": z}),
        lambda: z.load(path / "z.npy"),
        lambda: z[:, 0].load(path / "a.npy"),
        lambda: z.scatter(np.ones((4, 3))),
    ):
        with pytest.raises(ValueError, match="has been made read-only"):
            fill()
    assert not a.padded.any() and not z.padded.any()


def test_a_file_of_the_users_is_not_replaced_by_an_array(path):
    (u := mw.zeros(4)).save(path / "mine.npy")
    for value in u, np.ones(2):
        with refused(path, FileExistsError, "'mine.npy' is not part of the state"):
            mw.save(path, {"mine": value})


def test_an_empty_block_that_is_read_only(mpi_tmp_path):
    (u := mw.zeros(1)).save(file := mpi_tmp_path / "u.npy")
    u.padded.flags.writeable = RANK < SIZE - 1
    for fill in lambda: u.put(([0],), 1), lambda: u.scatter(np.ones(1)), lambda: u.load(file):
        with pytest.raises(ValueError, match="has been made read-only"):
            fill()
    assert not u.padded.any()

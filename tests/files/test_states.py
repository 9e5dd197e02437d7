"""mw.save and mw.load against NumPy, for all kinds of arrays."""

import json
import os

import ml_dtypes
import numpy as np
import pytest
from mpi4py import MPI
from numpy.testing import assert_array_equal

import middleware as mw
from middleware.files import fields
from support.assignments import numbered
from support.files import holding, on_first, random_key
from support.halos import padded_with
from support.layouts import random_case

pytestmark = pytest.mark.mpi_ranks(2, 4)
WORLD = MPI.COMM_WORLD
RANK, SIZE = WORLD.rank, WORLD.size


@pytest.fixture
def path(mpi_tmp_path):
    return mpi_tmp_path / "restart"


def random_array(rng):
    nodes = mw.Nodes()[int(rng.integers(SIZE)) :] if rng.random() < 0.4 else mw.Nodes()
    case = random_case(rng, nodes.size)
    return case, mw.zeros(case.template(nodes), shadow=case.shadow, order=rng.choice(["C", "F"]))


@pytest.mark.parametrize("async_id", [None, 1])
@pytest.mark.mpi_ranks(1, 2, 3, 4)
def test_arrays_and_sections_of_any_layouts_and_nodes(path, async_id, monkeypatch):
    rng = np.random.default_rng(async_id or 0)
    for turn in range(6):
        monkeypatch.setattr(fields, "SLAB_BYTES", int(rng.choice([40, 100, 1 << 20])))
        (case, u), (_, v) = random_array(rng), random_array(rng)
        whole, other, key = numbered(u.shape, turn), numbered(v.shape, 7), random_key(rng, v.shape)
        u.scatter(whole)
        v.scatter(other)
        state = {"u": u, "part": v[key], "turned": v[key].T, "turn": turn}
        mw.save(path, dict(reversed(state.items())) if RANK % 2 else state, async_id=async_id)
        mw.wait_async(1)
        for name, expected in ("u", whole), ("part", other[key]), ("turned", other[key].T):
            assert_array_equal(np.load(path / f"{name}.npy"), expected, strict=True)

        spread = mw.zeros(mw.Template(u.shape, ["*"] * (len(u.shape) - 1) + ["cyclic"]))
        u.padded, v.padded = -1, 0
        assert mw.load(path, {"u": spread, "turned": v[key].T}) == mw.load(path, {"u": u}) == {"turn": turn}
        assert_array_equal(spread.gather(None), whole)
        if u.nodes.is_member:
            assert_array_equal(u.padded, padded_with(case, u.nodes.rank, whole, -1))
        if v.nodes.is_member:
            expected = np.zeros(v.shape)
            expected[key] = other[key]
            assert_array_equal(v.gather(None), expected)
    assert sorted(os.listdir(path)) == ["part.npy", "state.json", "turned.npy", "u.npy"]
    assert os.listdir(path.parent) == ["restart"]


def test_every_kind_of_dtype(path):
    dtypes = ["?", "u1", ">i2", "f2", ">f8", "g", "c8", "S2", ">U3", "M8[s]", ml_dtypes.bfloat16]
    wholes = {f"a{k}": numbered((5, 3)).astype(int).astype(each) for k, each in enumerate(dtypes)}
    wholes["records"] = np.arange(7).astype([("x", "f4"), ("n", ">u2", (2,))])
    wholes["empty"] = np.zeros((0, 3))
    mw.save(path, {name: holding(whole) for name, whole in wholes.items()})
    arrays = {name: mw.zeros(whole.shape, whole.dtype, order="F") for name, whole in wholes.items()}
    assert mw.load(path, arrays) == {}
    for name, whole in wholes.items():
        assert_array_equal(arrays[name].gather(None), whole, strict=True)


def test_staggered_arrays_and_those_with_ghosts(path):
    rows = mw.Template((SIZE + 4, 2), [mw.GBlock([0] * (SIZE - 1) + [SIZE + 4]), "*"])
    x = holding(numbered(rows.shape), rows, shadow=mw.Ghosts(rows, [3, 0, 3]))
    u = holding(numbered((4, 2)), mw.Template((3, 2)).stagger(0), shadow=1)
    mw.save(path, {"x": x, "u": u})
    assert_array_equal(np.load(path / "x.npy"), numbered(rows.shape))
    x.padded, u.padded = -1, -1
    mw.load(path, {"x": x, "u": u})
    assert_array_equal(x.gather(None), numbered(rows.shape))
    assert_array_equal(u.gather(None), numbered((4, 2)))
    assert (x.padded[-3:] == -1).all()


def test_a_rank_outside_an_array_need_not_know_its_dtype(path):
    last = mw.Template((3, 2), onto=mw.Nodes()[SIZE - 1 :])
    u = mw.Array(last, data=np.full((3, 2), 7, "i2", order="F") if RANK == SIZE - 1 else None)
    mw.save(path, {"u": u})
    assert_array_equal(np.load(path / "u.npy"), np.full((3, 2), 7, "i2"), strict=True)
    u.local = 0
    mw.load(path, {"u": u})
    assert (u.local == 7).all()


def test_arrays_of_two_communicators(path):
    backwards = WORLD.Split(0, -RANK)
    u, v = holding(numbered(9)), holding(numbered(7), mw.Template(7, onto=backwards))
    mw.save(path, {"u": u, "v": v})
    assert_array_equal(np.load(path / "v.npy"), numbered(7))
    v.local = 0
    mw.load(path, {"u": u, "v": v})
    assert_array_equal(v.gather(None), numbered(7))
    backwards.Free()


def test_groups_of_ranks_save_apart(path):
    half, own = WORLD.Split(RANK % 2), path.with_name(f"member{RANK % 2}")
    u = holding(numbered(5, RANK % 2), mw.Template(5, onto=half))
    mw.save(own, {"u": u, "member": RANK % 2})
    with mw.task(u.nodes):
        assert mw.load(own) == {"member": RANK % 2}
    assert_array_equal(np.load(own / "u.npy"), numbered(5, RANK % 2))
    if SIZE > 1:
        with pytest.raises(ValueError, match="differ in the array 'u'"):
            mw.save(path, {"u": u, "v": mw.zeros(3)})
    half.Free()


def test_fewer_ranks_load_it_in_a_task(path):
    mw.save(path, {"u": holding(numbered((5, 4))), "step": 3})
    with mw.task(mw.Nodes()[SIZE // 2 :]) as member:
        if member:
            u = mw.zeros((5, 4))
            assert mw.load(path, {"u": u}) == {"step": 3}
            assert_array_equal(u.gather(None), numbered((5, 4)))


def test_a_new_state_drops_old_arrays_and_keeps_the_users_files(path):
    on_first(path.mkdir, 0o750)
    link = path.with_name("link")
    on_first(link.symlink_to, path)
    mw.save(f"{link}/", {"u": mw.zeros(3), "old": mw.zeros(3), "table": np.ones(3)})
    on_first((path / "notes.txt").write_text, "mine")
    mw.save(os.fsencode(link), {"u": holding(numbered(4))})
    assert sorted(os.listdir(path)) == ["notes.txt", "state.json", "u.npy"]
    assert link.is_symlink() and path.stat().st_mode & 0o777 == 0o750


def test_names_stay_text(path):
    names = ['a"b', "<&>", "ω 1", "state", "$int", "x.npy"]
    mw.save(path, {name: holding(numbered(3, k)) for k, name in enumerate(names)} | {"$tuple": 1})
    assert json.loads((path / "state.json").read_bytes())["arrays"] == sorted(names)
    for k, name in enumerate(names):
        u = mw.zeros(3)
        assert mw.load(path, {name: u}) == {"$tuple": 1}
        assert_array_equal(u.gather(None), numbered(3, k))


def test_a_plain_ndarray_can_fill_a_distributed_one(path, monkeypatch):
    monkeypatch.setattr(fields, "SLAB_BYTES", 40)
    mw.save(path, {"u": numbered((4, 7)).T})
    assert_array_equal(mw.load(path)["u"], numbered((4, 7)).T)
    u = mw.zeros((7, 4))
    assert mw.load(path, {"u": u}) == {}
    assert_array_equal(u.gather(None), numbered((4, 7)).T)

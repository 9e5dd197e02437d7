"""Known values of walls and seams, values that change, and what is refused."""

import gc
import pickle
import weakref
from functools import partial

import numpy as np
import pytest
from mpi4py import MPI

import middleware as mw
from middleware.requests.settings import settings
from middleware.transfer.exchange import Exchange

pytestmark = pytest.mark.mpi_ranks(1, 2, 3)
RANK, SIZE = MPI.COMM_WORLD.rank, MPI.COMM_WORLD.size
equal = np.testing.assert_array_equal


def holds(u, extended):
    """Whether `padded` is this rank's part of the whole array with its ghosts."""
    pairs = zip(u.indices(padded=True), u.shadow, strict=True)
    equal(u.padded, np.array(extended)[tuple(index + lo for index, (lo, _) in pairs)])


def line(template=3, shadow=2, dtype=float, **options):
    u = mw.zeros(template, dtype, shadow, **options)
    u.local = 2 ** u.indices()[0]
    return u


@pytest.mark.parametrize(
    ("wall", "is_staggered", "ghosts"),
    [
        (mw.Dirichlet(10), False, [18, 19, 12, 16]),
        (mw.Dirichlet(10), True, [16, 18, 16, 18]),
        (mw.Dirichlet(10, on_point=True), False, [16, 18, 16, 18]),
        (mw.Neumann(10), False, [32, 11, 18, 34]),
        (mw.Neumann(10), True, [44, 22, 24, 42]),
        (mw.Neumann(10, on_point=False), True, [32, 11, 18, 34]),
        (mw.Dirichlet(), False, [-2, -1, -8, -4]),
    ],
)
def test_the_formulas(wall, is_staggered, ghosts):
    u = line(mw.Template(3).stagger(0) if is_staggered else 4, wall=wall)
    u.reflect()
    holds(u, [*ghosts[:2], 1, 2, 4, 8, *ghosts[2:]])
    assert pickle.loads(pickle.dumps(wall)) == wall


def test_a_staggered_axis_wraps_with_the_period_of_its_cells():
    u = line(mw.Template(3).stagger(0), 4, periodic=True)
    u.reflect()
    holds(u, [4, 1, 2, 4, 1, 2, 4, 8, 2, 4, 1, 2])
    assert u.neighbors(0)[1] == u.owner(u.indices()[0][-1] % 3 + 1)


@pytest.mark.parametrize("dist", ["balanced", "block", mw.Block(5), "*"])
@pytest.mark.parametrize("size", [1, 2, 5])
def test_points_lie_with_their_cells(dist, size):
    base = mw.Template((5, 4), [dist, "*"])
    for cells in base.align((size, 4)), base.align((size, 4), offset=(5 - size, 0)):
        points = cells.stagger(0, -1)
        assert points.shape == (size + 1, 5) and points == cells.stagger(1).stagger(0) != cells
        assert [points.owner((i, 4)) for i in range(size + 1)] == [
            cells.owner((min(i, size - 1), 0)) for i in range(size + 1)
        ]
        mine = cells.indices()[0].ravel().tolist()
        assert points.indices()[0].ravel().tolist() == mine + [size] * (size - 1 in mine)
        assert mw.Template(points.shape, points.dist, points.nodes).local_shape == points.local_shape
        u, whole = mw.zeros(points, shadow=1), np.arange(5.0 * size + 5).reshape(-1, 5)
        u.scatter(whole)
        equal(u.gather(None), whole)
        assert u.sum() == whole.sum() and "staggered=(0, 1)" in repr(u)


@pytest.mark.parametrize("dtype", ["f8", "f4", "i4"])
def test_a_profile_is_read_anew_in_every_form(dtype):
    template, lid, inflow = mw.Template((6, 4)), np.zeros((), dtype), np.zeros(6, dtype)[::-1]
    u, twin = (
        mw.zeros(template, shadow=1, wall=[(mw.Dirichlet(each), mw.Neumann(lid)), "edge"])
        for each in (inflow, inflow.copy())
    )
    halo, slabs = mw.reflect_init(u), mw.partitioned_reflect_init(u, 1)
    calls = [
        u.reflect,
        lambda: mw.reflect(u, twin),
        lambda: (halo.Start(), halo.Wait()),
        lambda: (slabs.Start(), slabs.Pready(0), slabs.Wait()),
    ]
    for step, call in enumerate(2 * calls, 1):
        lid[...], inflow[...] = step, step * np.arange(6)
        call()
        holds(u, np.pad([2 * inflow[1:-1], *np.zeros((6, 4)), [step] * 4], [(0, 0), (1, 1)], "edge"))
    holds(twin, np.pad([[0] * 6] * 7 + [[6] * 6], 0))


def test_numbers_may_change_at_each_step_and_differ_between_ranks():
    u = mw.zeros((SIZE, 2), shadow=(0, 1))
    u.local = 1
    for step in range(20):
        value = [step + RANK, np.float32(step), np.array(step + 0.5)][step % 7 % 3]
        u.reflect(wall=[None, (mw.Dirichlet(value), mw.Neumann(step) if step % 5 else -step)])
        equal(u.padded, [[2 * value - 1, 1, 1, 1 + step if step % 5 else -step]])
    v, profiles = line(3 * SIZE, 1), [np.array(k + 0.0) for k in range(3)]
    for step in range(12):
        v.reflect(wall=[(mw.Dirichlet(profiles[step % 3]), mw.Dirichlet(float(step)))])
        holds(v, [2 * (step % 3) - 1, *2 ** np.arange(3 * SIZE), 2 * step - 2 ** (3 * SIZE - 1)])


def test_a_tripolar_fold_and_the_sign_of_its_zeros():
    whole, u = np.arange(24.0).reshape(4, 6) - 20, mw.zeros(mw.Template((4, 6), ["*", "balanced"]), shadow=2)
    u.scatter(whole)
    expected = np.pad(np.r_[np.zeros((2, 6)), whole, -whole[:-3:-1, ::-1]], [(0, 0), (2, 2)], "wrap")
    for wall in 1.0, 2.0, 3.0, 0.0:
        u.reflect(
            periodic=(False, True), wall=wall, seams=[mw.Seam(u.beyond(0, "hi"), u[:-3:-1, ::-1], sign=-1)]
        )
    holds(u, expected)
    equal(np.signbit(u.padded), np.signbit(expected[:, u.indices(padded=True)[1][0] + 2]))


def test_a_corner_beyond_two_seams_is_untouched():
    u = mw.zeros((3, 3), shadow=1)
    u.padded, u.local = 7, 1
    u.reflect(
        wall="edge", seams=[mw.Seam(u.beyond(0, "lo")[0], u[1], -1), mw.Seam(u.beyond(1, "lo").T, u[:1], -1)]
    )
    holds(u, [[7, -1, -1, -1, -1], *[[-1, 1, 1, 1, 1]] * 4])


@pytest.mark.mpi_ranks(2, 3)
def test_blocks_on_different_nodes_are_joined():
    nodes = mw.Nodes()
    u, v = (mw.zeros(mw.Template(4, onto=part), shadow=1) for part in (nodes[:1], nodes[1:]))
    u.local, v.local = 1, 2
    mw.reflect(u, v, wall=0, seams=[mw.Seam(u.beyond(0, "hi"), v[:1]), mw.Seam(v.beyond(0, "lo"), u[-1:])])
    holds(*((u, [0, 1, 1, 1, 1, 2]) if RANK == 0 else (v, [1, 2, 2, 2, 2, 0])))


def test_sections_transpose_for_gmove():
    whole, u = np.arange(24.0).reshape(2, 3, 4), mw.zeros((2, 3, 4))
    u.scatter(whole)
    for turn in [
        lambda a: a.T,
        lambda a: a.transpose(1, -1, 0)[::-1, 1:],
        lambda a: a[1, None].transpose((2, 0, 1)).T,
        lambda a: a[:, :2, :2].transpose([0, 2, 1]),
        lambda a: a[:, :2, :2].transpose(None),
    ]:
        v = mw.zeros(turn(whole).shape)
        mw.gmove(v, turn(u))
        equal(v.gather(None), turn(whole))
        mw.gmove(v.T, -turn(whole).T)
        equal(v.gather(None), -turn(whole))
    mw.gmove(u[0, :, :3], u[0, :, :3].T)
    equal(u.gather(None)[0, :, :3], whole[0, :, :3].T)
    tape = mw.Tape()
    x, y = tape.active(u), tape.active(mw.zeros((4, 3, 2)))
    tape.gmove(y, x.T)
    y.adjoint.scatter(whole.T)
    tape.reverse()
    equal(x.adjoint.gather(None), whole)


def test_a_seams_source_is_a_constant_until_it_is_active():
    tape, v = mw.Tape(), mw.zeros(6)
    u = tape.active(mw.zeros(6, shadow=1))
    seams = [mw.Seam(u.beyond(0, "hi"), v[:1], -1)]
    for is_active in False, False, True:
        source = tape.active(v) if is_active else None
        tape.clear()
        tape.reflect(u, seams=seams)
        u.adjoint.padded = 1
        tape.reverse()
    equal(source.adjoint.gather(None), [-1, 0, 0, 0, 0, 0])


def test_a_seam_keeps_to_the_active_data_that_it_was_given():
    tangent, v = mw.Tangent(), mw.zeros(6)
    u, first, second = (tangent.active(each) for each in (mw.zeros(6, shadow=1), v, v))
    first.tangent, second.tangent = 5, 7
    for _ in range(2):
        for source, value in (first, 5), (second, 7), (v, 7):
            tangent.reflect(u, seams=[mw.Seam(u.beyond(0, "hi"), source[:1])])
            holds(u.tangent, [0] * 7 + [value])
    for source in mw.Tape().active(v), tangent.active(u.value):
        with pytest.raises(ValueError, match=r"source of seams\[0\] was made active by another"):
            tangent.reflect(u, seams=[mw.Seam(u.beyond(0, "hi"), source[:1])])
    with pytest.raises(TypeError, match="a call of reflect for each array"):
        tangent.reflect(u, first)


@pytest.mark.mpi_ranks(2)
def test_a_seam_that_only_some_ranks_pass_is_an_error(comm):
    u, v = (line(mw.Template(4, onto=comm), 1) for _ in range(2))
    with pytest.raises(ValueError, match="made another call"):
        u.reflect(seams=[mw.Seam(u.beyond(0, "hi"), v[-1:])] if RANK else None)


@pytest.mark.mpi_ranks(2, 3)
def test_in_check_mode_one_ranks_bad_profile_raises_on_all_and_they_stay_in_step(comm, monkeypatch):
    monkeypatch.setitem(vars(settings()), "check", True)
    nodes = mw.Nodes(comm=comm)
    part, u, v = (line(mw.Template(4, onto=each), 1) for each in (nodes[:1], nodes, nodes))
    seams = [mw.Seam(u.beyond(0, "hi"), v[:1])]
    for call in partial(mw.reflect, u, v), partial(mw.reflect, part, u), partial(u.reflect, seams=seams):
        with pytest.raises(ValueError, match="does not broadcast"):
            call(wall=mw.Dirichlet(np.zeros(2 if RANK == 1 else ())))
        call(wall=mw.Dirichlet(np.zeros(())))
    holds(u, [-1, 1, 2, 4, 8, 1])


def test_several_arrays_share_their_messages_and_are_not_kept():
    arrays = [line(3 * SIZE, 1, periodic=True) for _ in range(3)]
    with mw.reflect_init(*arrays) as request:
        assert isinstance(request, Exchange) and len(request._work.binding.legs) == 2 * min(SIZE - 1, 2)
    gc.disable()
    try:
        u, v = arrays[:2]
        mw.reflect(*arrays)
        mw.reduce_shadow(*arrays)
        u.reflect(periodic=False, seams=[mw.Seam(u.beyond(0, "hi"), u[:1])])
        watched = [weakref.ref(each.padded) for each in (u, arrays[2])]
        del arrays, u, request
        assert v is not None and [each() for each in watched] == [None, None]
    finally:
        gc.enable()


def refusals():
    u, v = mw.zeros((6, 4), shadow=2), mw.zeros((6, 4), shadow=[1, (3, 0)], order="F")
    flags, ints, hi = mw.zeros((6, 4), bool, 2), mw.zeros((6, 4), int, 2), u.beyond(0, "hi")
    thin, fold = mw.zeros((3, 2), shadow=2), mw.Seam(hi, u[:2])
    return u, {
        r"lo wall of axis 0 has shape \(4,\).*\(8,\).*padded=True": lambda: u.reflect(
            wall=[mw.Dirichlet(np.ones(4)), 0]
        ),
        r"hi wall of axis 0 has shape \(1, 8\)": lambda: u.reduce_shadow(
            wall=[(0, mw.Neumann(np.ones((1, 8)))), 0]
        ),
        r"has shape \(9,\)": lambda: mw.zeros((6, 4), shadow=2, wall=mw.Neumann(np.ones(9))),
        "float64, which is not cast to int": lambda: ints.reflect(wall=mw.Dirichlet(np.array(0.5))),
        "does not fit the array's dtype": lambda: ints.reflect(wall=mw.Dirichlet(0.5)),
        "view of an array that this call writes": lambda: u.reflect(wall=[mw.Dirichlet(u.padded[0]), 0]),
        "a profile is a view": lambda: mw.reflect(v, u, wall=mw.Dirichlet(u.padded[0, 0, ...])),
        r"value=\[1, 2\]; pass a number": lambda: mw.Dirichlet([1, 2]),
        "step='x'": lambda: mw.Neumann("x"),
        "on_point takes True or False": lambda: mw.Neumann(on_point="no"),
        "cannot be pickled": lambda: pickle.dumps(mw.Dirichlet(np.ones(2))),
        r"wall=Dirichlet\(0\) computes with cells, which dtype=bool": lambda: flags.reflect(
            wall=mw.Dirichlet()
        ),
        "axis 1 has 1 cells to mirror, too few for 2": lambda: thin.reflect(wall=mw.Neumann(on_point=True)),
        "axis 0 has 2 cells to mirror": lambda: mw.zeros(2, shadow=3, wall=mw.Dirichlet()),
        r"source has shape \(4, 2\), but target has \(2, 4\)": lambda: mw.Seam(hi, u[:2].T),
        "source has dtype int64": lambda: mw.Seam(hi, ints[:2]),
        "sign=2": lambda: mw.Seam(hi, u[:2], 2),
        "sign=-1 negates": lambda: mw.Seam(flags.beyond(0, "hi"), flags[:2], -1),
        "target is of type ArraySection": lambda: mw.Seam(u[:2], u[:2]),
        "source is of type Outside": lambda: mw.Seam(hi, hi),
        "side='top'": lambda: u.beyond(0, "top"),
        "a full shadow": lambda: mw.zeros(4, shadow="full").beyond(0, "lo"),
        r"seams\[0\] and seams\[1\] claim the same cell": lambda: u.reflect(
            seams=[fold, mw.Seam(hi[1, ::3], v[0, :2])]
        ),
        "periodic wraps that axis": lambda: u.reflect(periodic=True, seams=[fold]),
        "which this call does not fill": lambda: v.reflect(seams=[fold]),
        "pass a list of mw.Seam": lambda: u.reflect(seams=fold),
        "target is of type Outside": lambda: mw.gmove(hi, 0),
        "holds no values": lambda: mw.gmove(u[:2], hi),
        "name each of the 2 axes once": lambda: u.transpose(0, 0),
        r"write mw.Neumann\(\)": lambda: u.reflect(wall=mw.Neumann),
        r"mw.Dirichlet\(profile\)": lambda: u.reflect(wall=[np.ones(8), 0]),
        "names an array twice": lambda: mw.reduce_shadow(u, u),
        "stagger names axis 2": lambda: u.template.stagger(2),
        "staggered already": lambda: u.template.stagger(0, 0),
        "is cyclic": lambda: mw.Template(4, ["cyclic"]).stagger(0),
        r"reflect\(Array, int\)": lambda: mw.reflect(u, 1),
    }


def test_bad_input_is_refused_on_every_rank_and_nothing_is_written():
    u, calls = refusals()
    u.local = 1
    before = u.padded.copy()
    for text, call in calls.items():
        with pytest.raises((TypeError, ValueError), match=text):
            call()
    equal(u.padded, before)
    u.reflect(periodic=True)
    equal(u.padded, 1)


@pytest.mark.mpi_ranks(2, 3)
def test_profiles_that_only_some_ranks_could_not_serve_are_refused_by_all():
    with pytest.raises(ValueError, match="does not broadcast"):
        mw.zeros((6, 4), shadow=1, wall=[mw.Dirichlet(np.ones(5 if RANK else 6)), None])
    u = mw.zeros(mw.Template((2, 3), ["*", mw.GBlock([1, 2, 0][:SIZE])]), shadow=[1, (3, 0)])
    with pytest.raises(ValueError, match="equally wide on both sides"):
        u.reflect(wall=[mw.Dirichlet(u.indices(padded=True)[1][0]), "symmetric"])


@pytest.mark.mpi_ranks(1, 2)
@pytest.mark.parametrize("order", ["C", "F"])
def test_faces_that_are_large_enough_to_be_run_in_slices(order):
    whole = np.random.default_rng(0).integers(99, size=(96, 100, 104)).astype(float)
    u = mw.zeros(whole.shape, shadow=2, order=order, wall=[mw.Dirichlet(1), mw.Neumann(2), mw.Neumann(3)])
    u.local = whole[u.indices()]
    u.reflect()
    expected = np.r_[2 - whole[1::-1], whole, 2 - whole[:-3:-1]]
    for axis, step in (1, 2), (2, 3):
        expected = np.pad(expected, [(2 * (k == axis),) * 2 for k in range(3)], "symmetric")
        np.moveaxis(expected, axis, -1)[..., [0, 1, -2, -1]] += step * np.array([3, 1, 1, 3])
    holds(u, expected)

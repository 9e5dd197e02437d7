"""Cases for both frameworks. The oracle is this package's own arrays, which other tests compare with NumPy.

A job's `f` fixture has the framework's `functions`, `example`, `tensor(ndarray)`, `array(tensor)`, `vmap`,
and `vjp(function, point, adjoint)` and `jvp(function, point, tangent)` for dicts of tensors.
"""

import gc
import re
import runpy
import sys
from functools import partial
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from mpi4py import MPI

import middleware as mw

from .random_programs import RANK, SIZE, WORLD

gc.set_threshold(100_000)  # tracing makes millions of objects
close = partial(np.testing.assert_allclose, rtol=1e-9, atol=1e-11)
equal = np.testing.assert_array_equal
LEFT, RIGHT = (RANK - 1) % SIZE, (RANK + 1) % SIZE
DTYPES = (
    "bool",
    "int8",
    "uint8",
    "int32",
    "int64",
    "float16",
    "bfloat16",
    "float8_e5m2",
    "float32",
    "complex64",
)


def random(seed, *shapes):
    rng = np.random.default_rng([seed, RANK])
    return [rng.standard_normal(shape) for shape in shapes]


def total(tree, other):
    return WORLD.allreduce(sum(float(np.vdot(tree[key], other[key])) for key in tree))


def check_affine(f, function, model, point):
    """The values and tangents against the `model`, and the gradient as the tangent's transpose."""

    def tensors(tree):
        return {key: f.tensor(value) for key, value in tree.items()}

    def arrays(tree):
        return {key: f.array(value) for key, value in tree.items()}

    expected, at_zero = model(point), model({key: 0 * value for key, value in point.items()})
    for run in function, f.compile(function):
        for _ in range(2):  # the second run takes another way
            for key, value in arrays(run(tensors(point))).items():
                equal(value, expected[key], err_msg=key)
    adjoint = dict(zip(expected, random(1, *(each.shape for each in expected.values())), strict=True))
    gradient = arrays(f.vjp(function, tensors(point), tensors(adjoint)))
    tangent = arrays(f.jvp(function, tensors(point), tensors(point)))
    for key in expected:
        close(tangent[key], expected[key] - at_zero[key], err_msg=key)
    # One input of one rank at a time, so that each must have its own share.
    for rank in range(SIZE):
        for moved in point:
            step = {key: value * (rank == RANK and key == moved) for key, value in point.items()}
            change = {key: value - at_zero[key] for key, value in model(step).items()}
            close(total(gradient, step), total(adjoint, change), err_msg=moved)


def per_batch(batch, model):
    """A model for inputs that all have these batch axes."""

    def batched(point):
        results = [model({key: value[k] for key, value in point.items()}) for k in np.ndindex(batch)]
        return {
            key: np.reshape([each[key] for each in results], batch + results[0][key].shape)
            for key in results[0]
        }

    return batched


def through(operation, arrays, point, **options):
    for key, array in arrays.items():
        array.padded = point[key]
    getattr(mw, operation)(*arrays.values(), **options)
    return {key: array.padded.copy() for key, array in arrays.items()}


def grid(shape=(6, 5)):
    return mw.Template(shape, onto=mw.Nodes((-1, -1)))


@pytest.mark.parametrize("operation", ["reflect", "reduce_shadow"])
@pytest.mark.parametrize("batch", [(), (2, 3)])
def test_a_pytree_with_its_own_walls_and_seams(f, operation, batch):
    cells = grid()
    u = mw.zeros(cells.stagger(0), shadow=1, wall=[mw.Dirichlet(2), (0.5, "edge")])
    v = mw.zeros(cells, shadow=2, periodic=(False, True), wall=mw.Neumann(np.array(0.25)))
    w = mw.zeros(cells, shadow=(1, 0), order="F")
    likes = {"u": u, "v": v, "w": w}
    seams = [mw.Seam(v.beyond(0, "hi"), v[:-3:-1, ::-1], sign=-1), mw.Seam(w.beyond(0, "lo"), v[2:3])]
    point = dict(zip(likes, random(0, *(batch + each.padded.shape for each in likes.values())), strict=True))
    if RANK % 2:
        point = dict(reversed(point.items()))
    model = per_batch(batch, partial(through, operation, likes, seams=seams))
    check_affine(f, lambda x: getattr(f.functions, operation)(x, likes, seams=seams), model, point)


@pytest.mark.parametrize("batch", [(), (2,)])
def test_the_values_of_walls_have_gradients(f, batch):
    u = mw.zeros(grid(), shadow=2)
    rows, columns = u.padded.shape
    shapes = {"u": (rows, columns), "lid": (columns,), "step": (1,), "side": (rows,)}
    point = dict(zip(shapes, random(2, *(batch + each for each in shapes.values())), strict=True))

    def wall(x):
        return [
            (mw.Dirichlet(x["lid"]), mw.Neumann(x["step"])),
            (mw.Neumann(x["side"]), mw.Dirichlet(x["step"])),
        ]

    model = per_batch(batch, lambda x: through("reflect", {"u": u}, x, wall=wall(x)))
    check_affine(f, lambda x: {"u": f.functions.reflect(x["u"], u, wall=wall(x))}, model, point)
    if batch:
        tensors = {key: f.tensor(value) for key, value in point.items()}
        found = f.vmap(lambda x: f.functions.reflect(x["u"], u, wall=wall(x)))(tensors)
        equal(f.array(found), model(point)["u"])


@pytest.mark.parametrize("operation", ["reflect", "reduce_shadow"])
@pytest.mark.parametrize("batch", [(), (2,)])
def test_ghosts_by_index_list(f, operation, batch):
    rows = mw.Template((4 * SIZE, 3), ["block", "*"])
    needed = np.random.default_rng(RANK).integers(4 * SIZE, size=5 + RANK)
    likes = {
        "x": mw.zeros(rows, shadow=mw.Ghosts(rows, needed)),
        "u": mw.zeros(rows, shadow=1, periodic=True),
    }
    point = dict(zip(likes, random(7, *(batch + each.padded.shape for each in likes.values())), strict=True))
    model = per_batch(batch, partial(through, operation, likes))
    check_affine(f, lambda x: getattr(f.functions, operation)(x, likes), model, point)


def test_a_plain_wall_may_be_a_tensor(f):
    u = mw.zeros(mw.Template((2 * SIZE, 2), ["block", "*"]), shadow=1)

    def model(x):
        u.padded = x["u"]
        u.reflect(wall=[0, None])
        block = u.padded.copy()
        block[: int(RANK == 0), 1:-1] = block[3 + (RANK < SIZE - 1) :, 1:-1] = x["value"]
        block[:, 0], block[:, -1] = 2 - block[:, 1], 2 - block[:, -2]
        return {"u": block}

    point = dict(zip(["u", "value"], random(3, (4, 4), ()), strict=True))
    check_affine(
        f, lambda x: {"u": f.functions.reflect(x["u"], u, wall=[x["value"], mw.Dirichlet(1)])}, model, point
    )


def test_a_profile_is_read_anew(f):
    u, profile = mw.zeros(mw.Template(1, "*"), shadow=1), np.zeros(())
    run = f.compile(lambda x: f.functions.reflect(x, u, wall=mw.Dirichlet(profile)))
    for value in 1, 2, 3:
        profile[...] = value
        equal(f.array(run(f.tensor(np.ones(3)))), [2 * value - 1, 1, 2 * value - 1])


def test_one_like_serves_several_tensors_and_their_seams(f):
    u = mw.zeros(3 * SIZE, shadow=1)
    seams, point = [mw.Seam(u.beyond(0, "hi"), u[:1], -1)], dict(zip("ab", random(4, 5, (2, 5)), strict=True))

    def model(x):
        one = partial(through, "reflect", {"b": u}, seams=seams)
        return {"a": one({"b": x["a"]})["b"], **per_batch((2,), one)({"b": x["b"]})}

    check_affine(f, lambda x: f.functions.reflect(x, u, seams=seams), model, point)


@pytest.mark.parametrize("batch", [(), (2,)])
def test_gmove_between_layouts_and_into_a_local_tensor(f, batch):
    u, v = mw.zeros(grid(), shadow=1), mw.zeros(mw.Template((5, 6), ("*", "cyclic"), mw.Nodes()))
    shapes = {"u": u.padded.shape, "v": v.padded.shape, "row": (5,)}
    point = dict(zip(shapes, random(5, *(batch + each for each in shapes.values())), strict=True))
    sections = v[1:], u[::-1, :-1].T, u[2], u[::-1]

    def model(x):
        u.padded, v.padded, row = x["u"], x["v"], x["row"].copy()
        mw.gmove(*sections[:2])
        mw.gmove(row, sections[2])
        mw.gmove(u, sections[3])
        return {"u": u.padded.copy(), "v": v.padded.copy(), "row": row}

    def function(x, gmove=f.functions.gmove):
        moved, row = gmove(x["v"], x["u"], *sections[:2]), gmove(x["row"], x["u"], None, sections[2])
        return {"u": gmove(x["u"], x["u"], u, sections[3]), "v": moved, "row": row}

    check_affine(f, function, per_batch(batch, model), point)


@pytest.mark.parametrize("name", DTYPES)
def test_every_dtype_is_exchanged(f, name):
    dtype, u, m = np.dtype(getattr(ml_dtypes, name, name)), mw.zeros(2 * SIZE, shadow=1), f.functions
    table = (np.arange(4 * SIZE).reshape(SIZE, 4) % 3 == 0).astype(dtype)
    x, backwards, wall = table[RANK], u[::-1], 1 if name == "bool" else mw.Dirichlet(1)
    beyond = [1, 1] if name == "bool" else [2 - float(x[1].real), 2 - float(x[2].real)]
    expected = [
        [table[LEFT, 2] if RANK else beyond[0], x[1], x[2], table[RIGHT, 1] if RIGHT else beyond[1]],
        [x[0], x[1] + table[LEFT, 3], x[2] + table[RIGHT, 0], x[3]],
        [x[0], table[-1 - RANK, 2], table[-1 - RANK, 1], x[3]],
        table.sum(0, dtype),
        table[LEFT],
    ]

    def calls(x):
        halos = m.reflect(x, u, wall=wall), m.reduce_shadow(x, u, periodic=True)
        return *halos, m.gmove(x, x, u, backwards), m.allreduce(x), m.sendrecv(x, RIGHT, LEFT)

    for run in calls, f.compile(calls):
        for found, wanted in zip(map(f.array, run(f.tensor(x))), expected, strict=True):
            assert found.dtype == dtype and found.tolist() == np.array(wanted).astype(dtype).tolist()


def test_integers_travel_beside_floats_that_have_derivatives(f):
    u, mask = mw.zeros(2 * SIZE, shadow=1, periodic=True), f.tensor(np.full(4, RANK + 1))
    narrow = f.tensor(np.ones(4, ml_dtypes.bfloat16))

    def function(x):
        masks, field = f.functions.reflect((mask, x["x"]), u)
        return {"x": masks * field}

    expected = [0, RANK + 1 + RANK + 1, RANK + 1 + RANK + 1, 0]
    equal(f.array(f.vjp(function, {"x": narrow}, {"x": narrow})["x"]).astype(float), expected)
    equal(
        f.array(f.jvp(function, {"x": narrow}, {"x": narrow})["x"]).astype(float),
        [LEFT + 1, RANK + 1, RANK + 1, RIGHT + 1],
    )


def test_ranks_with_no_cells_and_an_empty_batch(f):
    u = mw.zeros(mw.Template(2, onto=mw.Nodes()[:1]), shadow=1, periodic=True)
    (x,) = random(6, u.padded.shape)
    check_affine(f, lambda x: f.functions.reflect(x, u), partial(through, "reflect", {"u": u}), {"u": x})
    empty = f.tensor(np.zeros((0, *x.shape)))
    assert f.compile(lambda x: f.functions.reflect(x, u))(empty).shape == empty.shape


def test_pytrees_in_the_other_calls(f):
    x = {"a": f.tensor(np.full(2, RANK + 1.0)), "b": [f.tensor(np.array(RANK))]}
    summed, passed = f.functions.allreduce(x), f.functions.sendrecv(x, RIGHT, LEFT)
    equal(f.array(summed["a"]), sum(range(SIZE + 1)))
    equal(f.array(summed["b"][0]), sum(range(SIZE)))
    equal(f.array(f.functions.join(passed, summed, x)["b"][0]), LEFT)


def test_a_large_allreduce(f):
    x, run = np.arange(100_000.0), f.compile(f.functions.allreduce)
    for factor in 1, 2:  # the second run takes another way
        equal(f.array(run(f.tensor(factor * x))), factor * SIZE * x)


def test_a_product_has_exact_second_derivatives_at_zeros(f):
    table = np.array([[0.0, 2, 0], [3, 5, 0], [2, -1, 4], [-2, 3, 1]])[:SIZE]
    ones = {"x": f.tensor(np.ones(3))}

    def gradient(x):
        return f.vjp(lambda x: {"x": f.functions.allreduce(x["x"], MPI.PROD)}, x, ones)

    point = {"x": f.tensor(table[RANK])}
    rest = [np.delete(table, [RANK, other], 0).prod(0) for other in range(SIZE) if other != RANK]
    equal(f.array(gradient(point)["x"]), SIZE * np.delete(table, RANK, 0).prod(0))
    for second in f.jvp, f.vjp:
        equal(f.array(second(gradient, point, ones)["x"]), SIZE * sum(rest))


def test_bad_arguments_are_refused_before_anything_is_sent(f):
    u, v, m = mw.zeros(2 * SIZE, shadow=1), mw.zeros(2 * SIZE, shadow=1), f.functions
    x, seams = f.tensor(np.ones(4)), [mw.Seam(u.beyond(0, "hi"), v[:1])]
    refused = {
        r"tensor\['b'\] has shape \(3,\).*pad it": lambda: m.reflect({"a": x, "b": x[:3]}, u),
        "like does not match the tensors": lambda: m.reflect((x, x), (u, v, u)),
        "pass the mw.Array whose layout": lambda: m.reflect(x, None),
        "tensor is of type str": lambda: m.allreduce("x"),
        "no like of this call": lambda: m.reflect(x, u, seams=seams),
        "like of several tensors": lambda: m.reflect((x, x, x), (u, v, v), seams=seams),
        "make those equal": lambda: m.reflect((x, x[None]), (u, v), seams=seams),
        r"does not broadcast to \(\)": lambda: m.reflect(x, u, wall=mw.Dirichlet(x)),
        r"pass it as mw.Dirichlet\(tensor\)": lambda: m.reflect(x, u, wall=x),
        "which is not cast to int64": lambda: m.reflect(f.tensor(np.ones(4, int)), u, wall=x[0]),
        "the same batch axes": lambda: m.gmove(x, x[None], u, v),
        "pass a rank": lambda: m.sendrecv(x, RANK, MPI.ANY_SOURCE),
    }
    for message, call in refused.items():
        with pytest.raises((TypeError, ValueError), match=message):
            call()
    assert not u.padded.any()


def test_the_example_learns_and_matches_a_serial_run(f, mpi_tmp_path, monkeypatch, capsys):
    name, *options = f.example.split()
    monkeypatch.setattr(sys, "argv", [name, *options])
    monkeypatch.chdir(mpi_tmp_path)
    with pytest.raises(SystemExit, match=r"^0$"):
        runpy.run_path(str(Path(__file__).parents[2] / "examples" / f"{name}.py"), run_name="__main__")
    if RANK == 0:
        output = capsys.readouterr().out
        before, after = map(float, re.search(r"fell from (\S+) to (\S+)\. ", output).groups())
        assert " match" in output and after < before / 2 and Path(f"{name}.png").stat().st_size

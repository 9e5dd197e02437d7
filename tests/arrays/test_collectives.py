from functools import reduce
from itertools import permutations

import numpy as np
import pytest
from mpi4py import MPI

import middleware as mw
from middleware.context import counts
from middleware.requests.settings import settings

pytestmark = pytest.mark.mpi_ranks(1, 2, 3, 4)
WORLD = MPI.COMM_WORLD
RANK, SIZE = WORLD.rank, WORLD.size

MODELS = {
    "sum": np.add,
    "prod": np.multiply,
    "max": np.maximum,
    "min": np.minimum,
    "&": np.bitwise_and,
    "|": np.bitwise_or,
    "^": np.bitwise_xor,
    "and": lambda a, b: (a != 0) & (b != 0),
    "or": lambda a, b: (a != 0) | (b != 0),
    "eqv": lambda a, b: (a != 0) == (b != 0),
    "neqv": lambda a, b: (a != 0) != (b != 0),
}
LOGICAL = ("and", "or", "eqv", "neqv")
DTYPES = [
    "?",
    "i1",
    "u1",
    "i2",
    "u2",
    "i4",
    "u4",
    "i8",
    "u8",
    ">i4",
    "f2",
    "f4",
    "f8",
    ">f8",
    "g",
    "c8",
    "c16",
]


def model(op, values):
    return reduce(MODELS[op], values[1:], values[0] != 0 if op in LOGICAL else values[0])


def random_values(rng, dtype, shape):
    if dtype.kind in "iu":
        raw = np.frombuffer(rng.bytes(np.prod(shape) * dtype.itemsize), dtype).reshape(shape)
        return np.where(rng.random(shape) < 0.3, 0, raw).astype(dtype)
    values = rng.integers(-2, 3, shape) + (1j * rng.integers(-1, 2, shape) if dtype.kind == "c" else 0)
    return values.astype(dtype)


@pytest.mark.parametrize("op", MODELS)
def test_arrays_are_reduced_in_place_as_numpy_would(op):
    rng = np.random.default_rng(1)
    for dtype in map(np.dtype, DTYPES):
        everyones = random_values(rng, dtype, (SIZE, 9, 8))
        mine = everyones[RANK].copy(order="CF"[RANK % 2])
        if (op in "&|^" and dtype.kind in "fc") or (op in ("max", "min") and dtype.kind == "c"):
            with pytest.raises(TypeError, match="does not take a value of dtype"):
                mw.reduction(mine, op)
            continue
        expected = mine.copy()
        expected[::-2] = model(op, everyones)[::-2]
        section = mine[::-2]
        assert mw.reduction(section, op) is section
        np.testing.assert_array_equal(mine, expected, strict=True)
        whole = everyones[RANK].copy()
        mw.reduction(whole, op, async_id=3)
        mw.wait_async(3)
        np.testing.assert_array_equal(whole, model(op, everyones).astype(dtype))


@pytest.mark.parametrize("op", MODELS)
def test_scalars_are_returned(op):
    for values in np.random.default_rng(2).integers(-3, 4, (6, SIZE)):
        result = mw.reduction(int(values[RANK]), op)
        assert result == model(op, values)
        assert type(result) is (bool if op in LOGICAL else int)


def test_scalars_may_differ_in_type_and_integers_stay_exact():
    assert mw.reduction(0.5 if RANK == SIZE - 1 else 0) == 0.5
    assert mw.reduction(np.float32(0.5) if RANK else 2, "prod") == 2 * 0.5 ** (SIZE - 1)
    assert mw.reduction(1j if RANK == 0 else 1.0, MPI.SUM) == 1j + SIZE - 1
    assert mw.reduction(2**70 + 1 if RANK == 0 else 1, "+") == 2**70 + SIZE
    assert mw.reduction(np.int64(2**53 - 1) if RANK else 2**53 + 1, "max") == 2**53 + 1
    assert mw.reduction(True) == SIZE


@pytest.mark.parametrize("op", ["max", "min", "sum"])
def test_a_nan_on_any_node_is_the_result(op):
    for culprit in range(SIZE):
        mine = np.nan if culprit == RANK else 1.0
        assert np.isnan(mw.reduction(mine, op))
        assert np.isnan(mw.reduction(np.array([mine, np.inf]), op)).tolist() == [True, False]


@pytest.mark.parametrize("op", ["firstmax", "firstmin", "lastmax", "lastmin"])
def test_locations_are_those_of_a_serial_loop(op):
    rng = np.random.default_rng(3)
    values = rng.choice([0.0, 1.0, np.nan], (SIZE, 20), p=[0.45, 0.45, 0.1])
    places = np.argsort(rng.random((9, 20)), axis=0)[:SIZE]
    expected = []
    for column, flat in zip(values.T, places.T, strict=True):
        serial = np.argsort(flat)[:: -1 if op.startswith("last") else 1]
        node = serial[(np.argmax if op.endswith("max") else np.argmin)(column[serial])]
        expected.append((column[node], divmod(flat[node], 3)))
    mine = zip(values[RANK], places[RANK], strict=True)
    np.testing.assert_equal([mw.reduction(v, op, location=divmod(p, 3)) for v, p in mine], expected)
    best, location = values[RANK].copy(), divmod(places[RANK], 3)
    mw.reduction(best, op, async_id=0, location=location)
    mw.wait_async(0)
    np.testing.assert_equal(list(zip(best, zip(*location, strict=True), strict=True)), expected)


@pytest.mark.mpi_ranks(2)
def test_a_tie_keeps_its_location_whole():
    assert mw.reduction(5, "firstmax", location=[(2, 3), (1, 7)][RANK]) == (5, (1, 7))
    assert mw.reduction(5, "lastmin", location=9 - RANK) == (5, 9)


@pytest.mark.mpi_ranks(4)
def test_rows_sections_and_tasks():
    nodes = mw.Nodes((2, 2))
    assert mw.reduction(RANK, on=nodes["*", :]) == [1, 1, 5, 5][RANK]
    assert mw.bcast(RANK, root=nodes[1, "*"], on=nodes[:, "*"]) == [2, 3, 2, 3][RANK]
    template = mw.Template(8)
    assert mw.reduction(RANK, on=template[3:7]) == [0, 6, 6, 6][RANK]
    assert mw.bcast(RANK, root=template[5]) == 2
    mw.barrier(on=template[:3])
    with mw.task(nodes[:, "*"]):
        assert mw.reduction(RANK, "max") == [2, 3, 2, 3][RANK]
        assert mw.bcast(RANK) == RANK % 2
        with pytest.raises(ValueError, match="are executing"):
            mw.reduction(1, on=nodes)
    with mw.task(nodes[0]) as member:
        if not member:
            with pytest.raises(ValueError, match="outside the task"):
                mw.reduction(1)


def test_bcast_of_arrays_and_objects(monkeypatch):
    monkeypatch.setattr(counts, "MOST_PER_CALL", 40)
    root, values = SIZE - 1, np.arange(24.0).reshape(4, 6)
    mine = np.array(values * (root == RANK), order="CF"[RANK % 2])
    assert mw.bcast(mine, root) is mine
    np.testing.assert_array_equal(mine, values)
    values.flags.writeable = False
    np.testing.assert_array_equal(mw.bcast(values if root == RANK else None, root), values)
    for thing in (None, 2.5, "x" * 230, {"long": list(range(500))}):
        assert mw.bcast(thing if root == RANK else 0, root) == thing
    np.testing.assert_array_equal(mw.reduction(values.copy()), values * SIZE)
    if RANK:
        with pytest.raises(ValueError, match=r"\(2,\).*root has.*\(3,\)"):
            mw.bcast(np.zeros(2))
    else:
        mw.bcast(np.zeros(3))


def test_one_async_id_serves_a_mix():
    total, shared, nothing = np.array(RANK + 1.0), np.full(6, RANK), np.empty((0, 2))
    mw.reduction(total, async_id=7)
    mw.bcast(shared[::2], async_id=7)
    mw.reduction(nothing, "max", async_id=7)
    mw.barrier(async_id=7)
    while not mw.test_async(7):
        pass
    assert total == SIZE * (SIZE + 1) / 2
    assert shared.tolist() == [0, RANK] * 3


@pytest.mark.mpi_ranks(2)
def test_a_barrier_holds_until_all_have_come():
    if RANK == 0:
        mw.barrier(async_id=1)
        assert not mw.test_async(1)
    WORLD.Barrier()
    if RANK == 1:
        mw.barrier()
    mw.wait_async(1)


@pytest.mark.parametrize(
    ("call", "error", "text"),
    [
        (lambda: mw.reduction(1, "mean"), ValueError, "op='mean'"),
        (lambda: mw.reduction([1]), TypeError, "value is of type list"),
        (lambda: mw.reduction(1.0, "&"), TypeError, "pass integers"),
        (lambda: mw.reduction(1.0, async_id=1), TypeError, r"np.array\(value\)"),
        (lambda: mw.reduction(1.0, "firstmax"), TypeError, "needs location"),
        (lambda: mw.reduction(1.0, "max", location=1), TypeError, "takes no location"),
        (lambda: mw.reduction(np.ones(2), "lastmax", location=np.ones(3, int)), TypeError, "value's shape"),
        (lambda: mw.reduction(np.broadcast_to(1, 3)), ValueError, "read-only"),
        (lambda: mw.bcast(1, root=SIZE), IndexError, "root"),
        (lambda: mw.bcast(np.array([None])), TypeError, "references"),
        (lambda: mw.bcast((lambda: 1) if RANK == 0 else None), TypeError, "cannot be pickled"),
        (lambda: mw.barrier(on=3), TypeError, "on=3"),
    ],
)
def test_bad_arguments(call, error, text):
    with pytest.raises(error, match=text):
        call()


@pytest.mark.mpi_ranks(2, 3)
def test_check_mode_names_what_differs(monkeypatch):
    monkeypatch.setitem(vars(settings()), "check", True)
    odd = RANK == 1
    for name, call in {
        "op": lambda: mw.reduction(1, "max" if odd else "sum"),
        "shape": lambda: mw.reduction(np.ones(2 + odd)),
        "dtype": lambda: mw.reduction(np.ones(2, int if odd else float)),
        "root": lambda: mw.bcast(1, int(odd)),
        "operation": mw.barrier if odd else mw.sync_all,
    }.items():
        with pytest.raises(ValueError, match=f"differ in {name}:"):
            call()
    with pytest.raises(TypeError, match="value is of type list"):
        mw.reduction([] if odd else 1)
    assert mw.reduction(1) == SIZE


@pytest.mark.mpi_ranks(2, 3, 4)
def test_reductions_that_differ_raise_without_check_mode_and_write_nothing():
    odd, memory = RANK == 1, np.ones(40_000)
    for name, call in {
        "shape": lambda: mw.reduction(memory[: 10_000 if odd else None]),
        "dtype": lambda: mw.reduction(memory.view(int if odd else float)),
        "op": lambda: mw.reduction(memory, "max" if odd else "sum"),
        "indices in location": lambda: mw.reduction(1, "firstmax", location=(0,) * (1 + odd)),
    }.items():
        with pytest.raises(ValueError, match=f"differ in {name}:"):
            call()
    assert (memory == 1).all()
    for ours, theirs in permutations(["sum", "prod", "max", "min"], 2):
        with pytest.raises(ValueError, match=r"another call|differ in op"):
            mw.reduction(1.0, ours if odd else theirs)
    assert mw.reduction(1) == SIZE


@pytest.mark.mpi_ranks(2, 3)
def test_an_async_reduction_that_differs_raises_at_the_wait():
    mw.reduction(np.ones(3), "max" if RANK == 1 else "sum", async_id=1)
    with pytest.raises(ValueError, match=r"another call|differ in op"):
        mw.wait_async(1)
    assert mw.reduction(1) == SIZE


@pytest.mark.mpi_ranks(1, 3, 4)
@pytest.mark.parametrize("op", ["firstmax", "firstmin", "lastmax", "lastmin"])
@pytest.mark.parametrize("descending", [True, (True, False), (False, True)], ids=str)
def test_ties_follow_the_serial_order_of_descending_loops(op, descending):
    world, rng = MPI.COMM_WORLD, np.random.default_rng(len(op))
    values = rng.integers(2, size=(12, world.size))
    places = np.array([np.divmod(rng.permutation(9)[: world.size], 3) for _ in values]).transpose(1, 0, 2)
    loops = [range(3)[:: -1 if down else 1] for down in np.broadcast_to(descending, 2)]
    expected = []
    for row, rows, columns in zip(values, *places, strict=True):
        best = row.max() if op.endswith("max") else row.min()
        ties = set(zip(rows[row == best], columns[row == best], strict=True))
        met = [(i, j) for i in loops[0] for j in loops[1] if (i, j) in ties]
        expected.append((best, met[0 if op.startswith("first") else -1]))
    mine, (i, j) = values[:, world.rank].copy(), places[..., world.rank].astype(np.uint8)
    for k, wanted in enumerate(expected):
        assert mw.reduction(mine[k], op, location=(i[k], j[k]), descending=descending) == wanted
    mw.reduction(mine, op, location=(i, j), descending=descending)
    assert list(zip(mine, zip(i, j, strict=True), strict=True)) == expected
    with pytest.raises(TypeError, match="descending takes True or False"):
        mw.reduction(1, op, location=0, descending="no")
    with pytest.raises(TypeError, match="orders a location"):
        mw.reduction(1, "max", descending=True)

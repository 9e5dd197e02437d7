import gc
import tracemalloc
import weakref

import numpy as np
import pytest
from mpi4py import MPI

import middleware as mw
from middleware.requests.settings import settings
from middleware.transfer import binding
from middleware.transfer.cache import cache
from support.assignments import numbered, random_keys
from support.layouts import random_case

pytestmark = pytest.mark.mpi_ranks(1, 2, 3, 4)
WORLD = MPI.COMM_WORLD


def holding(values, dist="block", onto=None):
    values = np.asarray(values)
    u = mw.zeros(mw.Template(values.shape, dist, onto), values.dtype)
    u.local = values[u.indices()]
    return u


def assert_holds(u, values):
    np.testing.assert_array_equal(u.local, np.asarray(values)[u.indices()])


class Mirrored:
    """A random distributed or local array, and the NumPy array that it should equal."""

    def __init__(self, rng, dtype, may_be_local):
        count = WORLD.size if rng.random() < 0.6 else int(rng.integers(1, WORLD.size + 1))
        first, case = int(rng.integers(WORLD.size - count + 1)), random_case(rng, count)
        self.model = rng.integers(1, 999, case.shape).astype(dtype)
        if may_be_local and rng.random() < 0.2:
            self.array = np.flip(np.asfortranarray(np.flip(self.model)).copy("F"))
            return
        template = case.template(mw.Nodes()[first : first + count])
        self.array = mw.zeros(template, dtype, case.shadow, rng.choice(["C", "F"]))
        self.array.padded = self.expected()

    def expected(self):
        if isinstance(self.array, np.ndarray):
            return self.model
        padded, owned = np.zeros_like(self.array.padded), self.array.indices()
        places = [
            along if width == "full" else width[0] + np.arange(along.size).reshape(along.shape)
            for along, width in zip(owned, self.array.shadow, strict=True)
        ]
        padded[tuple(places)] = self.model[owned]
        return padded

    def memory(self):
        return getattr(self.array, "padded", self.array)


def blocking(target, source):
    mw.gmove(target, source)


def asynchronous(target, source):
    mw.gmove(target, source, async_id=3)
    mw.wait_async(3)


def persistent(target, source):
    with mw.gmove_init(target, source) as request:
        request.Start()
        request.Wait()


@pytest.mark.parametrize("move", [blocking, asynchronous, persistent])
def test_random_sections_of_random_layouts(move):
    rng = np.random.default_rng(len(move.__name__))
    for _ in range(30):
        target = Mirrored(rng, float, may_be_local=True)
        source = target if rng.random() < 0.25 else Mirrored(rng, rng.choice(["f8", "f8", ">i2"]), True)
        to, of = random_keys(rng, target.model.shape, source.model.shape)
        for _ in range(2):
            source.memory()[...] *= 2
            source.model *= 2
            move(target.array[to], source.array[of])
            target.model[to] = source.model[of].copy()
            np.testing.assert_array_equal(target.memory(), target.expected())


def test_overlap_strides_scalars_and_single_cells():
    a, b = holding(np.arange(8)), holding(np.arange(8), "cyclic")
    mw.gmove(a[::2], b[4:])
    assert_holds(a, [4, 1, 5, 3, 6, 5, 7, 7])
    mw.gmove(b[1:], b[:7])
    assert_holds(b, [0, 0, 1, 2, 3, 4, 5, 6])
    mw.gmove(b, b[::-1])
    mw.gmove(b[-3:], 9)
    mw.gmove(b[:2], a[2])
    mw.gmove(b[2:][:2], [7, 8])
    assert_holds(b, [5, 5, 7, 8, 2, 9, 9, 9])
    cell = np.zeros(())
    mw.gmove(cell, b[3])
    assert cell == 8


def test_a_large_transposition_repeats_with_new_values():
    whole = numbered((300, 401))
    rows, columns = holding(whole, ["block", "*"]), holding(0 * whole, ["*", mw.Cyclic(7)])
    with mw.gmove_init(columns, rows) as request:
        for turn in range(1, 4):
            rows.local += 1
            request.Start()
            request.Wait()
            assert_holds(columns, whole + turn)


def test_fills_casts_and_copies_within_a_rank_need_no_buffer():
    u, ints = mw.zeros((12, 10**5)), mw.zeros((12, 10**5), "i4")
    for target, source in (ints, holding([2])[0]), (u, ints), (u[:, :50_000], u[:, 50_000:]):
        tracemalloc.start()
        mw.gmove(target, source)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert peak < 3 * 10**5
    assert (u.local == 2).all()


def test_moves_of_different_arrays_may_start_in_any_order():
    pairs = [(holding(np.zeros(9), "cyclic"), holding(np.arange(9.0) + k)) for k in range(3)]
    for target, source in pairs[:: -1 if WORLD.rank % 2 else 1]:
        mw.gmove(target, source, async_id=1)
    mw.wait_async(1)
    for k, (target, _) in enumerate(pairs):
        assert_holds(target, np.arange(9.0) + k)


def test_the_same_move_may_be_in_flight_twice():
    target, source = holding(np.zeros(9), "cyclic"), holding(np.arange(9.0))
    for async_id in 1, 2:
        mw.gmove(target, source, async_id)
    mw.wait_async(2, 1)
    assert_holds(target, np.arange(9.0))


def test_a_casting_move_that_is_freed_in_flight_still_finishes():
    target, source = holding(np.zeros((3, 8)), ["*", "cyclic"]), holding(np.arange(8))
    with mw.gmove_init(target, source) as request:
        request.Start()
    while not (target.local == target.indices()[1]).all():
        mw.test_async(0)
    assert_holds(target, [np.arange(8)] * 3)


def test_arrays_on_different_communicators():
    backwards = WORLD.Split(0, -WORLD.rank)
    a, b = holding(np.arange(9.0), onto=backwards), holding(np.zeros(9), "cyclic")
    mw.gmove(b, a)
    mw.gmove(a, b[::-1])
    assert_holds(b, np.arange(9.0))
    assert_holds(a, np.arange(9.0)[::-1])
    backwards.Free()
    if WORLD.size > 1:
        with pytest.raises(ValueError, match="communicator"):
            mw.gmove(holding(np.zeros(9), onto=MPI.COMM_SELF), b)


@pytest.mark.mpi_ranks(2, 4)
def test_tasks_move_their_own_arrays_and_refuse_others():
    nodes = mw.Nodes((2, -1))
    wide, also_wide = holding(np.ones(6)), holding(np.ones(6))
    mw.gmove(wide, also_wide)
    with mw.task(nodes["*", :]):
        values, found = np.arange(6.0) + nodes.coords[0], np.zeros(6)
        own = holding(values, "cyclic")
        mw.gmove(found, own)
        assert found.tolist() == values.tolist()
        for target, source in (own, wide), (wide, own), (wide, also_wide), (wide, 0), (found, wide):
            with pytest.raises(ValueError, match="executing"):
                mw.gmove(target, source)
    assert_holds(wide, np.ones(6))


def test_bad_arguments_raise_before_anything_is_written():
    u, v = holding(np.arange(8)), holding(np.ones(8))
    for error, words, target, source in [
        (ValueError, "shape", u[1:], u),
        (ValueError, "shape", u[4:12], u),
        (ValueError, "shape", np.zeros(7), u),
        (TypeError, "dtype float64", u, v),
        (TypeError, "dtype complex128", v, np.ones(8, complex)),
        (TypeError, "dtype object", v, np.ones(8, object)),
        (ValueError, "cannot be stored", u, "text"),
        (TypeError, "NoneType", v, None),
        (TypeError, "Template", v, v.template),
        (TypeError, "target is of type list", [0] * 8, u),
        (ValueError, "read-only", np.broadcast_to(0, 8), u),
    ]:
        with pytest.raises(error, match=words):
            mw.gmove(target, source)
    with pytest.raises(TypeError, match="async_id"):
        mw.gmove(u, 0, async_id="one")
    assert_holds(u, np.arange(8))
    assert_holds(v, np.ones(8))


@pytest.mark.mpi_ranks(1)
def test_sections_hold_no_values():
    u = mw.zeros((4, 6))
    assert (u[1, ::-2].shape, u[1].ndim, u[1].dtype) == ((3,), 1, float)
    assert repr(u[1, ::-2]).endswith("[1, 5:0:-2]")
    for use in np.asarray, bool, float, list, lambda section: section == 0, lambda _: u.__setitem__(0, 1):
        with pytest.raises(TypeError, match=r"gmove|\.local"):
            use(u[0])


@pytest.mark.mpi_ranks(2)
def test_what_is_cached_goes_with_either_array():
    kept = holding(np.zeros(40))
    for direction in 1, -1:
        dropped = holding(np.ones(40), "cyclic")
        for k in range(20):
            mw.gmove(*(kept[k:], dropped[k:])[::direction])
        key = np.int64(id(dropped._share)).tobytes()
        assert sum(isinstance(each, bytes) and key in each for each in cache.entries) == 20
        memory = weakref.ref(dropped.padded)
        gc.disable()
        del dropped
        gc.enable()
        assert memory() is None and not any(isinstance(each, bytes) and key in each for each in cache.entries)


@pytest.mark.mpi_ranks(2, 3)
def test_check_mode_finds_ranks_that_differ(monkeypatch):
    monkeypatch.setitem(vars(settings()), "check", True)
    u, v, odd = holding(np.zeros(8)), holding(np.arange(8.0), "cyclic"), int(WORLD.rank == 1)
    for move in blocking, persistent:
        with pytest.raises(ValueError, match="differ in source"):
            move(u[:4], v[odd : odd + 4])
        with pytest.raises(ValueError, match="does not fit"):
            move(u[odd:], v)
    with pytest.raises(ValueError, match="differ in root"):
        u.gather(odd)
    assert_holds(u, np.zeros(8))
    with pytest.raises(ValueError, match="differ in target"):
        asynchronous(u[odd:], 1)
    blocking(u, v)
    assert_holds(u, np.arange(8.0))


def test_loops_of_templates_and_arrays():
    u = mw.zeros(mw.Template(11, [mw.Cyclic(2)]))
    for box in u.loop(range(9, 0, -2)).boxes:
        u.padded[box.at()] = box.indices[0]
    assert_holds(u, [0, 1, 0, 3, 0, 5, 0, 7, 0, 9, 0])
    assert list(u.template.loop()) == u.indices()[0].tolist()


@pytest.mark.parametrize("order", "CF")
def test_shifts_go_in_stages_that_overwrite_no_source(order, monkeypatch):
    monkeypatch.setattr(binding, "STAGE_BYTES", 100)
    rng, u = np.random.default_rng(5), mw.zeros((23, 11), shadow=1, order=order)
    for _ in range(20):
        whole, steps = rng.random(u.shape), rng.choice([1, 1, 2, -1], 2)
        u.scatter(whole, root=None)
        to, of = (
            tuple(
                slice(start, start + size - 3, step) if step > 0 else slice(start + size - 4, start, step)
                for start, size, step in zip(rng.integers(0, 4, 2), u.shape, steps, strict=True)
            )
            for _ in "ab"
        )
        mw.gmove(u[to], u[of])
        whole[to] = whole[of].copy()
        np.testing.assert_array_equal(u.gather(root=None), whole)


def test_a_shift_buffers_no_copy_of_the_block():
    u = mw.zeros((mw.Nodes().size * 1000, 1000))
    tracemalloc.start()
    mw.gmove(u[1:], u[:-1])
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < u.local.nbytes / 10

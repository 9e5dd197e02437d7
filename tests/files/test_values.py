"""Values come back exactly, and as the release that wrote tests/data/state-1 stored them."""

import json
import pickle
import random
import struct
from collections import namedtuple
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import middleware as mw
from middleware.files.values import decoded, encoded
from support.assignments import numbered
from support.files import contents, holding

SAMPLE = Path(__file__).parents[1] / "data" / "state-1"
VALUES = {
    "step": 12,
    "time": 0.1 + 0.2,
    "simple": [None, True, 'ω "<\n\ud800', 1.0, -0.0, 5e-324, b"\0\xff", 1 - 2j, (), (1, [2, (3,)])],
    "not finite": [float("inf"), -float("inf"), struct.unpack(">d", bytes.fromhex("fff8000000000123"))[0]],
    "big": [2**53 + 1, -(2**200)],
    "dicts": [{"b": 1, "a": {}}, {"$int": 1}, {1: "one", (2, 3): None}],
    "scalars": [
        np.float64(0.1),
        np.float32(0.1),
        np.float16("nan"),
        np.uint64(2**64 - 1),
        np.True_,
        np.str_("a"),
    ],
    "more scalars": [np.complex64(1j), np.datetime64("2001-02-03"), ml_dtypes.bfloat16(1.5), np.bytes_(b"")],
    "nested": [np.arange(6, dtype=">i2").reshape(2, 3), np.ones(2, [("a", "<f4"), ("ω", "u1", (2,))])],
    "empty": np.zeros((0, 2), "<f4"),
    "no axes": np.array(2.5),
    "table": np.arange(6.0).reshape(2, 3),
    "rng": np.random.PCG64(1).state,
}


def exactly(value):
    """Equal only for the same types and bits."""
    if isinstance(value, list | tuple):
        return type(value), [*map(exactly, value)]
    if isinstance(value, dict):
        return [(exactly(key), exactly(item)) for key, item in value.items()]
    if isinstance(value, np.ndarray | np.generic):
        return type(value), value.dtype, value.shape, value.tobytes()
    return pickle.dumps(value)


def assert_same(found, expected):
    assert {name: exactly(each) for name, each in found.items()} == {
        name: exactly(each) for name, each in expected.items()
    }


def sample_state():
    return {"u": holding(numbered((5, 3))), "v": holding(numbered((6, 2)).astype("<i4"), order="F"), **VALUES}


@pytest.mark.mpi_ranks(1, 2, 3)
def test_the_sample_of_version_1_loads():
    u, v = mw.zeros(mw.Template((5, 3), ["cyclic", "*"])), mw.zeros((6, 2), "i4")
    assert_same(mw.load(SAMPLE, {"u": u, "v": v}), VALUES)
    np.testing.assert_array_equal(u.gather(None), numbered((5, 3)))
    np.testing.assert_array_equal(v.gather(None), numbered((6, 2)))


@pytest.mark.mpi_ranks(1, 2, 3)
def test_any_rank_count_writes_the_bytes_of_the_sample(mpi_tmp_path):
    mw.save(mpi_tmp_path, sample_state())
    assert contents(mpi_tmp_path) == contents(SAMPLE)


@pytest.mark.mpi_ranks(2)
def test_random_numbers_go_on_where_they_were(mpi_tmp_path):
    from mpi4py import MPI

    kinds = np.random.PCG64, np.random.MT19937, np.random.Philox, np.random.SFC64
    generators = [np.random.Generator(kind(MPI.COMM_WORLD.rank)) for kind in kinds]
    legacy, pythons = np.random.RandomState(1), random.Random(1)

    def draw():
        return [each.random(3, "f4").tolist() for each in generators], legacy.normal(), pythons.gauss()

    draw()
    gathered = MPI.COMM_WORLD.allgather([each.bit_generator.state for each in generators])
    mw.save(mpi_tmp_path, {"rng": gathered, "legacy": legacy.get_state(), "python": pythons.getstate()})
    expected, values = draw(), mw.load(mpi_tmp_path)
    for generator, state in zip(generators, values["rng"][MPI.COMM_WORLD.rank], strict=True):
        generator.bit_generator.state = state
    legacy.set_state(values["legacy"])
    pythons.setstate(values["python"])
    assert draw() == expected


@pytest.mark.mpi_ranks(2)
def test_padding_and_the_order_of_keys_may_differ_between_ranks(mpi_tmp_path):
    rank = mw.Nodes().rank
    padded = np.full(16, rank, "u1").view(np.dtype([("a", "u1"), ("b", "f4")], align=True))
    padded["a"], padded["b"] = 1, 2
    by_number = dict([(1, "a"), ((2, 3), "b")][:: 1 - 2 * rank])
    options = dict([("a", 1), ("b", by_number)][:: 1 - 2 * rank])
    mw.save(mpi_tmp_path, {"top": padded, "nested": [padded, np.longdouble(1) / 3], "options": options})
    values = mw.load(mpi_tmp_path)
    assert values["top"].tolist() == values["nested"][0].tolist() == [(1, 2), (1, 2)]
    assert values["nested"][1] == np.longdouble(1) / 3 and values["options"] == options
    assert values["top"].flags.writeable and values["nested"][0].flags.writeable


LEAVES = (
    st.none() | st.booleans() | st.integers() | st.floats() | st.text() | st.binary() | st.complex_numbers()
)
TREES = st.recursive(
    LEAVES,
    lambda inner: (
        st.lists(inner) | st.tuples(inner, inner) | st.dictionaries(st.text("$a") | st.integers(), inner)
    ),
    max_leaves=10,
)


@given(TREES)
@settings(derandomize=True, database=None, deadline=None, max_examples=30)
def test_any_tree_survives_strict_json(value):
    text = json.dumps(encoded(value, "value"), allow_nan=False)
    assert exactly(decoded(json.loads(text))) == exactly(value)


def test_an_integer_may_be_longer_than_python_prints():
    assert decoded(json.loads(json.dumps(encoded(10**5000, "value")))) == 10**5000


@pytest.mark.parametrize(
    ("value", "message"),
    [
        ({1}, "is of type set"),
        (namedtuple("Point", "x")(1), "is of type Point"),
        (np.ma.ones(2), "is of type MaskedArray"),
        (np.rec.array([(1,)], "i4,")[0], "is of type record"),
        (type("Metres", (np.float64,), {})(1), "is of type Metres"),
        *((text, "ends in a NUL") for text in (np.bytes_(b"a\0"), np.str_("\0"))),
        (np.array([None]), "has dtype object"),
        (np.array(["a"], "T"), "has dtype StringDType"),
        (np.random.default_rng(), "bit_generator.state"),
    ],
)
def test_what_would_not_come_back_is_refused(value, message):
    with pytest.raises(TypeError, match=rf"value\['a'\]\[1\] .*{message}"):
        encoded({"a": [0, value]}, "value")

"""Whatever dtype `save` takes, `load` returns, and never as another one where the file can tell."""

import io
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from numpy._core._multiarray_umath import _get_sfloat_dtype

import middleware as mw
from middleware.files import npy_headers

pytestmark = [pytest.mark.mpi_ranks(2), pytest.mark.filterwarnings("error")]
DATA = Path(__file__).parents[1] / "data"
BFLOAT, E4M3, E5M2 = map(np.dtype, (ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2))
FIELDS = [("a", BFLOAT, (2,)), ("b", E5M2), ("c", "f4")]
UNION = "i4", [("low", "i2"), ("high", "i2")]
SCALED = _get_sfloat_dtype()  # NumPy's own example of a user's DType class, which has a parameter
OF_ML_DTYPES = [kind for kind in vars(ml_dtypes).values() if np.generic in getattr(kind, "__mro__", ())]
OTHERS = [
    FIELDS,
    BFLOAT.newbyteorder(),
    np.dtype([("ω", [("a", E4M3)]), ("b", "f8")], align=True),
    SCALED(2.0),
    UNION,
    [((int, "titled"), "f4")],
    {"names": ["", "b"], "formats": ["V2", "f4"]},
    {"names": ["a", "b"], "formats": ["f4", "f4"], "offsets": [4, 0]},
    np.dtype("f8", metadata={"unit": "m"}),
    [(f"field {k}", "u1") for k in range(20)],
]


@pytest.fixture
def path(mpi_tmp_path):
    return mpi_tmp_path / "u.npy"


def own_bytes(u):
    """This rank's part of an array whose bytes count up."""
    return (
        np.arange(u.shape[0] * u.dtype.itemsize).astype("u1").reshape(u.shape[0], -1)[u.indices()].tobytes()
    )


def saved(dtype, path):
    u = mw.zeros(5, dtype)
    u.local.view("u1")[:] = np.frombuffer(own_bytes(u), "u1")
    u.save(path)
    return path


def assert_loads(path, dtype):
    u = mw.zeros(mw.Template(5, ["cyclic"]), dtype)
    u.load(path)
    assert u.local.tobytes() == own_bytes(u), dtype


def on_first(action, *arguments):
    mw.barrier()
    if mw.Nodes().rank == 0:
        action(*arguments)
    mw.barrier()


def test_every_dtype_comes_back(path, monkeypatch):
    monkeypatch.setattr(npy_headers, "_LONGEST_HEADER", 200)
    assert ml_dtypes.bfloat16 in OF_ML_DTYPES
    for dtype in OF_ML_DTYPES + OTHERS:
        assert_loads(saved(dtype, path), dtype)
        assert np.load(path).nbytes == 5 * np.dtype(dtype).itemsize
    assert np.load(saved(BFLOAT, path)).view("u1").tolist() == list(range(10))
    assert_loads(path, "V2")
    assert_loads(saved("i4", path), UNION)


def test_stored_files_still_load():
    for name, dtype in ("bfloat16", BFLOAT), ("float8_e5m2", E5M2), ("fields", FIELDS):
        assert_loads(DATA / f"checkpoint-0.1-{name}.npy", dtype)
    assert_loads(DATA / "checkpoint-commented-fields.npy", FIELDS)


def test_bytes_are_not_taken_for_another_dtype(path):
    groups = [
        [BFLOAT, BFLOAT.newbyteorder(), "f2", "u2"],
        [E4M3, E5M2, ml_dtypes.float8_e4m3fnuz, ml_dtypes.int4],
        [[("a", E4M3), ("b", E5M2)], [("a", E5M2), ("b", E4M3)], [("b", E4M3), ("a", E5M2)]],
        [SCALED(2.0), SCALED(3.0)],
    ]
    for group in groups:
        for written in [*group, f"V{np.dtype(group[0]).itemsize}"]:
            saved(written, path)
            for other in (each for each in group if each is not written):
                with pytest.raises(ValueError, match="load it into an array of its dtype"):
                    mw.zeros(5, other).load(path)
    with pytest.raises(ValueError, match="has dtype 'bfloat16', not float16"):
        mw.zeros(5, "f2").load(saved(BFLOAT, path))
    for name, other in ("bfloat16", "f2"), ("bfloat16", groups[0][1]), ("float8_e5m2", E4M3):
        with pytest.raises(ValueError, match=name):
            mw.zeros(5, other).load(DATA / f"checkpoint-0.1-{name}.npy")


def test_raw_cells_under_the_header_of_a_pickle_load_but_a_pickle_does_not(path):
    """The first release wrote that header for a user's DType class."""
    pickled = io.BytesIO()
    np.save(pickled, np.full(5, None))
    on_first(path.write_bytes, pickled.getvalue()[:128] + bytes(range(40)))
    assert_loads(path, SCALED(2.0))
    on_first(path.write_bytes, pickled.getvalue())
    with pytest.raises(ValueError, match="pickled"):
        mw.zeros(5, SCALED(2.0)).load(path)


def test_other_headers_are_numpys_own():
    for dtype in map(np.dtype, ["f8", ">U3", [(f"field {k}", "u1") for k in range(4000)]]):
        theirs, fields = io.BytesIO(), np.lib.format.header_data_from_array_1_0(np.zeros((12, 3), dtype))
        getattr(np.lib.format, f"write_array_header_{2 if dtype.names else 1}_0")(theirs, fields)
        assert npy_headers.header_bytes((12, 3), dtype) == theirs.getvalue()

"""Bad input to a series raises on every rank, and changes no file."""

import errno
import json
import resource
import shutil

import ml_dtypes
import numpy as np
import pytest
from mpi4py import MPI

import middleware as mw
from support.files import on_first, read_steps, refused

pytestmark = pytest.mark.mpi_ranks(2)
RANK, SIZE = MPI.COMM_WORLD.rank, MPI.COMM_WORLD.size
XY = "x", "y"


@pytest.fixture(params=["run.zarr", "run.pvd"])
def path(mpi_tmp_path, request):
    return mpi_tmp_path / request.param


def started(path, **options):
    series = mw.Series(path, dims=XY, **options)
    for time in 1, 2:
        series.append(time, u=mw.zeros((4, 3)))
    return series


def assert_times(path, times):
    on_first(lambda: np.testing.assert_equal(read_steps(path, "u")[0], times))


def test_bad_options_on_one_rank(path):
    started(path)
    for options, error, message in [
        ({"path": path.with_suffix(".nc")}, ValueError, "run.nc.*end it in"),
        ({"mode": "r"}, ValueError, "mode='r'"),
        ({"dims": 2}, TypeError, "dims=2"),
        *(({"dims": dims}, ValueError, "each name once") for dims in (["x", "x"], ["time"], ["x", "x_face"])),
        ({"dims": ["../x"]}, ValueError, "dimension '../x' has a path separator"),
        *(({"spacing": each}, ValueError, "spacing=") for each in (0, (1, 2, 3), "a", np.nan, {"x": 1})),
        ({"origin": 1j}, ValueError, "origin="),
        ({"coords": [[1], [2]]}, TypeError, "coords is of type list"),
        ({"coords": {"z": [1]}}, ValueError, "'z', which is no dimension"),
        *(({"coords": {"x": each}}, ValueError, r"coords\['x'\]") for each in ([[1]], [1, [2]], [])),
        ({"attrs": "Pa"}, TypeError, "attrs='Pa'"),
        ({"attrs": {"u": {"units": object()}}}, TypeError, "attrs=.* holds an object"),
        ({"attrs": {"a\0": 1}}, ValueError, "attrs"),
        ({"attrs": {"a": np.nan}}, ValueError, "attrs="),
        *([({"spacing": 2}, ValueError, "differ in spacing")] * (SIZE > 1)),
        *([({"coords": {"x": [1, 2]}}, ValueError, "differ in coords")] * (SIZE > 1)),
    ]:
        with refused(path, error, message):
            mw.Series(**{"path": path, "dims": XY, "mode": "w"} | (options if RANK == SIZE - 1 else {}))


@pytest.mark.parametrize("mode", [None, "a"])
def test_a_bad_step_changes_nothing_and_the_series_goes_on(path, mode):
    series = started(path)
    series = mw.Series(path, dims=XY, mode="a") if mode else series
    u, cells, time = mw.zeros((4, 3)), mw.Template((4, 3)), 0 if mode else 3
    for arrays, error, message in [
        ({}, TypeError, "needs a field"),
        ({"u": u.local}, TypeError, "u is of type ndarray"),
        ({"../u": u}, ValueError, "path separator"),
        ({".zarray": u}, ValueError, "cannot name a file"),
        ({"v": u}, ValueError, r"has the fields \['u'\], not \['v'\]"),
        ({"u": u, "v": u}, ValueError, "has the fields"),
        ({"u": u[:2]}, ValueError, rf"{path.name}' has 'u' as float64 of shape \(4, 3\)"),
        ({"u": mw.zeros((4, 3), "f4")}, ValueError, "not float32"),
        ({"u": mw.zeros(mw.Template((3, 3)).stagger(0))}, ValueError, "x_face"),
        ({"u": u, "v": u[::2]}, ValueError, "'v' has the length 2 along 'x', but the field 'u' has 4"),
        ({"u": u, "v": mw.zeros(cells.stagger(1))[:, 1:]}, ValueError, "length 3 along 'y_face'"),
        ({"u": u[:0]}, ValueError, "no cells along 'x'"),
        ({"u": mw.zeros(4)}, ValueError, r"shape \(4,\), but dims="),
        ({"u": u[None, 0]}, ValueError, "None added"),
        *(({"u": mw.zeros((4, 3), each)}, TypeError, "lacks") for each in ("g", "i4,f4", ml_dtypes.bfloat16)),
    ]:
        with refused(path, error, message):
            series.append(time, **arrays)
    not_finite = np.nan, 10**400, np.float32("inf")
    for bad in "now", None, *not_finite, *([] if mode else [2, 1.5]), *([3 + RANK] * (SIZE > 1)):
        with refused(path, (TypeError, ValueError), "time"):
            series.append(bad, u=u, async_id=1)
    series.append(3, u=u)
    series.close()
    with refused(path, ValueError, "is closed"):
        series.append(4, u=u)
    assert_times(path, [1, 2, 3])


def test_what_only_one_format_refuses(mpi_tmp_path):
    zarr, pvd, u = mpi_tmp_path / "run.zarr", mpi_tmp_path / "run.pvd", mw.zeros((4, 3, 2))
    with refused(pvd, ValueError, "at most three"):
        mw.Series(pvd, dims=list("xyzw"))
    with refused(pvd, ValueError, "not evenly spaced"):
        mw.Series(pvd, dims=XY, coords={"x": [0, 1, 3]})
    series = mw.Series(pvd, dims=list("xyz"))
    with refused(pvd, ValueError, "needs a series of its own"):
        series.append(0, u=u, surface=u[:, :, -1])
    series = mw.Series(zarr, dims=list("xyz"), coords={"z": [0, 1, 3]})
    for name in "x", "y_face", "time", "zarr.json":
        with refused(zarr, ValueError, "rename it"):
            series.append(0, **{name: u[:, :, 0]})
    with refused(zarr, ValueError, r"coords\['z'\] has 3"):
        series.append(0, u=u)
    with refused(zarr, ValueError, "not transposed"):
        series.append(0, u=u[:, :, 0].T)


def test_it_is_not_continued_on_another_grid(path):
    started(path, coords={"x": [0, 1, 2, 3]})
    for options in {"dims": ("y", "x")}, {"spacing": 3}, {"coords": {"x": [1, 2, 3, 4]}}:
        with refused(path, ValueError, f"{path.name}' was written with other"):
            mw.Series(path, **{"dims": XY, "mode": "a"} | options)


def description_of(path):
    return path / ".zmetadata" if path.suffix == ".zarr" else path.with_suffix(".steps") / "series.json"


def replace_in(file, old, new):
    assert old in file.read_text()
    file.write_text(file.read_text().replace(old, new))


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda path: description_of(path).unlink(), "has no"),
        (lambda path: description_of(path).write_text(json.dumps({"metadata": {}})), "does not say"),
        (lambda path: description_of(path).write_text('{"format": "mid'), "truncated"),
        (lambda path: replace_in(description_of(path), '"version": 1', '"version": 2'), "version 2"),
        (
            lambda path: (shutil.rmtree(path) if path.is_dir() else 0, path.write_text("mine")),
            "is a file|not XML",
        ),
    ],
)
def test_what_is_not_ours_is_never_replaced(path, spoil, message):
    started(path)
    on_first(spoil, path)
    for mode, error in (None, FileExistsError), ("w", FileExistsError), ("a", ValueError):
        with refused(path, error, message):
            mw.Series(path, dims=XY, mode=mode)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda path: replace_in(path, "run.steps/000001", "../000001"), "lists '../000001/step.pvti'"),
        (lambda path: replace_in(path, '"2.0"', '"2,5"'), "timestep='2,5'"),
        (lambda path: replace_in(path, '"2.0"', '"0.5"'), "out of order"),
        (lambda path: replace_in(path, "</VTKFile>", ""), "truncated"),
        (lambda path: path.unlink(), "run.pvd' is missing"),
        (lambda path: shutil.rmtree(path.with_suffix(".steps")), "run.steps' is missing"),
    ],
)
def test_a_damaged_pvd_is_not_continued(mpi_tmp_path, spoil, message):
    started(path := mpi_tmp_path / "run.pvd")
    on_first(spoil, path)
    with refused(path, ValueError, message):
        mw.Series(path, dims=XY, mode="a")


def test_a_pvd_that_an_editor_has_thinned_is_continued(mpi_tmp_path):
    started(path := mpi_tmp_path / "run.pvd")
    text = "\n".join(line.rstrip() for line in path.read_text().splitlines() if "000000" not in line)
    on_first(path.write_text, text.replace('"', "'"), "utf-8-sig", newline="\r\n")
    mw.Series(path, dims=XY, mode="a").append(3, u=mw.zeros((4, 3)))
    assert_times(path, [2, 3])


@pytest.mark.parametrize("async_id", [None, 1])
def test_a_step_that_fails_on_one_rank_can_be_made_again(path, async_id):
    series, u = mw.Series(path, dims=XY), mw.zeros((60, 1000))
    for time in 1, 2:
        limits = resource.getrlimit(resource.RLIMIT_FSIZE)
        try:
            if RANK == SIZE - 1:
                resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, limits[1]))
            with pytest.raises(OSError, match=path.name) as caught:
                series.append(time, u=u, async_id=async_id)
                mw.wait_async(1)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        assert caught.value.errno == errno.EFBIG
        assert_times(path, [1][: time - 1])
        series.append(time, u=u)
    assert_times(path, [1, 2])

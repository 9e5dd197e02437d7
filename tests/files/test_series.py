"""Series, read back with xarray and with VTK."""

import os
import re
from fractions import Fraction
from functools import reduce

import numpy as np
import pytest
from mpi4py import MPI
from numpy.testing import assert_allclose, assert_array_equal

import middleware as mw
from middleware.files import fields, vtk_images, zarr_store
from support.assignments import numbered
from support.files import contents, holding, on_first, random_key, read_pvd, read_steps, read_zarr
from support.layouts import random_case

pytestmark = pytest.mark.mpi_ranks(2)
RANK, SIZE = MPI.COMM_WORLD.rank, MPI.COMM_WORLD.size
XYZ = "x", "y", "z"


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    monkeypatch.setattr(zarr_store, "LEAST_CHUNK_BYTES", 1)


@pytest.fixture
def zarr(mpi_tmp_path):
    return mpi_tmp_path / "run.zarr"


@pytest.fixture
def pvd(mpi_tmp_path):
    return mpi_tmp_path / "run.pvd"


@pytest.fixture(params=["run.zarr", "run.pvd"])
def path(mpi_tmp_path, request):
    return mpi_tmp_path / request.param


def written(path, dims=XYZ, options=None, **arrays):
    """One step, as the first rank reads it. The others get None."""
    with mw.Series(path, dims=dims, mode="w", **options or {}) as series:
        series.append(0.5, **arrays)
    if RANK == 0:
        return read_zarr(path) if path.suffix == ".zarr" else read_pvd(path)[0]


@pytest.mark.mpi_ranks(1, 2, 3, 4)
def test_any_layout_and_section(path, monkeypatch):
    rng = np.random.default_rng(len(path.name))
    for turn in range(10):
        monkeypatch.setattr(fields, "SLAB_BYTES", int(rng.choice([24, 100, 1 << 20])))
        monkeypatch.setattr(vtk_images, "LEAST_DEPTH", int(rng.integers(1, 4)))
        nodes = mw.Nodes()[int(turn % 4 == 3 and SIZE > 1) :]
        case = random_case(rng, nodes.size)
        whole, key = numbered(case.shape), random_key(rng, case.shape) if turn % 2 else (...,)
        u = holding(whole, case.template(nodes), shadow=case.shadow, order=rng.choice(["C", "F"]))
        v = holding(-whole.astype("i2"), order=rng.choice(["C", "F"]))
        dims = XYZ[: whole.ndim]
        kept = [dim for dim, entry in zip(dims, (*key, ..., ...), strict=False) if not isinstance(entry, int)]
        if (found := written(path, dims, u=u[key], v=v[key])) is None:
            continue
        for name, expected in ("u", whole[key]), ("v", -whole.astype("i2")[key]):
            if path.suffix == ".zarr":
                assert found[name].dims == ("time", *kept)
                assert_array_equal(found[name].values, expected[None], strict=True)
            else:
                shape = [expected.shape[kept.index(dim)] if dim in kept else 1 for dim in XYZ]
                assert_array_equal(found.fields[name], expected.reshape(shape), strict=True)


@pytest.mark.parametrize("order", "CF")
@pytest.mark.mpi_ranks(1, 4)
def test_staggered_fields(zarr, pvd, order, monkeypatch):
    monkeypatch.setattr(fields, "SLAB_BYTES", 48)
    monkeypatch.setattr(vtk_images, "LEAST_DEPTH", 2)
    cells = mw.Template((3, 4, 5), onto=mw.Nodes((-1, 1, -1)))
    axes, arrays, wholes = {"p": (), "u": (0,), "w": (2,), "corner": (0, 1, 2)}, {}, {}
    for name, staggered in axes.items():
        wholes[name] = numbered(cells.stagger(*staggered).shape).astype("i4" if name == "w" else "f8") ** 2
        arrays[name] = holding(wholes[name], cells.stagger(*staggered), shadow=1, order=order)
    data = written(zarr, options={"spacing": (1, 2, 0.5), "origin": 10}, top=arrays["u"][:, :, -1], **arrays)
    image = written(pvd, **arrays)
    if RANK == 0:
        assert data.u.dims == ("time", "x_face", "y", "z") and data.top.dims == ("time", "x_face", "y")
        assert data.corner.dims == ("time", "x_face", "y_face", "z_face")
        assert data.x_face.values.tolist() == [10, 11, 12, 13] and data.y.values.tolist() == [11, 13, 15, 17]
        for name, staggered in axes.items():
            assert_array_equal(data[name][0], wholes[name])
            mean = reduce(
                lambda a, k: (np.delete(a, 0, k) + np.delete(a, -1, k)) / 2, staggered, wholes[name]
            )
            assert_array_equal(image.fields[name], mean, strict=True)


def test_a_section_may_be_named_by_its_own_axes(path):
    whole = numbered((3, 4, 5))
    u = holding(whole)
    for section, expected in (u[:, 2], whole[:, 2]), (u[1].T, whole[1].T), (u.T, whole.T):
        if (found := written(path, XYZ[: section.ndim], u=section)) is not None:
            values = found.u.values[0] if path.suffix == ".zarr" else found.fields["u"].squeeze()
            assert_array_equal(values, expected)


def test_dtypes(zarr, pvd):
    in_vtk = {each: each for each in ("i1", "u2", "i4", "u8", "f4")} | {"?": "u1", "f2": "f4", ">f8": "f8"}
    numbers = {f"a{each}": (numbered((5, 3)) % 7).astype(each) for each in (*in_vtk, "c8", ">c16")}
    numbers["ac8"] *= 1 + 2j
    others = {
        f"a{each}": np.arange(15).reshape(5, 3).astype(each) for each in ("S2", "U2", "M8[ns]", "m8[ns]")
    }
    data = written(zarr, XYZ[:2], **{name: holding(whole) for name, whole in (numbers | others).items()})
    image = written(pvd, XYZ[:2], **{name: holding(whole) for name, whole in numbers.items()})
    if RANK == 0:
        for name, whole in (numbers | others).items():
            assert_array_equal(data[name].values[0], whole)
            assert data[name].dtype.newbyteorder("=") == whole.dtype.newbyteorder("=")
        for dtype, stored in in_vtk.items():
            assert_array_equal(
                image.fields[f"a{dtype}"][..., 0], numbers[f"a{dtype}"].astype(stored), strict=True
            )
        for name in "ac8", "a>c16":
            assert_array_equal(image.fields[name][:, :, 0] @ [1, 1j], numbers[name])


def test_coordinates_and_attributes(zarr, pvd):
    attrs = {"title": "a <b> & ω", "Re": np.float64(100), "p": {"units": "Pa"}, "x": {"units": "m"}}
    attrs["solver"] = {"order": 2}
    coords = {"x": np.linspace(0.05, 0.35, 4, dtype="f4"), "y": [7, 5, 3]}
    p = holding(numbered((4, 3)))
    data = written(zarr, XYZ[:2], {"coords": coords | {"y": [0, 1, 10]}, "attrs": attrs}, p=p)
    image = written(pvd, XYZ[:2], {"coords": coords, "attrs": attrs}, p=p)
    spaced = written(pvd, XYZ[:2], {"spacing": {"y": 2, "x": 0.1}, "origin": (-1, 3)}, p=p)
    if RANK == 0:
        assert data.attrs == {"title": "a <b> & ω", "Re": 100, "solver": {"order": 2}}
        assert (data.p.attrs, data.x.attrs) == ({"units": "Pa"}, {"units": "m"})
        assert_array_equal(data.x, coords["x"], strict=True)
        assert data.p.sel(time=0.5, y=10).values.tolist() == [2, 5, 8, 11]
        assert_allclose([image.spacing, image.origin], [(0.1, -2, 1), (0, 8, 0)], atol=1e-7)
        assert image.notes.pop("solver:order") == "2"
        assert image.notes == {"title": "a <b> & ω", "Re": "100.0", "p:units": "Pa", "x:units": "m"}
        assert (spaced.spacing, spaced.origin) == ((0.1, 2, 1), (-1, 3, 0))


def test_names_stay_text(path):
    path = path.with_name(f"<a> & 'ω\"{path.suffix}")
    arrays = {name: holding(numbered(4, k)) for k, name in enumerate(['">', "<AppendedData &amp;", "ω 1"])}
    written(path, ['<"'], **arrays)
    for k, name in enumerate(arrays if RANK == 0 else ()):
        assert read_steps(path, name) == ([0.5], [numbered(4, k).tolist()])


@pytest.mark.mpi_ranks(2, 4)
def test_each_rank_writes_a_share(zarr, pvd):
    for path in zarr, pvd:
        written(path, u=holding(numbered((12, 3, 2))))
    assert len(list(zarr.glob("u/0.*"))) == len(list(pvd.parent.glob("run.steps/000000/*.vti"))) == SIZE


def run(path, mode, times, offset=0, dist=None, order="C", **options):
    u = mw.zeros(mw.Template((5, 3), dist), order=order)
    with mw.Series(path, dims=XYZ[:2], mode=mode, **options) as series:
        for time in times:
            u.scatter(numbered((5, 3), time + offset))
            series.append(time, u=u)


def assert_steps(path, times, offsets):
    expected = [numbered(15, time + offset).tolist() for time, offset in zip(times, offsets, strict=True)]
    on_first(lambda: np.testing.assert_equal(read_steps(path, "u"), (times, expected)))


def assert_options_were_kept(path):
    if path.suffix == ".zarr":
        assert (data := read_zarr(path)).identical(read_zarr(path, consolidated=False))
        assert data.attrs == {"a": 1, "b": 2} and data.y.values.tolist() == [1, 3, 5]
        assert data.u.attrs == {"units": "Pa", "run": "second"}
    else:
        image = read_pvd(path)[2]
        assert image.spacing == (2, 2, 1)
        assert image.notes == {"a": "1", "b": "2", "u:units": "Pa", "u:run": "second"}


@pytest.mark.mpi_ranks(2, 4)
def test_a_restart_continues_on_other_ranks_and_drops_later_steps(path, monkeypatch):
    monkeypatch.setattr(zarr_store, "TIMES_PER_CHUNK", 2)
    run(path, "a", [], spacing=5)
    assert_steps(path, [], [])
    run(path, "a", [0, 1, 2, 3, 4], spacing=2, attrs={"a": 1, "u": {"units": "Pa", "run": "first"}})
    run(path, "a", [])
    assert_steps(path, [0, 1, 2, 3, 4], [0] * 5)
    with mw.task(mw.Nodes()[SIZE // 2 :]) as member:
        if member:
            run(path, "a", [2, 2.5], 100, attrs={"b": 2, "u": {"run": "second"}})
    mw.barrier()
    run(path, "a", [7], 200, ["*", "cyclic"], "F", spacing=2, origin=0)
    assert_steps(path, [0, 1, 2, 2.5, 7], [0, 0, 100, 100, 200])
    on_first(assert_options_were_kept, path)
    run(path, "a", [-1])
    assert_steps(path, [-1], [0])
    assert not [name for name in contents(path.parent) if "u/1." in name or "000001" in name]


def test_an_existing_series_is_refused_or_replaced(path):
    run(path, None, [0, 1])
    with pytest.raises(FileExistsError, match=f"mode='a'.*{path.name}"):
        run(path, None, [2])
    assert_steps(path, [0, 1], [0, 0])
    written(path, ["z"], v=mw.zeros(2))
    assert not [name for name in contents(path.parent) if "/u/" in name or "000001" in name]
    run(path, "w", [5])
    assert_steps(path, [5], [0])


def test_a_change_of_folder_does_not_move_it(path, monkeypatch):
    monkeypatch.chdir(path.parent)
    with mw.Series(os.fsencode(path.name), dims=XYZ[:2]) as series:
        monkeypatch.chdir("/")
        series.append(np.array(1), u=holding(numbered((5, 3), 1)))
    assert_steps(path, [1], [0])


def test_a_spacing_continues_the_coordinates_that_imply_it(pvd):
    run(pvd, None, [0], coords={"x": [0.05, 0.15, 0.25, 0.35, 0.45], "y": [0.05, 0.15, 0.25]})
    run(pvd, "a", [1], spacing=0.1, origin=0)
    with pytest.raises(ValueError, match="other origin"):
        run(pvd, "a", [2], spacing=0.1, origin=1e-6)
    assert_steps(pvd, [0, 1], [0, 0])


def test_replacing_it_keeps_the_users_files(path):
    run(path, None, [0, 1])
    folder = path if path.suffix == ".zarr" else path.with_suffix(".steps")
    mine = [folder / name for name in ("notes.txt", "2024", "20260101", "u/10.png", "plots/7")]
    for file in mine:
        on_first(file.parent.mkdir, exist_ok=True)
        on_first(file.write_text, "mine")
    run(path, "w", [5])
    run(path, "a", [5])
    assert_steps(path, [5], [0])
    assert [file.read_text() for file in mine] == ["mine"] * len(mine)
    assert not [name for name in contents(path.parent) if "u/1." in name or "000001" in name]


def test_replacing_it_removes_links_and_not_what_they_lead_to(path):
    run(path, None, [0, 1])
    part = path / "u" if path.suffix == ".zarr" else path.with_suffix(".steps") / "000001"
    on_first(part.rename, moved := path.parent / "moved")
    on_first(part.symlink_to, moved)
    before = contents(moved)
    run(path, "w", [5, 6])
    assert_steps(path, [5, 6], [0, 0])
    assert contents(moved) == before and not part.is_symlink()


def test_replacing_it_removes_an_array_with_nested_chunks(zarr):
    run(zarr, None, [0])
    on_first((zarr / "extra/0/1").mkdir, parents=True)
    on_first((zarr / "extra/.zarray").touch)
    run(zarr, "w", [5])
    assert not (zarr / "extra").exists()


def test_a_series_that_was_replaced_meanwhile(path):
    series, u = mw.Series(path, dims=XYZ[:2]), holding(numbered((5, 3), 1))
    series.append(2, u=u)
    with mw.Series(path, dims=XYZ[:2], mode="w") as other:
        other.append(2, v=u)
    with pytest.raises(ValueError, match=r"has the fields \['v'\]"):
        series.append(3, u=u)
    run(path, "w", [0])
    series.append(1, u=u)
    assert_steps(path, [0, 1], [0, 0])


def test_a_symbolic_link_is_followed(path):
    run(path, None, [0, 1, 2])
    link = path.parent / "elsewhere" / f"latest{path.suffix}"
    on_first(link.parent.mkdir)
    on_first(link.symlink_to, path)
    run(link, "a", [1], 100)
    assert_steps(path, [0, 1], [0, 100])
    assert link.is_symlink() and os.listdir(link.parent) == [link.name]


@pytest.mark.parametrize("earlier", [[], [0]])
@pytest.mark.parametrize("mode", ["a", "w"])
@pytest.mark.parametrize("others", [[2], [1, 2]])
def test_the_steps_of_another_series_object_are_kept(path, earlier, mode, others):
    series = mw.Series(path, dims=XYZ[:2])
    for time in earlier:
        series.append(time, u=holding(numbered((5, 3), time)))
    run(path, mode, others)
    for _ in range(2):
        with pytest.raises(ValueError, match=r"times must increase, .* is at 2\.0"):
            series.append(1.5, u=mw.zeros((5, 3)))
    series.append(3, u=holding(numbered((5, 3), 3)))
    times = [*earlier * (mode == "a"), *others, 3]
    assert_steps(path, times, [0] * len(times))


def test_a_pvd_may_be_thinned_between_two_appends(pvd):
    series = mw.Series(pvd, dims=XYZ[:2])
    for time in range(4):
        series.append(time, u=holding(numbered((5, 3), time)))
        if time == 2:
            on_first(lambda: pvd.write_text(re.sub(".*000001.*\n", "", pvd.read_text())))
    assert_steps(pvd, [0, 2, 3], [0] * 3)


@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_times_of_any_real_type(path):
    with mw.Series(path, dims=XYZ[:2]) as series:
        for time in np.float16(1), np.float32(2), np.longdouble(3), np.uint8(4), Fraction(5):
            series.append(time, u=holding(numbered((5, 3), int(time))))
    assert_steps(path, [1, 2, 3, 4, 5], [0] * 5)

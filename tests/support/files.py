"""Arrays to write, and reading a series back with its format's own libraries. Without those, tests fail."""

import warnings
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple
from xml.etree import ElementTree

import numpy as np
import pytest

import middleware as mw

from .assignments import random_slice


def on_first(action, *arguments, **options):
    """Between barriers. A failure raises on the first rank."""
    mw.barrier()
    try:
        if mw.Nodes().rank == 0:
            action(*arguments, **options)
    finally:
        mw.barrier()


def holding(whole, template=None, **options):
    u = mw.zeros(template or whole.shape, whole.dtype, **options)
    u.padded[...] = np.ones((), whole.dtype)
    u.scatter(whole)
    return u


def random_key(rng, shape):
    """Whole axes, strided and reversed slices, and single indices. It selects at least one cell."""

    def entry(size):
        choices = (
            slice(None),
            random_slice(rng, size, int(rng.integers(1, size + 1))),
            int(rng.integers(size)),
        )
        return choices[rng.choice(3, p=[0.3, 0.5, 0.2])]

    return (*map(entry, shape), ...)


def contents(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@contextmanager
def refused(path, error, match):
    """The block must raise, and change no file beside or below `path`."""
    before = contents(path.parent)
    mw.barrier()
    with pytest.raises(error, match=match) as caught:
        yield caught
    mw.barrier()
    assert contents(path.parent) == before


def read_zarr(path, **options):
    import xarray

    with warnings.catch_warnings():
        warnings.simplefilter("error", RuntimeWarning)  # as for metadata that is not consolidated
        return xarray.open_zarr(path, chunks=None, **options).load()


class Image(NamedTuple):
    time: float
    fields: dict
    """With three axes, x first, and a fourth for components."""
    spacing: tuple
    origin: tuple
    notes: dict


def read_pvd(path):
    """VTK has no reader for the index, which is ParaView's."""
    entries = ElementTree.parse(path).findall("Collection/DataSet")
    return [_image(float(each.get("timestep")), Path(path).parent / each.get("file")) for each in entries]


def _image(time, path):
    from vtkmodules.util.numpy_support import vtk_to_numpy
    from vtkmodules.vtkCommonCore import vtkOutputWindow, vtkStringOutputWindow
    from vtkmodules.vtkIOXML import vtkXMLPImageDataReader

    vtkOutputWindow.SetInstance(complaints := vtkStringOutputWindow())
    reader = vtkXMLPImageDataReader()
    reader.SetFileName(str(path))
    reader.Update()
    assert not complaints.GetOutput()
    image = reader.GetOutput()
    shape, cells, notes = (
        [max(1, n - 1) for n in image.GetDimensions()],
        image.GetCellData(),
        image.GetFieldData(),
    )
    fields = {}
    for k in range(cells.GetNumberOfArrays()):
        values = vtk_to_numpy(cells.GetArray(k))
        fields[cells.GetArrayName(k)] = values.reshape(*shape, *values.shape[1:], order="F").copy()
    texts = {
        notes.GetArrayName(k): notes.GetAbstractArray(k).GetValue(0) for k in range(notes.GetNumberOfArrays())
    }
    return Image(time, fields, image.GetSpacing(), image.GetOrigin(), texts)


def read_steps(path, name):
    """The times, and one field at each, flat and in C order."""
    if Path(path).suffix == ".pvd":
        images = read_pvd(path)
        return [image.time for image in images], [image.fields[name].ravel().tolist() for image in images]
    data = read_zarr(path)
    return data.time.values.tolist(), [
        step.ravel().tolist() for step in data[name].values
    ] if name in data else []

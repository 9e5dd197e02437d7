"""A series for ParaView: `run.pvd`, and beside it `run.steps/`, with a folder for each step."""

import os
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

import numpy as np

from . import vtk_images
from .disk import PARTIAL, flush_folder, holds, remove_entry, replace_file
from .documents import json_bytes, read_json
from .fields import Field
from .pvd import Collection, DataSet, step_name
from .series_axes import Axes, Variable
from .series_store import FORMAT, Store, is_unused
from .stretches import Stretch
from .vtk_images import CellField, StepImage

DESCRIPTION = "series.json"


class VtkStore(Store):
    def __init__(self, path: str, axes: Axes) -> None:
        if len(axes.dims) > 3:
            raise ValueError(f"dims={axes.dims}: VTK has at most three; write a .zarr, or sections")
        if not os.path.basename(path).isprintable():
            raise ValueError(f"path={path!r}: its name goes into XML, so use printable text")
        super().__init__(path, _evenly_spaced(axes))
        self._written_description: bytes | None = None
        self._folder = os.path.splitext(path)[0] + ".steps"
        self._description = os.path.join(self._folder, DESCRIPTION)

    def check(self, fields: Mapping[str, Field], variables: Mapping[str, Variable]) -> None:
        first = next(iter(variables))
        for name, field in fields.items():
            if field.dtype.char not in "?bhilqBHILQefdFD" or np.dtype(field.dtype.str) != field.dtype:
                raise TypeError(
                    f"the field {name!r} has dtype {field.dtype}, which VTK lacks; gmove it into another"
                )
            if self._axes_of(variables[name]) != self._axes_of(variables[first]):
                raise ValueError(
                    f"the field {name!r} lies along {variables[name].dims}, and {first!r} along "
                    f"{variables[first].dims}; in VTK, a section without some axes needs a series of its own"
                )

    def _axes_of(self, variable: Variable) -> list[int]:
        return [self.axes.dims.index(self.axes.base_of(dim)) for dim in variable.dims]

    def stretches(
        self, step: StepImage, fields: Mapping[str, Field], variables: Mapping[str, Variable]
    ) -> Iterator[Stretch]:
        cells = {
            name: CellField(
                field.with_an_axis(),
                tuple(dim not in self.axes.dims for dim in variables[name].dims) or (False,),
            )
            for name, field in fields.items()
        }
        return vtk_images.stretches(step, self._axes_of(next(iter(variables.values()))), cells)

    def _find(self, mode: str | None) -> dict[str, Any] | None:
        self.options["coords"], self._written_description = {}, None
        self._index = Collection(self.path, self._folder)
        has_steps = os.path.exists(self.path) and self._index.read()
        if is_unused(self._folder, DESCRIPTION + PARTIAL):
            if has_steps and mode == "a":
                raise ValueError(f"{self.path!r} lists steps, but {self._folder!r} is missing or empty")
            return {} if os.path.exists(self.path) else None
        if not os.path.exists(self._description):
            raise ValueError(f"{self._folder!r} has no {DESCRIPTION}")
        return FORMAT.checked(read_json(self._description), self._description)

    def _is_as_left(self) -> bool:
        return self._index.is_as_left() and holds(self._description, self._written_description)

    def _start_anew(self) -> None:
        self._index.replace([])
        with suppress(FileExistsError):
            os.mkdir(self._folder)
        self._describe({})
        self.remove_strays()

    def _describe(self, variables: Mapping[str, Variable]) -> None:
        if (text := json_bytes(self.description(variables))) != self._written_description:
            replace_file(self._description, text)
            self._written_description = text

    def _read_steps(self) -> None:
        if not os.path.exists(self.path):
            raise ValueError(f"{self._folder!r} has steps, but {self.path!r} is missing; put it back")
        self._index.entries = self._index.read()
        self.times = [entry.time for entry in self._index.entries]

    def _keep_first(self, count: int) -> None:
        self._index.replace(self._index.entries[:count])
        del self.times[count:]
        self.remove_strays()

    @property
    def _next_number(self) -> int:
        return self._index.entries[-1].number + 1 if self._index.entries else 0

    def remove_strays(self) -> None:
        for entry in list(os.scandir(self._folder)):
            is_step = entry.name.isdecimal() and entry.name == step_name(int(entry.name))
            if is_step and int(entry.name) >= self._next_number and not entry.is_file():
                remove_entry(entry)

    def _begin_step(self, variables: Mapping[str, Variable]) -> StepImage:
        self._describe(variables)
        os.makedirs(folder := os.path.join(self._folder, step_name(self._next_number)), exist_ok=True)
        spacing, origin = (
            [*(self.options["spacing"] or ()), 1, 1, 1],
            [*(self.options["origin"] or ()), 0, 0, 0],
        )
        return StepImage(folder, spacing[:3], origin[:3], self.options["attrs"])

    def _publish(self, time: float, variables: dict[str, Variable]) -> None:
        flush_folder(os.path.join(self._folder, step_name(self._next_number)))
        flush_folder(self._folder)
        self._index.append(DataSet(time, self._next_number))


def _evenly_spaced(axes: Axes) -> Axes:
    """With the spacing and origin that its coordinates imply, unless it has a spacing."""
    if axes.spacing or not axes.coords:
        return axes
    spacing, origin = [1.0] * len(axes.dims), list(axes.origin or [0.0] * len(axes.dims))
    for dim, values in axes.coords.items():
        k, places = axes.dims.index(axes.base_of(dim)), values.astype(float)
        if places.size > 1:
            spacing[k] = float(places[-1] - places[0]) / (places.size - 1)
            rounding = 4 * np.spacing(np.abs(values).max()) if values.dtype.kind == "f" else 0
            if (
                not spacing[k]
                or np.abs(np.diff(places) - spacing[k]).max() > 1e-6 * abs(spacing[k]) + rounding
            ):
                raise ValueError(f"coords[{dim!r}] is not evenly spaced, as VTK's images are; write a .zarr")
        origin[k] = float(places[0]) - (0.5 * spacing[k] if dim in axes.dims else 0)
    return axes._replace(spacing=tuple(spacing), origin=tuple(origin))

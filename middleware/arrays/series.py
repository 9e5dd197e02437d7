"""`Series`: fields over time, in formats that other programs open."""

import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from math import isfinite
from numbers import Real
from typing import Any, Self

from numpy.typing import ArrayLike

from ..files.background import await_writes
from ..files.disk import checked_name, naming
from ..files.jobs import Path, checked_path, ctrl_c_held_back
from ..files.series_axes import Axes
from ..files.series_store import NewStep, Store
from ..files.vtk_store import VtkStore
from ..files.writing import write
from ..files.zarr_store import ZarrStore
from ..requests.async_ids import checked_async_id
from .nodes import Nodes
from .storage import agreeing_on, fields_in, job_of, known_to_all
from .tasks import require_members

_STORES: dict[str, type[Store]] = {".zarr": ZarrStore, ".pvd": VtkStore}


class Series:
    """Fields over time, for xarray or ParaView, written by all ranks. Collective over the executing nodes.

    Parameters
    ----------
    path : str, bytes or Path
        It ends in ".zarr", for `xarray.open_zarr`, or in ".pvd", for ParaView.
    dims : sequence of str
        A name for each axis of the fields.
    mode : str, optional
        An existing series is refused, unless "w" replaces it or "a" continues it. The first `append` then
        drops any steps at or after its time. "a" also starts a missing one.
    coords : dict, optional
        The cells' positions along some dimensions. For ParaView they must be evenly spaced.
    spacing, origin : float or sequence of float, optional
        The cells' size, and the outer corner of the first cell: for all axes or each.
    attrs : dict, optional
        The attributes of the series. A dict among them is for the field or coordinate of that name.

    Examples
    --------
    >>> p = mw.zeros((8, 6))
    >>> with mw.Series("run.zarr", dims=("x", "y"), spacing=0.1, attrs={"p": {"units": "Pa"}}) as series:
    ...     series.append(0.0, p=p)
    """

    def __init__(
        self,
        path: Path,
        *,
        dims: Sequence[str],
        mode: str | None = None,
        coords: Mapping[str, ArrayLike] | None = None,
        spacing: Any = None,
        origin: Any = None,
        attrs: Mapping[str, Any] | None = None,
    ) -> None:
        self._nodes, self._is_closed = Nodes(), False
        require_members("Series", self._nodes)
        job = job_of("Series", self._nodes)
        with agreeing_on(job, path) as shown:
            name = checked_path(path).rstrip(os.sep)
            if (kind := _STORES.get(os.path.splitext(name)[1].lower())) is None:
                raise ValueError(f"path={path!r}: end it in '.zarr', for xarray, or in '.pvd', for ParaView")
            if mode not in (None, "w", "a"):
                raise ValueError(f"mode={mode!r}: pass None, 'w' to replace a series or 'a' to continue one")
            axes = Axes.checked(dims, coords, spacing, origin, attrs)
            shown.update(axes.described(), mode=mode)
        with ctrl_c_held_back():
            # The ranks may be in different folders, now or later.
            self._path = job.on_first(os.path.realpath, name)
            self._store = job.on_all(kind, self._path, axes)
            job.on_first(naming(name)(self._store.open), mode)

    def append(self, time: float, /, *, async_id: int | None = None, **fields: Any) -> None:
        """Add a step, all or nothing. Collective over the nodes that made the series.

        Parameters
        ----------
        time : float
            Later than that of the last `append`.
        async_id : int, optional
            With one, it returns once it has a snapshot. `wait_async` completes it, and raises its error.
        **fields : Array or section
            The same names, shapes and dtypes at every step.

        Examples
        --------
        >>> u = mw.zeros((8, 6, 4))
        >>> with mw.Series("surface.pvd", dims=("x", "y")) as series:
        ...     series.append(0.5, u=u[:, :, -1], async_id=1)
        ...     u.local += 1
        ...     mw.wait_async(1)
        """
        require_members("append", self._nodes)
        job, store = job_of("append", self._nodes), self._store
        with agreeing_on(job, self._path) as shown:
            if self._is_closed:
                raise ValueError(f"{self} is closed; open it again with mode='a'")
            time, async_id = _checked_time(time), None if async_id is None else checked_async_id(async_id)
            shown.update({"time": time, "in_background": async_id is not None})
            found = fields_in({checked_name(name): each for name, each in fields.items()}, self._nodes, shown)
            for name in fields.keys() - found.keys():
                raise TypeError(
                    f"{name} is of type {type(fields[name]).__name__}; pass an mw.Array or a section of one"
                )
            if not found:
                raise TypeError("append needs a field; pass them by name, as in append(time, u=u)")
        with ctrl_c_held_back():
            found = known_to_all(job, found)
            variables = store.axes.variables(found)  # from here on, what raises does so on all ranks
            store.check(found, variables)
            output = NewStep(store, time, variables)
            write(job, self._path, output, lambda step: store.stretches(step, found, variables), async_id)

    def close(self) -> None:
        """Wait until no step is being written, and take no more. An error is left to `wait_async`. Local."""
        self._is_closed = True
        await_writes(self._path)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, *_: object) -> None:
        """After an exception it does not wait, since that may have left the other ranks behind."""
        self._is_closed = True
        if kind is None:
            self.close()

    def __repr__(self) -> str:
        return f"Series({self._path!r}, dims={self._store.axes.dims})"


def _checked_time(time: Any) -> float:
    number: Any = time[()] if getattr(time, "shape", None) == () else time
    if not isinstance(number, Real) or isinstance(number, bool):
        raise TypeError(f"time={time!r}: pass a real number")
    with suppress(OverflowError):
        if isfinite(number):
            return float(number)
    raise ValueError(f"time={time!r}: pass a finite number")

"""The profiles of an array's walls: checked, and viewed so that its padded indices reach them."""

from typing import Any

from numpy.typing import NDArray

from ..geometry.cells import Cells
from ..geometry.halo_options import HaloOptions
from ..geometry.layout import Layout
from ..geometry.spans import mirrors_what_it_lacks
from ..gpu.devices import device_name, device_of, shares_memory, view_of
from .memory import as_array, is_castable


def profile_views(layout: Layout, padded: NDArray[Any], options: HaloOptions) -> dict[int, NDArray[Any]]:
    """By operand. Each has the shape of `padded`, but for a length of 1 along its wall's axis."""
    views = {}
    for operand, profile in options.profiles.items():
        axis, side = divmod(operand, 2)
        name = f"the profile of the {('lo', 'hi')[side]} wall of axis {axis}"
        values, face = as_array(name, profile.values), [n for k, n in enumerate(padded.shape) if k != axis]
        missing = len(face) - values.ndim
        if missing < 0 or any(
            n not in (1, wanted) for n, wanted in zip(values.shape, face[missing:], strict=True)
        ):
            raise ValueError(
                f"wall: {name} has shape {values.shape}, which does not broadcast to {tuple(face)}, this "
                f"rank's padded without that axis; make it from indices(padded=True), and drop axis {axis}"
            )
        _require_readable(name, values, padded)
        strides = [0] * missing + [
            step * (n > 1) for n, step in zip(values.shape, values.strides, strict=True)
        ]
        face.insert(axis, 1)
        strides.insert(axis, 0)
        for k in () if options.orthogonal else range(axis + 1, layout.ndim):
            if strides[k] and mirrors_what_it_lacks(layout.axes[k], options.width[k], options.wall[k]):
                raise ValueError(
                    f"wall: {name} varies along axis {k}, whose wall mirrors cells that some rank does not "
                    f"hold; make the shadow {layout.shadow[k]} of that axis equally wide on both sides"
                )
        if padded.size:
            views[operand] = view_of(values, Cells(0, values.dtype, 0, tuple(face), tuple(strides)))[0]
    return views


def require_apart(profile: NDArray[Any], padded: NDArray[Any]) -> None:
    if shares_memory(profile, padded):
        raise ValueError("wall: a profile is a view of an array that this call writes; pass a copy of it")


def _require_readable(name: str, values: NDArray[Any], padded: NDArray[Any]) -> None:
    if not is_castable(values.dtype, padded.dtype):
        raise TypeError(
            f"wall: {name} has dtype {values.dtype}, which is not cast to {padded.dtype}; "
            "convert it with astype"
        )
    if device_of(values) not in (None, device_of(padded)):
        raise ValueError(
            f"wall: {name} is on {device_name(device_of(values))}, but the array is on "
            f"{device_name(device_of(padded))}; move it there"
        )
    require_apart(values, padded)

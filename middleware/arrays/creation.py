"""The collective part of making an array: its ranks agree on it, or all raise."""

from copy import deepcopy
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from ..context.agreement import agreeing, agreement, awaiting_all, gather_objects
from ..context.interrupts import turns_of
from ..geometry.distributions import GBlock
from ..geometry.halo_options import halo_options
from ..geometry.layout import Layout, widths
from ..gpu.devices import allocate, checked_device, device_of
from ..requests.composite import Steps
from ..transfer.stream_tags import Serial
from .memory import adopt, as_array, checked_array, checked_dtype, is_array, require_on, runs_fortran_way
from .nodes import Nodes, as_nodes
from .share import Share
from .tasks import executing, require_members
from .template import Template

MAKING = "making an array"


def create(
    template: Template,
    shadow: object,
    data: object,
    dtype: DTypeLike | None,
    order: str,
    device: object,
    periodic: object,
    wall: object,
) -> Share:
    nodes, layout = template.nodes, template._layout.with_shadow(shadow)
    wanted = None if dtype is None else checked_dtype(dtype)
    if order not in ("C", "F"):
        raise ValueError(f"order={order!r}: pass 'C' or 'F'")
    require_members(MAKING, nodes)

    sets = executing(nodes)._grid.ranks, nodes._grid.ranks
    if nodes.is_member:
        arguments: dict[str, object] = {}
        problem, vote = None, False
        try:
            padded = _memory(layout.padded_shape(nodes.coords), data, wanted, order, device)
            defaults = _checked_defaults(layout, padded.dtype, periodic, wall)
            arguments, vote = (
                _described(layout, padded.dtype) | {"executing nodes": sets[0], "periodic": defaults[0]},
                runs_fortran_way(padded),
            )
        except (TypeError, ValueError, MemoryError, ImportError, RuntimeError) as error:
            problem = error
        comm = nodes._private_comm()

        def steps() -> Steps[tuple[int, int]]:
            # Counted even if it fails, since ranks that are no members never hear of that.
            number = nodes._context.next_serial(sets)
            counted = arguments | {"arrays made before": number}
            return number, (yield from agreement(comm, MAKING, counted, problem, vote))

        call = MAKING, arguments, vote, repr(problem)
        serial, fortran = turns_of(comm).run(call, steps(), awaiting_all(comm, MAKING))
    else:
        serial = nodes._context.next_serial(sets)
        padded, fortran = _memory_outside(layout.padded_shape(None), data, wanted, device), False
        defaults = _checked_defaults(layout, padded.dtype, periodic, wall)
    subject = f"array {serial} ({' x '.join(map(str, layout.shape))} {padded.dtype})"
    return Share(layout, nodes, padded, (*sets, Serial(serial)), "F" if fortran else "C", subject, *defaults)


def _checked_defaults(
    layout: Layout, dtype: np.dtype[Any], periodic: object, wall: object
) -> tuple[object, object]:
    """Copies, which the program cannot change."""
    return halo_options(layout, dtype, periodic=periodic, wall=wall).periodic, deepcopy(wall)


def _memory(
    shape: tuple[int, ...], data: object, dtype: np.dtype[Any] | None, order: str, device: object
) -> NDArray[Any]:
    if data is None:
        return allocate(shape, np.dtype(dtype), order, checked_device(device))
    array = adopt(data, shape, dtype)
    if device is not None:
        require_on(checked_device(device), array)
    return array


def _memory_outside(
    shape: tuple[int, ...], data: object, dtype: np.dtype[Any] | None, device: object
) -> NDArray[Any]:
    """A rank that is none of the nodes holds nothing, so its `data` only tells the dtype and the device."""
    if not is_array(data):
        return allocate(shape, np.dtype(dtype), "C", checked_device(device))
    array = as_array("data", data)
    return allocate(shape, array.dtype, "C", device_of(array))


def _described(layout: Layout, dtype: np.dtype[Any]) -> dict[str, object]:
    return {
        "shape": layout.shape,
        "dtype": dtype,
        "nodes": layout.grid.shape,
        "distribution (dist)": tuple(axis.distribution for axis in layout.axes),
        "alignment": tuple((axis.grid_axis, axis.offset, axis.split.size) for axis in layout.axes),
        "shadow": layout.shadow,
    }


def template_of_blocks(padded: object, shadow: object, onto: object) -> Template:
    """The template under which each rank's `padded` is its block. Collective over the nodes."""
    nodes = Nodes() if onto is None else as_nodes("nodes", onto)
    require_members("from_local", nodes)
    if not nodes.is_member:
        raise ValueError(f"from_local: this rank is not among nodes={nodes}; call it on the members only")
    comm = nodes._private_comm()
    with agreeing(comm, "from_local") as shown:
        mine = _owned_shape(checked_array("padded", padded).shape, shadow, nodes)
        shown.update({"number of axes": len(mine), "nodes": nodes.shape})
    blocks = np.reshape(
        gather_objects(comm, mine, "from_local waiting for all its ranks"), (*nodes.shape, -1)
    )
    sizes = [_sizes_along(axis, blocks[..., axis]) for axis in range(len(mine))]
    dist = [GBlock(each) if axis < len(nodes.shape) else "*" for axis, each in enumerate(sizes)]
    return Template([sum(each) for each in sizes], dist, nodes)


def _owned_shape(shape: tuple[int, ...], shadow: object, nodes: Nodes) -> list[int]:
    if len(shape) < len(nodes.shape):
        raise ValueError(f"padded has shape {shape}, too few axes for nodes={nodes}; reshape the nodes")
    owned = []
    for extent, width in zip(shape, widths("shadow", shadow, len(shape)), strict=True):
        if width == "full":
            raise ValueError(f"shadow={shadow!r} hides what each rank owns; make a Template and pass data=")
        if sum(width) > extent:
            raise ValueError(
                f"padded has shape {shape}, too small for shadow={shadow!r}; include the shadows"
            )
        owned.append(extent - sum(width))
    return owned


def _sizes_along(axis: int, extents: NDArray[Any]) -> list[int]:
    """The block sizes along one axis, from each node's extent along it."""
    rows = np.moveaxis(extents, axis, 0) if axis < extents.ndim else extents[np.newaxis]
    for row in rows:
        if np.ptp(row):
            raise ValueError(
                f"from_local: the blocks form no grid on nodes of shape {extents.shape}: along axis {axis}, "
                f"some that should be alike own {np.min(row)} cells and others {np.max(row)}; "
                "pass the nodes of your decomposition"
            )
    return [int(np.max(row)) for row in rows]

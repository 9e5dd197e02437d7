"""The collective part of making an array: its ranks agree on it, or all raise."""

from collections.abc import Hashable
from copy import deepcopy
from typing import Any, NamedTuple, cast

import numpy as np
from numpy.typing import DTypeLike, NDArray

from ..binding import _core
from ..context.agreement import agreement, awaiting_all, digest, show
from ..context.interrupts import Turns
from ..context.tallies import combine
from ..geometry.grid import Ranks
from ..geometry.halo_options import halo_options
from ..geometry.layout import Layout
from ..geometry.remembering import pickled
from ..geometry.selection import Selection
from ..gpu.devices import allocate, checked_device, device_of
from ..transfer.stream_tags import Serial
from .ghosts import Ghosts
from .memory import adopt, as_array, checked_dtype, is_array, require_on, runs_fortran_way
from .nodes import Nodes
from .profiles import profile_views
from .sections import coded
from .share import Share
from .tasks import executing_ranks, require_members
from .template import Template

MAKING, _MADE_BEFORE = "making an array", "arrays made before"
MOST_MOULDS = 8


class Blueprint(NamedTuple):
    """Where this rank's cells lie in any array of one layout."""

    layout: Layout
    padded_shape: tuple[int, ...]
    owned: tuple[slice, ...] | None
    """Cuts the rank's own cells out of the padded ones, if they lie together."""
    whole: tuple[Selection, bytes]


class Shadow(NamedTuple):
    """A `shadow` argument, with the axes along which it goes on beyond the global ends."""

    widths: object
    outer: tuple[bool, ...] | None = None


class _Mould(NamedTuple):
    """All that arrays which are made alike have in common. A template keeps a few."""

    blueprint: Blueprint
    dtype: np.dtype[Any]
    is_fortran: bool
    node_sets: tuple[Ranks, Ranks]
    arguments: dict[str, object]
    signature: int
    outline: str
    defaults: tuple[object, object]
    halo_patterns: dict[Hashable, Any] | None


def create(
    template: Template,
    shadow: object,
    data: object,
    dtype: DTypeLike | None,
    order: str,
    device: object,
    defaults: tuple[object, object],
) -> tuple[Blueprint, Share]:
    """`defaults` are those of `periodic` and `wall`."""
    nodes, key, ghosts = template._nodes, None, shadow if isinstance(shadow, Ghosts) else None
    moulds = (ghosts or template)._moulds  # so that a template keeps no list alive
    if device is None and nodes._coords is not None and (data is None or type(data) is np.ndarray):
        given = pickled((None if ghosts else shadow, "d" if dtype is float else dtype, order, defaults))
        key = given and (
            given,
            ghosts and template,
            _core.engine.replay_scope,
            None if data is None else (data.dtype, data.strides),
        )
    mould: _Mould | None = moulds.get(key)
    if mould is None:
        widths = shadow if isinstance(shadow, Shadow) else Shadow(shadow)
        layout = ghosts._layout_for(template) if ghosts else template._layout.with_shadow(*widths)
        blueprint = _blueprint(layout, nodes._coords)
        dtype = None if dtype is None else checked_dtype(dtype)
        if order not in ("C", "F"):
            raise ValueError(f"order={order!r}: pass 'C' or 'F'")
    require_members(MAKING, nodes)
    try:
        if mould is not None:
            padded = _memory(mould.blueprint.padded_shape, data, mould.dtype, order, None)
        else:
            wanted, shape = cast("np.dtype[Any] | None", dtype), blueprint.padded_shape
            padded = (
                _memory(shape, data, wanted, order, device)
                if nodes.is_member
                else _memory_outside(shape, data, wanted, device)
            )
            mould = _mould_of(blueprint, nodes, padded, defaults)
            if len(moulds) >= MOST_MOULDS:
                moulds.clear()
            if key:
                moulds[key] = mould = mould._replace(halo_patterns={})
    except (TypeError, ValueError, MemoryError, ImportError, RuntimeError) as error:
        if nodes.is_member:
            turns, arguments = _counted(nodes, _node_sets(nodes), {"error": repr(error)})
            steps = agreement(turns.comm, MAKING, {}, error)
            turns.run((MAKING, arguments), steps, awaiting_all(turns.comm, MAKING))
        else:
            nodes._context.next_serial(_node_sets(nodes))
        raise
    return mould.blueprint, _agreed_share(mould, nodes, padded, ghosts)


def _blueprint(layout: Layout, coords: tuple[int, ...] | None) -> Blueprint:
    cuts: Any = tuple(axis.owned_slice(axis.coord(coords)) if coords else slice(0) for axis in layout.axes)
    whole = coded(Selection.whole(layout.shape))
    return Blueprint(layout, layout.padded_shape(coords), None if None in cuts else cuts, whole)


def _node_sets(nodes: Nodes) -> tuple[Ranks, Ranks]:
    return executing_ranks(nodes), nodes._grid.ranks


def _mould_of(
    blueprint: Blueprint, nodes: Nodes, padded: NDArray[Any], defaults: tuple[object, object]
) -> _Mould:
    layout, dtype, sets, (periodic, wall) = blueprint.layout, padded.dtype, _node_sets(nodes), defaults
    # A rank that is none of the nodes fills no wall, and may not know the dtype that its values must fit.
    options = halo_options(layout, dtype, periodic=periodic, wall=wall if nodes.is_member else None)
    profile_views(layout, padded, options)
    wraps = options.periodic
    arguments = _described(layout, dtype) | {"executing nodes": sets[0], "periodic": wraps}
    signature, outline = digest(show(MAKING, arguments)), f"{' x '.join(map(str, layout.shape))} {dtype}"
    is_fortran = nodes.is_member and runs_fortran_way(padded)
    return _Mould(
        blueprint, dtype, is_fortran, sets, arguments, signature, outline, (wraps, deepcopy(wall)), None
    )


def _agreed_share(mould: _Mould, nodes: Nodes, padded: NDArray[Any], ghosts: Ghosts | None) -> Share:
    sets, is_fortran = mould.node_sets, np.array(mould.is_fortran)
    if nodes._coords is None:
        serial = nodes._context.next_serial(sets)
    else:
        turns, arguments = _counted(nodes, sets, mould.arguments)
        serial = arguments[_MADE_BEFORE]
        combine(turns, MAKING, arguments, mould.signature ^ serial, is_fortran, "or")
    identity, subject = (*sets, Serial(serial)), f"array {serial} ({mould.outline})"
    share = Share(
        mould.blueprint.layout, nodes, padded, identity, "F" if is_fortran else "C", subject, *mould.defaults
    )
    share.ghosts, share.halo_patterns = ghosts, mould.halo_patterns
    return share


def _counted(nodes: Nodes, sets: Hashable, arguments: dict[str, object]) -> tuple[Turns, dict[str, Any]]:
    """With the array's number. A call counts even if it fails, since ranks that are no members never hear of
    that; but one that is resumed counts once."""
    turns = nodes._team_turns()
    match turns.resumable_call():
        case (operation, dict(earlier)) if operation == MAKING and earlier | arguments == earlier:
            return turns, earlier
    turns.require_in_step(MAKING)  # no other rank would count a call that is refused here
    return turns, arguments | {_MADE_BEFORE: nodes._context.next_serial(sets)}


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
        "staggered axes": tuple(axis.staggered for axis in layout.axes),
        "shadow": layout.axes[0].ghost_lists.name if layout.has_ghosts else layout.shadow,
        "outer_shadow": tuple(axis.outer for axis in layout.axes),
    }

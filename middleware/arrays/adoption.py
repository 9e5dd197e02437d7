"""Works out the template of blocks that a program already has."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..context.agreement import agreeing, gather_objects
from ..geometry.arguments import flags
from ..geometry.block_sizes import owned_sizes
from ..geometry.distributions import GBlock
from ..geometry.layout import widths
from .ghosts import Ghosts
from .memory import checked_array
from .nodes import Nodes, as_nodes
from .tasks import require_members
from .template import Template


def template_of_blocks(
    padded: object, shadow: object, onto: object, outer_shadow: object
) -> tuple[Template, tuple[bool, ...]]:
    """The template under which each rank's `padded` is its block, and the flags. Collective."""
    nodes = Nodes() if onto is None else as_nodes("nodes", onto)
    require_members("from_local", nodes)
    if not nodes.is_member:
        raise ValueError(f"from_local: this rank is not among nodes={nodes}; call it on the members only")
    comm = nodes._private_comm()
    with agreeing(comm, "from_local") as shown:
        shape = checked_array("padded", padded).shape
        outer = flags("outer_shadow", outer_shadow, len(shape))
        layers = _layers(shape, shadow, outer, nodes)
        shown.update(
            {"number of axes": len(shape), "nodes": nodes.shape, "shadow": layers, "outer_shadow": outer}
        )
    mine = [extent - sum(width) * whole for extent, width, whole in zip(shape, layers, outer, strict=True)]
    blocks = np.reshape(
        gather_objects(comm, mine, "from_local waiting for all its ranks"), (*nodes.shape, -1)
    )
    sizes = [_sizes_along(axis, blocks[..., axis]) for axis in range(len(mine))]
    sizes = [each if outer[k] else _without_inner_shadows(k, each, layers[k]) for k, each in enumerate(sizes)]
    dist = [GBlock(each) if axis < len(nodes.shape) else "*" for axis, each in enumerate(sizes)]
    return Template([sum(each) for each in sizes], dist, nodes), outer


def _layers(
    shape: tuple[int, ...], shadow: object, outer: tuple[bool, ...], nodes: Nodes
) -> list[tuple[int, int]]:
    if isinstance(shadow, Ghosts):
        raise TypeError(f"shadow={shadow} has its template already; write mw.Array(template, ghosts, padded)")
    if len(shape) < len(nodes.shape):
        raise ValueError(f"padded has shape {shape}, too few axes for nodes={nodes}; reshape the nodes")
    layers = []
    for extent, width, whole in zip(shape, widths("shadow", shadow, len(shape)), outer, strict=True):
        if width == "full":
            raise ValueError(f"shadow={shadow!r} hides what each rank owns; make a Template and pass data=")
        if whole and sum(width) > extent:
            raise ValueError(
                f"padded has shape {shape}, too small for shadow={shadow!r}; include the shadows"
            )
        layers.append(width)
    return layers


def _without_inner_shadows(axis: int, extents: list[int], width: tuple[int, int]) -> list[int]:
    found = owned_sizes(extents, *width)
    if len(found) != 1:
        fault = f"fit blocks of both {found[0]} and {found[1]} cells" if found else "fit no blocks"
        raise ValueError(
            f"from_local: with outer_shadow=False and a shadow of {width}, padded has the extents {extents} "
            f"along axis {axis}, which {fault}; include the shadows between ranks, and let the ranks at the "
            "ends own at least that many cells"
        )
    return found[0]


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

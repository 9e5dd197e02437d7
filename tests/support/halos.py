"""A serial model of reflect and reduce_shadow, built on `np.pad` of the global array."""

from math import prod

import numpy as np

from support.layouts import is_cyclic

UNTOUCHED = -1
# Model cells hold a flat global index, UNTOUCHED, or CONSTANT - value for a wall's value (0, 1, 2...).
CONSTANT = -2
WALLS = [None, None, "edge", "symmetric", "reflect", 0, 1, 7]


def random_options(rng, case, walls=WALLS):
    """Arguments for reflect that suit a `Case`, each spelled out per axis."""
    width = []
    for shadow, axis in zip(case.shadow, case.axes, strict=True):
        if rng.random() < 0.6:
            width.append(shadow)
        elif axis is not None and is_cyclic(case.dist[axis]):
            width.append((0, 0))
        else:
            width.append(
                tuple(int(rng.integers(side + 1)) for side in ((3, 3) if shadow == "full" else shadow))
            )
    walls = walls if rng.random() < 0.6 else [None]
    return {
        "width": tuple(width),
        "periodic": tuple(bool(rng.random() < 0.4) for _ in case.shape),
        "orthogonal": bool(rng.random() < 0.25),
        "wall": tuple(tuple(walls[k] for k in rng.integers(len(walls), size=2)) for _ in case.shape),
    }


def padded_shape(case, node):
    return tuple(
        size if shadow == "full" else len(owned) + sum(shadow)
        for size, shadow, owned in zip(case.shape, case.shadow, case.owned(node), strict=True)
    )


def owned_cells(case, node):
    """Index arrays for the owned cells of a node's padded array."""
    pairs = zip(case.owned(node), case.shadow, strict=True)
    return np.ix_(
        *(owned if shadow == "full" else shadow[0] + np.arange(len(owned)) for owned, shadow in pairs)
    )


def padded_with(case, node, whole, sentinel):
    """A node's padded array with its part of `whole`, and `sentinel` in the shadows."""
    padded = np.full(padded_shape(case, node), sentinel, whole.dtype)
    padded[owned_cells(case, node)] = whole[np.ix_(*case.owned(node))]
    return padded


def _beyond(cells, axis, side, width, mode):
    widths = [(0, 0)] * cells.ndim
    widths[axis] = (0, width) if side else (width, 0)
    taken = range(cells.shape[axis], cells.shape[axis] + width) if side else range(width)
    if isinstance(mode, str):
        return np.pad(cells, widths, mode).take(taken, axis)
    edge = np.pad(cells, widths, "edge").take(taken, axis)
    return np.where(edge == UNTOUCHED, UNTOUCHED, UNTOUCHED if mode is None else CONSTANT - mode)


def sources(case, node, width, periodic, orthogonal, wall):
    """What reflect puts in each cell of a node's padded array."""
    cells = np.arange(prod(case.shape)).reshape(case.shape)
    outside, selected = 0, True
    for axis, (owned, shadow) in enumerate(zip(case.owned(node), case.shadow, strict=True)):
        if shadow == "full":
            index = np.arange(case.shape[axis])
        elif len(owned):
            modes = ("wrap", "wrap") if periodic[axis] else wall[axis]
            lo, hi = (_beyond(cells, axis, side, shadow[side], modes[side]) for side in (0, 1))
            index = np.r_[owned[0] - shadow[0] : owned[0], owned, owned[-1] + 1 : owned[-1] + 1 + shadow[1]]
            cells = np.concatenate([lo, cells, hi], axis).take(index + shadow[0], axis)
        else:
            return np.full(padded_shape(case, node), UNTOUCHED)
        lo, hi = (len(index),) * 2 if width[axis] == "full" else width[axis]
        near = np.isin(index, np.add.outer(owned, np.arange(-lo, hi + 1))) | (width[axis] == "full")
        along = [-1 if k == axis else 1 for k in range(cells.ndim)]
        outside = outside + ~np.isin(index, owned).reshape(along) * 1
        selected = selected & near.reshape(along)
    return np.where(selected & ((outside == 1) if orthogonal else (outside > 0)), cells, UNTOUCHED)


def reflected(case, node, padded, whole, **options):
    """A node's `padded` array after a reflect of the global array `whole`."""
    source, result = sources(case, node, **options), padded.copy()
    result[source >= 0] = whole.ravel()[source[source >= 0]]
    for code in np.unique(source[source <= CONSTANT]):
        result[source == code] = CONSTANT - code
    return result


def replicas_in_line(case, node):
    """The nodes that together with `node` hold one copy of the array."""
    spread = [k for k, dist in enumerate(case.dist) if dist != "*"]
    mine = np.unravel_index(node, case.grid)
    picks = tuple(slice(None) if axis in case.axes else at for axis, at in zip(spread, mine, strict=True))
    return np.arange(prod(case.grid)).reshape(case.grid)[picks].ravel().tolist()


def reduced(case, node, paddeds, **options):
    """A node's padded array after reduce_shadow, given every node's before it."""
    sums = np.zeros(prod(case.shape), paddeds[node].dtype)
    for other in replicas_in_line(case, node):
        source = sources(case, other, **options)
        np.add.at(sums, source[source >= 0], paddeds[other][source >= 0])
    result = paddeds[node].copy()
    result[owned_cells(case, node)] += sums.reshape(case.shape)[np.ix_(*case.owned(node))]
    return result

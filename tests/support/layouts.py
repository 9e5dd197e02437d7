"""Random layouts, each with a brute-force table of who owns what."""

from dataclasses import dataclass
from math import prod

import numpy as np

from middleware.geometry.distributions import Block, Cyclic, GBlock
from middleware.geometry.grid import Grid
from middleware.geometry.layout import Layout


def owner_table(dist, size, parts):
    """The owner of each index of one template axis, from the definitions."""
    k = np.arange(size)
    if isinstance(dist, GBlock):
        return np.repeat(np.arange(parts), dist.sizes)
    if isinstance(dist, Block):
        return k // dist.size
    if isinstance(dist, Cyclic):
        return k // dist.size % parts
    if dist == "balanced":
        return np.repeat(np.arange(parts), [len(piece) for piece in np.array_split(k, parts)])
    return {"block": k // max(-(-size // parts), 1), "cyclic": k % parts, "*": 0 * k}[dist]


def is_cyclic(dist):
    return dist == "cyclic" or isinstance(dist, Cyclic)


@dataclass
class Case:
    """The arguments of `Template(extents, dist, Nodes(grid)).align(shape, axes, offset)`, and a shadow."""

    grid: tuple
    extents: tuple
    dist: tuple
    shape: tuple
    axes: tuple
    offset: tuple
    shadow: tuple

    def layout(self, grid=None):
        template = Layout.distribute(self.extents, self.dist, grid or Grid.of(*self.grid))
        return template.aligned(self.shape, self.axes, self.offset).with_shadow(self.shadow)

    def template(self, nodes):
        import middleware as mw

        template = mw.Template(self.extents, self.dist, nodes.reshape(self.grid))
        return template.align(self.shape, self.axes, self.offset)

    def owned(self, node):
        """The global indices along each axis that the grid's `node`-th rank owns."""
        coords = np.unravel_index(node, self.grid)
        spread = [k for k, dist in enumerate(self.dist) if dist != "*"]
        found = []
        for size, axis, offset in zip(self.shape, self.axes, self.offset, strict=True):
            if axis not in spread:
                found.append(np.arange(size))
                continue
            along = spread.index(axis)
            table = owner_table(self.dist[axis], self.extents[axis], self.grid[along])
            found.append(np.flatnonzero(table[offset : offset + size] == coords[along]))
        return found


def random_distribution(rng, size, parts):
    cuts = np.sort(rng.integers(0, size + 1, parts - 1))
    listed = GBlock(np.diff([0, *cuts, size]))
    block = Block(-(-size // parts) + int(rng.integers(3)))
    options = [
        "balanced",
        "balanced",
        "block",
        block,
        listed,
        listed,
        "cyclic",
        Cyclic(int(rng.integers(1, 4))),
    ]
    return options[rng.integers(len(options))]


def random_shadow(rng, cyclic, widest):
    if rng.random() < (0.5 if cyclic else 0.12):
        return "full"
    return (0, 0) if cyclic else tuple(rng.integers(0, widest + 1, 2).tolist())


def random_case(rng, ranks, ndim=None):
    """Any distribution, alignment and shadow over `ranks` nodes, small enough to check cell by cell."""
    ndim = ndim or int(rng.integers(1, 4))
    longest, widest = {1: (14, 7), 2: (9, 4), 3: (6, 2)}.get(ndim, (3, 1))
    plain = rng.random() < 0.5
    count = ndim if plain else int(np.clip(ndim + rng.integers(-1, 2), 1, 7))
    spread = sorted(rng.permutation(count)[: rng.integers(1, min(count, 3) + 1)].tolist())
    grid = [1] * len(spread)
    while (rest := ranks // prod(grid)) > 1:
        grid[rng.integers(len(grid))] *= next(k for k in range(2, rest + 1) if rest % k == 0)
    extents = tuple(rng.integers(1, longest + 1, count).tolist())
    dist = tuple(
        random_distribution(rng, size, grid[spread.index(k)]) if k in spread else "*"
        for k, size in enumerate(extents)
    )
    axes, shape, offset = tuple(range(ndim)), extents, (0,) * ndim
    if not plain:
        axes = tuple(k if k < count else None for k in rng.permutation(max(count, ndim))[:ndim].tolist())
        room = [longest if axis is None else extents[axis] for axis in axes]
        shape = tuple(int(rng.integers((size + 1) // 2, size + 1)) for size in room)
        offset = tuple(int(rng.integers(0, size - used + 1)) for size, used in zip(room, shape, strict=True))
    shadow = tuple(random_shadow(rng, axis is not None and is_cyclic(dist[axis]), widest) for axis in axes)
    return Case(tuple(grid), extents, dist, shape, axes, offset, shadow)

"""Random lists of ghosts, of which every rank knows all, and what halo calls over them must give."""

from dataclasses import dataclass

import numpy as np

import middleware as mw

from .layouts import owner_table, random_distribution


def random_list(rng, size):
    """Scattered rows with repeats and long runs, in any order; or none."""
    pieces = [rng.integers(0, size, rng.integers(0, 30))]
    for start in rng.integers(0, size, rng.integers(0, 3)):
        pieces.append(np.arange(start, min(start + rng.integers(1, 60), size)))
    needed = np.concatenate([pieces[k] for k in rng.permutation(len(pieces))])
    return [needed, needed, np.sort(needed), np.unique(needed), needed[:0]][rng.integers(5)]


@dataclass
class Mesh:
    template: mw.Template
    owners: np.ndarray
    lists: list
    ghosts: mw.Ghosts

    @classmethod
    def random(cls, rng, row_shape=None):
        nodes, size = mw.Nodes(), int(rng.choice([1, 3, 40, 200]))
        row_shape = [(), (1,), (3,), (5,), (2, 3), (40,)][rng.integers(6)] if row_shape is None else row_shape
        dist = random_distribution(rng, size, nodes.size)
        template = mw.Template((size, *row_shape), [dist] + ["*"] * len(row_shape), nodes)
        lists = [random_list(rng, size) for _ in range(nodes.size)]
        return cls(
            template, owner_table(dist, size, nodes.size), lists, mw.Ghosts(template, lists[nodes.rank])
        )

    def held(self, rank=None):
        """The global row of each padded one."""
        rank = self.template.nodes.rank if rank is None else rank
        return np.concatenate([np.flatnonzero(self.owners == rank), self.lists[rank]])

    def blocks(self, rng, dtype=float):
        """A padded block for each rank, of small integers."""
        shapes = [(len(self.held(rank)), *self.template.shape[1:]) for rank in range(len(self.lists))]
        return [rng.integers(0, 10, shape).astype(dtype) for shape in shapes]

    def whole(self, blocks):
        whole = np.zeros(self.template.shape, blocks[0].dtype)
        for rank, block in enumerate(blocks):
            whole[self.owners == rank] = block[: len(block) - len(self.lists[rank])]
        return whole

    def reflected(self, blocks):
        return self.whole(blocks)[self.held()]

    def reduced(self, blocks):
        whole, rank = self.whole(blocks), self.template.nodes.rank
        for needed, block in zip(self.lists, blocks, strict=True):
            np.add.at(whole, needed, block[len(block) - len(needed) :])
        owned = whole[self.owners == rank]
        return np.concatenate([owned, blocks[rank][len(owned) :]]).astype(whole.dtype)

"""Random fields with walls and seams, and a serial model that pads each whole array step by step."""

from dataclasses import dataclass

import numpy as np

import middleware as mw
from support.layouts import is_cyclic, random_case

UNTOUCHED = 99.0


@dataclass
class Wall:
    """With `slopes`, its value is a profile: a function of the global indices along the other axes."""

    kind: type
    on_point: bool | None
    number: int
    slopes: np.ndarray | None

    def value(self, indices):
        if self.slopes is None:
            return self.number
        grid = np.ix_(*(index.ravel() for index in indices))
        return np.asarray(
            sum((slope * i for slope, i in zip(self.slopes, grid, strict=True) if slope), self.number) % 7.0
        )


@dataclass
class Joint:
    """A seam as NumPy spells it: `turn(beyond[cut]) = sign * whole_of_source[key].transpose(order)`."""

    axis: int
    side: int
    cut: tuple
    source: "Field"
    key: tuple
    order: tuple
    sign: int


class Field:
    def __init__(self, rng, ndim, dtype=float, device=None, nodes=None):
        nodes = nodes or mw.Nodes()
        case = random_case(rng, nodes.size, ndim)
        blocks = [k for k, axis in enumerate(case.axes) if axis is None or not is_cyclic(case.dist[axis])]
        self.staggered = [k for k in blocks if rng.random() < 0.3]
        has_profiles = rng.random() < 0.6
        shadow = [each if each == "full" or not has_profiles else (max(each),) * 2 for each in case.shadow]
        template = case.template(nodes).stagger(*self.staggered)
        self.array = u = mw.zeros(template, dtype, shadow, rng.choice(["C", "F"]), device)
        self.whole = rng.integers(1, 20, u.shape).astype(float)
        self.periodic = [bool(rng.random() < 0.3) for _ in u.shape]
        self.orthogonal = bool(rng.random() < 0.2)
        self.walls = [[self._wall(rng, k, side, has_profiles) for side in (0, 1)] for k in range(ndim)]
        self.joints = []

    def _wall(self, rng, k, side, has_profiles):
        plain = [None, "edge", "symmetric", "reflect", 3]
        on_point = [None, None, True, False][rng.integers(4)]
        if rng.random() < 0.4 or self.depths[k][side] > self.whole.shape[k] - self._is_on_point(k, on_point):
            return plain[rng.integers(len(plain))]
        slopes = rng.integers(3, size=self.whole.ndim - 1) if has_profiles and rng.random() < 0.7 else None
        return Wall([mw.Dirichlet, mw.Neumann][rng.integers(2)], on_point, int(rng.integers(5)), slopes)

    def _is_on_point(self, k, on_point):
        return k in self.staggered if on_point is None else on_point

    @property
    def depths(self):
        return [(0, 0) if each == "full" else each for each in self.array.shadow]

    def add_seams(self, rng, sources):
        for axis, side in np.ndindex(self.whole.ndim, 2):
            if self.periodic[axis] or not self.depths[axis][side] or rng.random() < 0.4:
                continue
            extents = [self.depths[axis][side] if k == axis else n for k, n in enumerate(self.whole.shape)]
            halves = [[slice(None)], [slice(0, None, 2), slice(1, None, 2)], [slice(1), slice(1, None)]]
            along = rng.integers(len(extents))
            for part in halves[rng.integers(3)]:
                source, order = sources[rng.integers(len(sources))], tuple(rng.permutation(len(extents)))
                cut, key = [], [None] * len(extents)
                for k, theirs in enumerate(order):
                    taken, size = (
                        range(extents[k])[part if k == along else slice(None)],
                        source.whole.shape[theirs],
                    )
                    taken = taken[:size] if rng.random() < 0.5 else taken[::-1][:size]
                    step = 2 if 2 * len(taken) <= size and rng.random() < 0.3 else 1
                    given = range(size)[rng.integers(size - step * len(taken) + 1) :: step][: len(taken)]
                    cut.append(as_slice(taken))
                    key[theirs] = as_slice(given[:: rng.choice([1, -1])])
                self.joints.append(
                    Joint(axis, side, tuple(cut), source, tuple(key), order, rng.choice([1, -1]))
                )

    def options(self, place=lambda profile: profile):
        """The arguments of a halo call."""
        indices, u = self.array.indices(padded=True), self.array

        def spelled(k, wall):
            if not isinstance(wall, Wall):
                return wall
            value = wall.value(indices[:k] + indices[k + 1 :])
            return wall.kind(
                value if wall.slopes is None else place(value.astype(u.dtype)), on_point=wall.on_point
            )

        seams = [
            mw.Seam(
                u.beyond(j.axis, ("lo", "hi")[j.side])[j.cut],
                j.source.array[j.key].transpose(j.order),
                j.sign,
            )
            for j in self.joints
        ]
        wall = [[spelled(k, each) for each in sides] for k, sides in enumerate(self.walls)]
        return {"periodic": self.periodic, "orthogonal": self.orthogonal, "wall": wall, "seams": seams}

    def extended(self):
        """The whole array with its ghosts, which are NaN if nothing fills them."""
        shape, depths = self.whole.shape, self.depths
        a = np.pad(self.whole, depths, constant_values=np.nan)
        claimed = np.zeros((len(shape), *a.shape), bool)  # by a seam of each axis
        inside = [slice(lo, lo + n) for (lo, _), n in zip(depths, shape, strict=True)]
        for j in self.joints:
            beyond = list(inside)
            beyond[j.axis] = slice(inside[j.axis].stop, None) if j.side else slice(inside[j.axis].start)
            a[tuple(beyond)][j.cut] = j.sign * j.source.whole[j.key].transpose(j.order)
            claimed[j.axis][tuple(beyond)][j.cut] = True
        indices = [np.arange(-lo, n + hi) for (lo, hi), n in zip(depths, shape, strict=True)]
        for k in sorted(range(len(shape)), key=lambda k: not self.periodic[k]):
            rows, marks, n, lo = np.moveaxis(a, k, 0), np.moveaxis(claimed, k + 1, 0), shape[k], depths[k][0]
            for i in indices[k][(indices[k] < 0) | (indices[k] >= n)]:
                image, values = self._ghost(k, i, rows[lo:], indices[:k] + indices[k + 1 :])
                others = np.arange(len(shape)) != k
                marks[lo + i, others] = marks[lo + image, others]
                rows[lo + i] = np.where(marks[lo + i, k], rows[lo + i], values)
        a[claimed.sum(axis=0) > 1] = np.nan
        return a

    def _ghost(self, k, i, rows, across):
        """The index that ghost `i` stands for, and its values."""
        n, wall = self.whole.shape[k], self.walls[k][int(i >= 0)]
        if self.periodic[k]:
            return (image := i % (n - (k in self.staggered))), rows[image]
        if not isinstance(wall, Wall):
            image = np.pad(np.arange(n), 20, wall if isinstance(wall, str) else "edge")[20 + i]
            return image, rows[image] if isinstance(wall, str) else 0 * rows[image] + (
                np.nan if wall is None else wall
            )
        layer, on_point = -i if i < 0 else i - n + 1, self._is_on_point(k, wall.on_point)
        image = layer - 1 + on_point if i < 0 else n - layer - on_point
        if wall.kind is mw.Dirichlet:
            return image, 2 * wall.value(across) - rows[image]
        return image, rows[image] + (2 * layer - 1 + on_point) * wall.value(across)

    def is_owned(self):
        """For each axis, broadcast over `padded`."""
        u = self.array
        return [np.isin(held, owned) for held, owned in zip(u.indices(padded=True), u.indices(), strict=True)]

    def filled(self, whole=None, ghosts=UNTOUCHED):
        """This rank's padded array, with its own cells of `whole`."""
        u, whole = self.array, self.whole if whole is None else whole
        held = tuple(index.clip(0, n - 1) for index, n in zip(u.indices(padded=True), u.shape, strict=True))
        return np.where(sum(~each for each in self.is_owned()) == 0, whole[held], ghosts)

    def reflected(self):
        u, before = self.array, self.filled()
        if not u.nodes.is_member or any(
            not n and w != "full" for n, w in zip(u.local_shape, u.shadow, strict=True)
        ):
            return before
        values = self.extended()[
            tuple(i + lo for i, (lo, _) in zip(u.indices(padded=True), self.depths, strict=True))
        ]
        is_left = self.orthogonal & (sum(~each for each in self.is_owned()) > 1)
        return np.where(np.isnan(values) | is_left, before, values)


def as_slice(indices):
    return (
        slice(indices[0], indices.stop if indices.stop >= 0 else None, indices.step) if indices else slice(0)
    )


def random_fields(rng, ndim, **options):
    """A field with seams, and another that they may name. That may be on fewer nodes."""
    nodes = mw.Nodes()
    some = nodes[rng.integers(nodes.size) :] if rng.random() < 0.3 else nodes
    field, other = Field(rng, ndim, **options), Field(rng, ndim, nodes=some, **options)
    if rng.random() < 0.7:
        field.add_seams(rng, [field, other])
    for each in field, other:
        each.array.padded = each.filled()
    return field, other

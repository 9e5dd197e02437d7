"""Templates: index spaces spread over nodes, which arrays are aligned with."""

from functools import cached_property
from typing import Any, NamedTuple

from mpi4py import MPI

from ..geometry.arguments import extents, per_axis
from ..geometry.distributions import GBlock
from ..geometry.layout import Layout, is_distributed
from ..geometry.remembering import remembered
from .nodes import Nodes, as_nodes, open_tasks, starred_subscripts
from .queries import Distributed


class Alignment(NamedTuple):
    """Index i along axis k lies with `i + offset[k]` along the `template`'s `axes[k]`, if there is one."""

    template: "Template"
    axes: tuple[int | None, ...]
    offset: tuple[int, ...]

    @property
    def replicated(self) -> tuple[int, ...]:
        """The axes of `template` that none lies with, so that every index along them has a copy."""
        return tuple(k for k in range(self.template.ndim) if k not in self.axes)


class Template(Distributed):
    """An index space, spread over nodes. Local, but see `Nodes`.

    Parameters
    ----------
    shape : int or sequence of int
        The global extents.
    dist : sequence, optional
        An entry per axis: "balanced", "block", "cyclic", `Block(n)`, `Cyclic(n)`, `GBlock(sizes)`, or "*" for
        an axis that is not split. The others take the axes of the nodes in order. By default the leading axes
        are balanced, one per node axis.
    onto : Nodes or MPI.Comm, optional
        The nodes: by default, the executing nodes.

    Examples
    --------
    >>> columns = mw.Template((6, 8), ["*", "cyclic"])
    >>> columns.local_shape[0]
    6
    """

    _alignment: Alignment | None = None

    def __init__(self, shape: Any, dist: Any = None, onto: Nodes | MPI.Comm | None = None) -> None:
        sizes = extents("shape", shape)
        self._nodes = _default_nodes(sizes, dist) if onto is None else as_nodes("onto", onto)
        if not self._nodes.size:
            raise ValueError(f"onto={onto!r} is empty; pass at least one node")
        self._layout = Layout.distribute(sizes, dist, self._nodes._grid)

    @cached_property
    def _moulds(self) -> dict[object, Any]:
        return {}

    def align(self, shape: Any, axes: Any = None, offset: Any = 0) -> "Template":
        """A template whose index i along axis k lies with `i + offset[k]` along our `axes[k]`. Local.

        Parameters
        ----------
        shape : int or sequence of int
            Its global extents, which must fit inside ours.
        axes : int or sequence, optional
            Our axis for each of its axes; by default they pair up in order. An entry of None leaves its axis
            whole on every node, and arrays are replicated along those of our axes that are not named.
        offset : int or sequence of int
            The shift, for all of its axes or each.

        Returns
        -------
        Template
            The aligned template, on the same nodes.

        Examples
        --------
        >>> grid = mw.Template((9, 7))
        >>> interior = grid.align((7, 5), offset=1)
        >>> interior.owner((4, 2)) == grid.owner((5, 3))
        True
        """
        sizes, targets, shifts = self._layout.checked_alignment(shape, axes, offset)
        aligned = self._with(self._layout.with_alignment(sizes, targets, shifts))
        aligned._alignment = Alignment(self, targets, shifts)
        return aligned

    @property
    def alignment(self) -> Alignment:
        """The `template`, `axes` and `offset` that `align` made it from, and the `replicated` axes. Local.

        Any other template is aligned with itself.
        """
        return self._alignment or Alignment(self, tuple(range(self.ndim)), (0,) * self.ndim)

    def stagger(self, *axes: int) -> "Template":
        """A template for the faces or corners of our cells, with one more index along those axes. Local.

        Point i lies with cell i, and the last point with the last cell. If such an axis is periodic, only the
        indices outside it wrap, with the period of the cells; the program keeps the last point equal to the
        first.

        Parameters
        ----------
        *axes : int
            The axes to stagger, none of them cyclic.

        Returns
        -------
        Template
            The staggered template, on the same nodes.

        Examples
        --------
        >>> cells = mw.Template((8, 6))
        >>> faces = cells.stagger(0)
        >>> faces.shape, faces.owner((8, 2)) == cells.owner((7, 2))
        ((9, 6), True)
        """
        return self._with(self._layout.staggered(axes))

    def _with(self, layout: Layout) -> "Template":
        other = Template.__new__(Template)
        other._nodes, other._layout = self._nodes, layout
        return other

    def __getitem__(self, key: Any) -> "TemplateSection":
        """A section, which stands for its owners. `"*"` is this rank's own share of an axis. Local."""
        return TemplateSection(self, key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Template) and (self._nodes, self._layout) == (other._nodes, other._layout)

    def __hash__(self) -> int:
        return hash(self._layout)

    def __repr__(self) -> str:
        return f"Template({self.shape}, {self._placement()})"


class TemplateSection:
    """What `template[key]` gives: a target for tasks and collectives."""

    def __init__(self, template: Template, key: Any) -> None:
        self._template, self._key = template, key
        self._section, self._starred = starred_subscripts(key, template.shape)

    @property
    def nodes(self) -> Nodes:
        """The nodes that own any of the section, with an axis for each of the template's nodes'. Local."""
        layout, mine = self._template._layout, self._template._coords
        own = {k: layout.axes[k].coord(mine) if mine else 0 for k in self._starred}
        return self._template.nodes._on(layout.owners(self._section, own))

    def __repr__(self) -> str:
        return f"{self._template}[{self._key!r}]"


def _default_nodes(shape: tuple[int, ...], dist: object) -> Nodes:
    nodes = Nodes()
    if dist is None:
        return nodes._on(nodes._grid.fitted(shape))
    entries = [entry for entry in per_axis("dist", dist, len(shape)) if is_distributed(entry)]
    return nodes.reshape([len(entry.sizes) if isinstance(entry, GBlock) else -1 for entry in entries] or -1)


def as_template(value: Any) -> Template:
    if isinstance(value, Template):
        return value
    return Template(value) if open_tasks else remembered(Template, (), (value,))

"""Ghosts: a shadow that is a list of rows, for meshes with no regular shape."""

from functools import cached_property
from typing import Any, NoReturn

import numpy as np

from ..geometry.layout import Layout
from ..geometry.row_lists import MOST_ROWS, GhostLists, Taken
from ..transfer.sparse_exchange import Agreed, Packets
from .ghost_lists import as_rows, by_owner, padded_rows
from .index_arrays import Indices, integers, refuse_entry, require_within
from .tasks import require_members
from .template import Template

_MAKING = "making Ghosts"


class Ghosts:
    """The rows of which this rank wants copies. Pass it as `shadow=`, to any number of arrays.

    Such an array's `padded` has its owned rows, and then one for each entry of `needed`.
    Collective over the template's nodes; other ranks get no ghosts.

    Parameters
    ----------
    template : Template
        It may be split along its first axis only. Arrays may have any other with the same first axis.
    needed : array_like of int
        This rank's own list of global rows. It may be unsorted or empty, and hold repeats and owned rows.

    Examples
    --------
    >>> rows = mw.Template(8)
    >>> x = mw.zeros(rows, shadow=mw.Ghosts(rows, [7, 0]))
    >>> x.local = x.indices()[0]
    >>> x.reflect()
    >>> x.padded[-2:]
    array([7., 0.])
    """

    def __init__(self, template: Template, needed: Any) -> None:
        if not isinstance(template, Template):
            raise TypeError(
                f"template is of type {type(template).__name__}; pass an mw.Template, such as u.template"
            )
        self._template, self._axis, nodes = template, template._layout.axes[0], template.nodes
        require_members(_MAKING, nodes)
        if nodes.coords is None:
            self._coord, self._lists = None, GhostLists("Ghosts", 0, {}, {})
            return
        self._coord, exchange = self._axis.coord(nodes.coords), nodes._sparse_exchange()
        try:
            _require_rows(template)
            takes, packets = self._sorted(rows := self._checked(needed))
        except Exception as error:
            exchange.refuse(_MAKING, error)
            raise
        asked = exchange.run(Agreed.on(_MAKING, {"template": template}, [(np.dtype(np.int32), ())]), packets)
        ranks = nodes._grid.ranks
        gives = {ranks[number]: as_rows(np.frombuffer(packet, np.int32)) for number, packet in asked.items()}
        name = f"Ghosts {nodes._context.next_serial((Ghosts, ranks))}"
        self._lists = GhostLists(name, len(rows), takes, gives)

    def _checked(self, needed: object) -> Indices:
        rows = integers("needed", needed)
        if (rows.size and rows.ndim != 1) or not rows.ndim:
            raise ValueError(f"needed has shape {rows.shape}; pass one axis of rows, such as np.unique gives")
        if (held := self._template.local_shape[0] + rows.size) > MOST_ROWS:
            raise ValueError(
                f"this rank would hold {held} rows, but the limit is {MOST_ROWS}; use more ranks"
            )
        return rows.reshape(-1)

    def _sorted(self, needed: Indices) -> tuple[dict[int, Taken], Packets]:
        """The ghosts by their owners, and what each other owner must be told."""
        layout, takes, packets = self._template._layout, {}, {}
        for coord, rows, places in by_owner(self._axis, needed):
            rank = layout.rank_at([coord] + [0] * (layout.ndim - 1), self._template._coords)
            takes[coord] = Taken(rank, as_rows(rows), places)
            if coord != self._coord:
                packets[self._template._number(rank)] = rows.view(np.uint8)
        return takes, packets

    @cached_property
    def _moulds(self) -> dict[object, Any]:
        return {}

    def _layout_for(self, template: Template) -> Layout:
        _require_rows(template)
        if (template.nodes, template._layout.axes[0]) != (self._template.nodes, self._axis):
            raise ValueError(
                f"shadow={self} was made for other rows than those of {template}; "
                "use that template, or one with the same nodes, rows and dist"
            )
        return template._layout.with_ghosts(self._lists)

    def local_index(self, global_rows: Any) -> Any:
        """Where some global rows lie in this rank's `padded`. Local.

        Parameters
        ----------
        global_rows : int or array_like of int
            Rows that this rank owns or needs, in an array of any shape.

        Returns
        -------
        int or ndarray
            An owned row's own place, or else that of its first ghost.

        Examples
        --------
        >>> rows = mw.Template(8)
        >>> ghosts = mw.Ghosts(rows, [7, 0])
        >>> x = mw.zeros(rows, int, shadow=ghosts)
        >>> x.local = x.indices()[0]
        >>> x.reflect()
        >>> x.padded[ghosts.local_index([0, 7, 7])]
        array([0, 7, 7])
        """
        wanted = integers("global_rows", global_rows)
        require_within("global_rows", wanted, 0, self._axis.size)
        found = padded_rows(self._axis, self._coord, self._lists, wanted.reshape(-1))
        if found.size and found.min() < 0:
            fault = "which this rank neither owns nor needs; add it to the list that the Ghosts are made from"
            raise refuse_entry("global_rows", wanted, int(found.argmin()), fault)
        return found.reshape(wanted.shape) if wanted.ndim else int(found[0])

    def __reduce__(self) -> NoReturn:
        raise TypeError(f"{self} cannot be copied or pickled; make another from the same list")

    def __repr__(self) -> str:
        return f"Ghosts({self._template}, {self._lists.count} rows)"


def _require_rows(template: Template) -> None:
    if any(axis.parts > 1 for axis in template._layout.axes[1:]):
        dist = ["balanced"] + ["*"] * (template.ndim - 1)
        raise ValueError(
            f"{template} splits more than its first axis, but ghosts are whole rows; pass dist={dist}"
        )

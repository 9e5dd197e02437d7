"""Reductions in rank order, `y[k] = y[k-1] op x[k]`, on a table with a row for each rank."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from mpi4py import MPI
from numpy.typing import NDArray

Table = NDArray[Any]


@dataclass(frozen=True)
class Operator:
    """An `op` of your own for the reductions and scans of a tape or a tangent. Local.

    It is applied in rank order, as `function(function(x0, x1), x2)`, so it need not commute or associate.

    Parameters
    ----------
    function : callable
        `function(a, b)` combines two flat arrays cell by cell. It may get any part of the cells, on any rank.
    partials : callable
        `partials(a, b)` returns the derivatives of that by `a` and by `b`, each an array or a number.
        For complex data they are the complex derivatives.

    Examples
    --------
    >>> norm = mw.Operator(np.hypot, lambda a, b: (a / np.hypot(a, b), b / np.hypot(a, b)))
    >>> tangent = mw.Tangent()
    >>> x = tangent.active(np.array([3.0]), tangent=np.ones(1))
    >>> tangent.Allreduce(MPI.IN_PLACE, x, norm)
    >>> assert np.allclose(x.tangent, tangent.comm.size**0.5)
    """

    function: Callable[[Any, Any], Any]
    partials: Callable[[Any, Any], Any]

    def __post_init__(self) -> None:
        for name, given in vars(self).items():
            if not callable(given):
                raise TypeError(f"{name}={given!r}: pass a function of two arrays")


class Fold(NamedTuple):
    """The derivative of a fold: `dy[k] = earlier[k] * dy[k-1] + own[k] * dx[k]`."""

    earlier: Table
    own: Table

    def forward(self, tangents: Table) -> Table:
        results: Table = self.own * tangents
        for k in range(1, len(results)):
            results[k] += self.earlier[k] * results[k - 1]
        return results

    def backward(self, adjoints: Table) -> Table:
        sums = adjoints.copy()
        for k in range(len(sums) - 1, 0, -1):
            sums[k - 1] += self.earlier[k].conj() * sums[k]
        results: Table = self.own.conj() * sums
        return results

    def partials(self, rows: int) -> Table:
        """Of the fold of the first `rows`, by each of them."""
        weights = self.own[:rows].copy()
        weights[:-1] *= accumulated(np.multiply, self.earlier[1:rows][::-1])[::-1]
        return weights


def folded(op: MPI.Op | Operator, table: Table) -> tuple[Table, Fold]:
    """Every `y[k]`. `op` is not MPI.SUM, which needs no factors."""
    fold = Fold(np.ones_like(table), np.ones_like(table))
    if not table.size:
        return table, fold
    if isinstance(op, Operator):
        return _by_operator(op, table, fold), fold
    if op == MPI.PROD:
        results = accumulated(np.multiply, table)
        fold.earlier[1:], fold.own[1:] = table[1:], results[:-1]
        return results, fold
    results, ties = accumulated(np.maximum if op == MPI.MAX else np.minimum, table), 1
    for k in range(1, len(table)):  # the ranks that tie share equally
        before, wins = ties * is_same(results[k - 1], results[k]), is_same(table[k], results[k])
        ties = before + wins
        fold.earlier[k], fold.own[k] = before / ties, wins / ties
    return results, fold


def accumulated(ufunc: np.ufunc, table: Table) -> Table:
    """`ufunc.accumulate`, which goes down one column at a time, and so is slow on a few long rows."""
    if table.size < len(table) ** 2:
        return ufunc.accumulate(table)
    results = table.copy()
    for k in range(1, len(table)):
        ufunc(results[k - 1], table[k], out=results[k])
    return results


def is_same(one: Table, other: Table) -> Any:
    return (one == other) | (np.isnan(one) & np.isnan(other))


def _by_operator(op: Operator, table: Table, fold: Fold) -> Table:
    """The functions get copies, which they may overwrite."""
    results = table.copy()
    for k in range(1, len(table)):
        _store("function", results[k], op.function(results[k - 1].copy(), table[k].copy()))
        both = op.partials(results[k - 1].copy(), table[k].copy())
        if not (isinstance(both, tuple | list) or np.ndim(both) == 2) or len(both) != 2:
            raise TypeError(f"op: its partials returned {both!r}; return a pair, the derivatives by a and b")
        _store("partials", fold.earlier[k], both[0])
        _store("partials", fold.own[k], both[1])
    return results


def _store(name: str, row: Table, returned: object) -> None:
    cells = np.asarray(returned)
    if cells.shape not in ((), row.shape) or (name == "function" and not cells.ndim):
        raise ValueError(
            f"op: its {name} returned the shape {cells.shape} for {row.size} cells; work cell by cell"
        )
    if not np.can_cast(cells.dtype, row.dtype, "same_kind"):
        raise TypeError(f"op: its {name} returned {cells.dtype} for cells of {row.dtype}; keep their dtype")
    row[:] = cells

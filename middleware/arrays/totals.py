"""Sums and extremes of all cells of an array, whose bits depend neither on its layout nor on its ranks."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..binding import _core
from ..binding.cell_types import CELL_TYPES
from ..context.agreement import digest
from ..context.tallies import combine
from ..gpu.devices import to_host
from .share import Share
from .tasks import require_members

Number = int | float | complex


class Totals:
    """What these calls need of one array. Making it is local, and each call is collective over the nodes."""

    def __init__(self, share: Share, local: NDArray[Any] | None) -> None:
        nodes, layout, self._dtype = share.nodes, share.layout, share.padded.dtype
        self._share, self._local, self._identity = share, local, digest(share.identity)
        # Of the nodes that hold the same cells, only the first counts them.
        self._counts = nodes.coords is not None and not any(nodes.coords[k] for k in layout.replicated)
        self._is_plain = self._counts and isinstance(local, np.ndarray) and self._dtype in CELL_TYPES
        self._signatures: dict[str, int] = {}

    def sum(self) -> Number | None:
        if not self._takes_part("sum", "biufc"):
            return None
        cells = self._cells()
        return self._summed(
            "sum", [[(cells.real,)], [(cells.imag,)]] if cells.dtype.kind == "c" else [[(cells,)]]
        )

    def dot(self, other: "Totals") -> Number | None:
        if not (self._takes_part("dot", "biufc") and other._takes_part("dot", "biufc")):
            return None
        u, v = self._cells(), other._cells()
        parts: list[list[tuple[Any, ...]]] = [[(u.real, v.real)]]
        if "c" in (u.dtype.kind, v.dtype.kind):
            parts.append([])
        if v.dtype.kind == "c":
            parts[1].append((u.real, v.imag))
        if u.dtype.kind == "c":
            parts[1].append((u.imag, v.real, True))
        if u.dtype.kind == v.dtype.kind == "c":
            parts[0].append((u.imag, v.imag))
        return self._summed("dot", parts, other)

    def extreme(self, operation: str) -> Number | None:
        """For "min" or "max"."""
        is_member = self._takes_part(operation, "biuf")
        if 0 in self._share.layout.shape:
            raise ValueError(f"{operation} of {self._share.subject}: it has no cells; test its shape first")
        if not is_member:
            return None
        cells = self._cells()
        mine = getattr(cells, operation)() if cells.size else _loser(cells.dtype, operation)
        self._combine(operation, found := np.array(mine), operation, self)
        best: Number = found.item()
        # Which zero or which NaN wins would depend on the layout.
        return best if not isinstance(best, float) else best + 0.0 if best == best else np.nan

    def _takes_part(self, operation: str, kinds: str) -> bool:
        if self._dtype.kind not in kinds:
            wanted = "numbers" if "c" in kinds else "real numbers"
            raise TypeError(f"{operation} of {self._share.subject}: dtype={self._dtype} holds no {wanted}")
        require_members(operation, self._share.nodes)
        return self._share.nodes.is_member

    def _cells(self) -> NDArray[Any]:
        """Those that this rank counts, on the host, in a type that C has."""
        cells = self._local
        if cells is not None and self._is_plain:
            return cells
        if not self._counts:
            cells = np.empty(0, self._dtype)
        elif cells is None:
            cells = self._share.owned_on_host()
        dtype = self._dtype.newbyteorder("=")
        with np.errstate(over="ignore"):
            return np.asarray(
                to_host(cells), dtype if dtype in CELL_TYPES else complex if dtype.kind == "c" else float
            )

    def _summed(
        self, operation: str, parts: Sequence[Sequence[tuple[Any, ...]]], other: "Totals | None" = None
    ) -> Number:
        """`parts` has the terms of the real part, and perhaps those of the imaginary one."""
        other, sums = other or self, np.zeros((len(parts), _core.SUM_WORDS), np.int64)
        for row, terms in enumerate(parts):
            for each in terms:
                _core.add_terms(sums, row, *each)
        self._combine(operation, sums, "sum", other)
        if self._dtype.kind in "biu" and other._dtype.kind in "biu":
            limbs: list[int] = sums[0, : _core.INTEGER_LIMBS].tolist()
            return sum(limb << 32 * k for k, limb in enumerate(limbs))
        real = _core.rounded_sum(sums, 0)
        return real if len(parts) == 1 else complex(real, _core.rounded_sum(sums, 1))

    def _combine(self, operation: str, values: NDArray[Any], op: str, other: "Totals") -> None:
        own = self._signatures.get(operation) or self._signatures.setdefault(
            operation, digest((operation, self._identity))
        )
        arguments = {"array": self._share.subject, "other": other._share.subject}
        combine(self._share.nodes._team_turns(), operation, arguments, own ^ other._identity, values, op)


def _loser(dtype: np.dtype[Any], operation: str) -> Any:
    """What a rank with no cells offers."""
    if dtype.kind in "iu":
        return dtype.type(np.iinfo(dtype).max if operation == "min" else np.iinfo(dtype).min)
    return dtype.type(
        (operation == "min") if dtype.kind == "b" else np.inf if operation == "min" else -np.inf
    )

"""One rank's share of a distributed array, which is all that exchanges need of it."""

from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any

from numpy.typing import NDArray

from ..context.window import Window
from ..geometry.layout import Layout
from ..gpu.devices import to_host
from ..transfer.cache import BYTES_PER_ARRAY_BYTE, Cache, cache
from .nodes import Nodes


@dataclass(eq=False)
class Share:
    """Requests may keep this, but never the array, which keeps them."""

    layout: Layout
    nodes: Nodes
    padded: NDArray[Any]
    identity: Hashable
    """The same on all its nodes."""
    order: str
    """In which its cells travel, "C" or "F"."""
    subject: str
    """Names it in messages."""
    periodic: object = False
    wall: object = None
    """The defaults of its halo calls."""
    ghosts: object = None
    """Keeps alive the lists that its layout refers to."""
    window: Window | None = field(default=None, init=False)
    halo_patterns: dict[Hashable, Any] | None = field(default=None, init=False)
    """Shared with the arrays that were made alike."""
    refusals: int = field(default=0, init=False)
    """Of gather and scatter."""

    def __post_init__(self) -> None:
        self._room = BYTES_PER_ARRAY_BYTE * self.padded.size * self.padded.itemsize
        cache.most_bytes += self._room

    def owned_on_host(self) -> NDArray[Any]:
        """For a member. Unlike `Array.local`, it also serves a cyclic axis with a full shadow, by a copy."""
        axes, coords = self.layout.axes, self.nodes.coords or ()
        cuts = [axis.owned_slice(axis.coord(coords)) for axis in axes]
        cells = to_host(self.padded)[tuple(cut or slice(None) for cut in cuts)]
        for k, axis in enumerate(axes):
            cells = cells if cuts[k] else cells.take(axis.indices(axis.coord(coords)), k)
        return cells

    def __del__(self, cache: Cache = cache) -> None:  # at exit, the module's names may be gone
        cache.most_bytes -= self._room

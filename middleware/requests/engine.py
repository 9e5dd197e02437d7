"""All that the requests of a process share and change. `_core.engine` holds the part that C needs."""

import threading
import weakref
from collections import defaultdict, deque
from collections.abc import Callable
from itertools import count
from typing import Any

from ..binding import _core
from ..compat.get_status import EndedRounds

Action = Callable[[], object]


class Engine:
    """There is one, `engine`."""

    def __init__(self) -> None:
        self.starting = threading.RLock()
        self.started = self.is_forked = False
        self.world_rank = -1  # for threads that must not call MPI
        self.finalize_keyval = -1  # of the attribute by which an explicit `Finalize` reaches us

        self.cleanups: dict[int, Action] = {}
        self.cleanup_numbers = count()
        self.farewells: defaultdict[object, list[Action]] = defaultdict(list)  # by stage of the shutdown
        self.in_forked_child: list[Action] = []

        self.async_pools = _core.engine.async_pools  # the rounds under each async id
        self.ended_rounds = EndedRounds()
        self.lifelines: list[Any] = []
        self.persistent_collectives: weakref.WeakSet[Any] = weakref.WeakSet()
        self.held_rounds: dict[object, Any] = {}  # by context and stream

        self.context_numbers = count()
        self.on_new_context: list[Callable[[Any], object]] = []
        self.attachments_of_freed: list[object] = []  # communicators, until it is safe to drop them
        self.channels: set[Any] = set()
        self.retiring_channels: deque[Any] = deque()
        self.window_slots: dict[Any, None] = {}  # oldest first, which is one order on the ranks of any two

    def skip_shutdown(self) -> None:
        """From now on, an exit waits for no other rank and frees nothing."""
        self.farewells.clear()
        self.cleanups.clear()


engine = Engine()

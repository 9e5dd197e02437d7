"""After a `Disconnect`, each job may end without the other, so their private communicators go at once."""

import time

from ..binding import _core
from ..compat.world import world
from ..context.reclaiming import reclaim
from ..requests.engine import engine

SECONDS_FOR_OTHER_JOB = 2.0


def part_from_other_jobs() -> None:
    """If the other job takes no part in time, the two meet at exit instead."""
    deadline = time.monotonic() + SECONDS_FOR_OTHER_JOB
    reclaim()
    while time.monotonic() < deadline and not all(
        world.holds(channel.comm) for channel in list(engine.retiring_channels)
    ):
        _core.give_way()
        reclaim()

"""`await request`, in asyncio."""

import time
from typing import Any

from .diagnosis import check_stalled_wait
from .wait_functions import nudge, sleepers

SECONDS_WITHOUT_SLEEP, LONGEST_SLEEP, SECONDS_BETWEEN_CHECKS = 0.005, 0.001, 0.05


async def until_complete(request: Any) -> Any:
    """What `request.wait()` returns. MPI has nothing for an event loop to select on, so this polls."""
    import asyncio  # slow to import, and most programs do without

    began = checked = time.monotonic()
    while True:
        over, value = request.test()
        if over:
            return value
        if sleepers:
            nudge([request])
        now = time.monotonic()
        if now - checked > SECONDS_BETWEEN_CHECKS:
            checked = now
            check_stalled_wait(request, now - began)
        await asyncio.sleep(0 if now - began < SECONDS_WITHOUT_SLEEP else LONGEST_SLEEP)

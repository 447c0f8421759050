"""Lines up periodic timers, so that the process wakes once for all of them."""

import asyncio
import math
from collections.abc import Callable

TICK_SECONDS = 0.1
_EARLY = 0.01  # Of a tick. A timer may fire just before its time, and must not fire again then.
_HEAD_START = 1e-5  # Seconds. Enough to order two timers, and too little to wake twice.


def call_within(
    loop: asyncio.AbstractEventLoop,
    seconds: float,
    callback: Callable[[], object],
    *,
    is_first: bool = False,
) -> asyncio.TimerHandle:
    """Call back on the last tick within that time, or after the time itself if that is shorter."""
    if seconds < TICK_SECONDS:
        return loop.call_later(seconds, callback)
    tick = math.floor((loop.time() + seconds) / TICK_SECONDS + _EARLY)
    return loop.call_at(tick * TICK_SECONDS - is_first * _HEAD_START, callback)

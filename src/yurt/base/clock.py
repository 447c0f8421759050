"""The time of day, kept steady while the system's clock is set back or forward."""

import time

from yurt.base.units import format_duration

NOTICEABLE_SECONDS = 5.0


def uptime() -> float:
    """Seconds since boot, which run on while the process or its machine is frozen."""
    return time.clock_gettime(time.CLOCK_BOOTTIME)


class SteadyClock:
    def __init__(self, not_before: float = 0.0) -> None:
        self._system_offset = time.time() - uptime()
        self._offset = max(self._system_offset, not_before - uptime())

    def now(self) -> float:
        return self._offset + uptime()

    def jump(self) -> str | None:
        """How the system's clock has jumped since this was last asked, if it has."""
        before, self._system_offset = self._system_offset, time.time() - uptime()
        if abs(step := self._system_offset - before) < NOTICEABLE_SECONDS:
            return None
        direction = "forward" if step > 0 else "back"
        return f"the clock has jumped {direction} by {format_duration(abs(step))}"

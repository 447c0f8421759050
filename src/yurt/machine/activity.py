"""Tells the workers that make progress from those that may be waiting for another."""

from msgspec import Struct

_IDLE_CORES = 0.05
_BURST_SECONDS = 0.5  # The CPU time that a worker may take at once, as to poll, and still be idle.
_QUIET_SECONDS = 2.0


class Activity(Struct):
    """A leaky bucket of one worker's CPU time. The worker is at work whenever it overflows."""

    cpu_seconds: float
    measured_at: float
    worked_at: float
    level: float = 0.0

    def add(self, cpu_seconds: float, now: float) -> None:
        leaked = _IDLE_CORES * (now - self.measured_at)
        self.level = max(0.0, self.level + cpu_seconds - self.cpu_seconds - leaked)
        self.cpu_seconds, self.measured_at = cpu_seconds, now
        if self.level > _BURST_SECONDS:
            self.level, self.worked_at = 0.0, now

    @property
    def idle_since(self) -> float | None:
        """A worker that gets little of a busy machine fills the bucket slowly, and is not idle."""
        is_quiet = self.measured_at - self.worked_at >= _QUIET_SECONDS
        return self.worked_at if is_quiet and self.level < _BURST_SECONDS / 5 else None

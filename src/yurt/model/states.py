"""The words for how jobs and attempts stand."""

from enum import StrEnum


class Status(StrEnum):
    """How a run or a job stands."""

    PENDING = "pending"
    RUNNING = "running"
    SUCCEEDED = "succeeded"
    FAILED = "failed"
    SKIPPED = "skipped"
    CANCELLED = "cancelled"
    PAUSED = "paused"


class Outcome(StrEnum):
    """How one attempt ended."""

    OK = "ok"
    EXIT = "exit"
    OOM = "oom"
    TIMEOUT = "timeout"
    LOST = "lost"
    EVICTED = "evicted"
    START_FAILED = "start_failed"
    CANCELLED = "cancelled"

"""What an attempt is given, and what is decided once it has failed."""

from dataclasses import dataclass, field
from enum import StrEnum

from msgspec import Struct

from yurt.model.reasons.reason import Reason


@dataclass(frozen=True, kw_only=True)
class Settings:
    """What one attempt of a job gets."""

    memory: int
    """Bytes: the limit, or for an `auto` job the reservation."""
    cpu: float
    timeout: float | None = None
    """Seconds."""
    env: dict[str, str] = field(default_factory=dict)
    """Variables on top of the job's own."""


class Action(StrEnum):
    RETRY = "retry"
    FAIL = "fail"
    PAUSE = "pause"


class Decision(Struct, frozen=True):
    action: Action
    reason: Reason
    settings: Settings
    failures: dict[str, int]  # So far, for each rule.
    wait: float = 0.0
    wanted_memory: bool = False  # The failure says that the size was too small.
    suspects_memory: bool = False  # It may have been; only a success with more will tell.
    service_size: int | None = None  # The next size of a failed service; the flags are about it.
    priority: float = 0.0  # Raises the job's own.
    needs_whole_card: bool = False


class Limits(Struct, frozen=True, gc=False):
    """The largest worker that the engine could ever start."""

    memory: int
    cpu: float
    elastic: bool = True  # Whether the job has its cap for a limit all along.

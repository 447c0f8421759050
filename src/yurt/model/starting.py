"""How an engine is set up, and how it tells of a worker that did not start."""

from collections.abc import Callable

from msgspec import Struct

from yurt.model.engines import LOCAL
from yurt.model.reasons.reason import Reason
from yurt.model.states import Outcome
from yurt.model.worker import Ending

SHARE_VARIABLE = "YURT_SHARE"  # "WORKER CORES BYTES", for a yurt inside a job.

#: Hears what holds a worker up.
Waiting = Callable[[Reason], None]


class EngineOptions(Struct, frozen=True, kw_only=True):
    engine: str = LOCAL
    capacity_cpu: float | None = None
    capacity_memory: int | None = None
    require_cgroups: bool = False
    runtime: str | None = None  # podman or docker; by default whichever works.
    grace: float = 5.0  # Seconds between TERM and KILL.


class Finding(Struct, frozen=True):
    """One line of `yurt doctor`."""

    topic: str
    ok: bool
    text: str
    fix: str | None = None


class StartFailed(Exception):
    """The command never ran. The message says why."""

    def __init__(self, reason: str, outcome: Outcome = Outcome.START_FAILED) -> None:
        super().__init__(reason)
        self.outcome = outcome
        self.ending = Ending(outcome=outcome, detail=reason)


class Shortage(StartFailed):
    """No process or open file was to be had. The end of another worker may free one."""

    def __init__(self, what: str) -> None:
        super().__init__(f"cannot start a worker: there are too few {what}")
        self.what = what

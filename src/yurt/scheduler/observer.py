"""What is shown to people while a run is under way."""

from collections.abc import Collection

from msgspec import Struct

from yurt.model.reasons.reason import Reason
from yurt.model.results import AttemptResult
from yurt.scheduler.state import JobState
from yurt.store.runs import LiveRun


class Progress(Struct, frozen=True):
    done: int
    total: int
    active: Collection[JobState]
    waiting: Collection[JobState]  # The first few that are submitted but held up.


class Observer:
    """Hears of each step after it is stored. This one ignores them all."""

    def notice(self, message: str) -> None: ...

    def run_began(self, run: LiveRun, total: int, done: int) -> None: ...

    def focus(self, job: str) -> None:
        """The run is for this one job, which will run by itself."""

    def jobs_added(self, count: int) -> None: ...

    def ended_unrun(self, state: JobState) -> None:
        """The job has its final status, and no attempt gave it that."""

    def attempt_began(self, state: JobState, attempt: AttemptResult) -> None: ...

    def attempt_ended(self, state: JobState, attempt: AttemptResult) -> None: ...

    def held_up(self, state: JobState, reason: Reason) -> None:
        """Something outside this run keeps the job from starting."""

    def pausing(self) -> None:
        """The process is about to stop, and leave the terminal to the shell."""

    def progress(self, progress: Progress) -> None: ...

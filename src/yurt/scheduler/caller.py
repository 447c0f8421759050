"""How a source of jobs takes part in their attempts."""

from yurt.model.results import AttemptResult
from yurt.model.worker import Worker
from yurt.policy.jobs.retry import Decision
from yurt.scheduler.state import JobState


class Caller:
    """The asynchronous methods run outside any transaction. These do nothing."""

    #: Whether a success may be stored with the next transaction, if nothing waits for its room.
    may_store_late = False

    async def before_attempt(self, state: JobState, worker: Worker) -> Worker:
        return worker

    async def after_attempt(self, state: JobState, record: AttemptResult) -> None: ...

    def judge(self, state: JobState, record: AttemptResult) -> Decision | None:
        """What follows a failure, if that is not for the job's retry rules to say."""
        return None

    def output_of(self, record: AttemptResult) -> str:
        """The end of what a failed attempt wrote."""
        return ""

    def retry_obstacle(self) -> str | None:
        """Why another attempt could not start as the first one did."""
        return None

    async def before_retry(self, state: JobState) -> str | None:
        """Undo the failed attempt. Gives the reason if it cannot, and the job then fails."""
        return None

    async def after_last_attempt(self, state: JobState, record: AttemptResult) -> None: ...

    def defers(self, state: JobState) -> bool:
        """True if the job is not ready to run again, and the caller will submit it when it is."""
        return False

    def concluded(self, state: JobState) -> None:
        """The job has its final status. Called inside the transaction, and may submit others."""

    def spares(self, state: JobState) -> bool:
        """True if the job is to run even though the scheduler is stopping."""
        return False

    def left_out(self, states: list[JobState]) -> None:
        """They were pending, and will not start. Called inside a transaction."""

    def pausing(self) -> None:
        """The process is about to be suspended."""

"""What a source of jobs gives the scheduler: a file's run, `yurt exec` or a build."""

from collections.abc import Callable, Sequence

from msgspec import Struct

from yurt.model.results import AttemptResult
from yurt.model.worker import Ending, Worker
from yurt.policy.jobs.decision import Decision
from yurt.scheduler.gates import Gate
from yurt.scheduler.state import Attempt, JobState

#: Says what follows a job's failed attempt, given the end of what that attempt wrote.
Judge = Callable[[JobState, AttemptResult, str], Decision]


class AttemptIO:
    """Connects attempts to their files and streams. This one leaves them as they are.

    Each attempt gets `open`, `close`, and then `undo` or `commit`; or both, if `undo` fails. All
    run outside any transaction, may take long, and are cancelled when the job is.
    """

    async def open(self, attempt: Attempt, worker: Worker) -> Worker:
        return worker

    async def close(self, attempt: Attempt, ending: Ending) -> Ending:
        """Gives the ending to store, which is a failure if, say, an output is missing."""
        return ending

    def output_of(self, record: AttemptResult) -> str:
        """The end of what a failed attempt, or its failed service, wrote."""
        return ""

    async def undo(self, attempt: Attempt) -> str | None:
        """Get ready for a retry. Gives the reason if that cannot be done, and the job fails."""
        return None

    async def commit(self, attempt: Attempt) -> None:
        """The attempt was the job's last."""

    def pause(self) -> None:
        """The process is about to be suspended."""


class Caller(Struct, frozen=True, kw_only=True):
    judge: Judge
    io: AttemptIO = AttemptIO()
    gates: Sequence[Gate] = ()
    #: Called in the transaction that stores a job's end. Jobs that it submits start in that one.
    on_end: Callable[[JobState], None] = lambda _: None
    #: Called when the run is stopped, before any job hears of it.
    on_stop: Callable[[], None] = lambda: None
    #: Whether each job starts new processes, and so waits while the machine is short of them.
    is_throttled: bool = True
    #: Whether a success may be stored with the next step, if nothing waits for its room.
    may_store_late: bool = False

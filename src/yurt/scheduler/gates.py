"""What a job must pass before it asks for room: a lock, a pool, the cache."""

from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable

from msgspec import Struct

from yurt.model.jobs import Job
from yurt.model.reasons.reason import Reason
from yurt.policy.jobs.lifecycle import Concluded

TellWait = Callable[[Reason], None]


class Waited(Struct, frozen=True):
    """The job may pass. The timeline shows `cause` as what held it up."""

    cause: Reason


#: None lets the job pass. With a Concluded the job ends at the gate, as after a cache hit.
Answer = Waited | Concluded | None


class Hold(Struct, frozen=True):
    """A gate's answer is not known yet. `answer` is cancelled if the job is."""

    reason: Reason
    answer: Awaitable[Answer]


class Gate(ABC):
    """Neither method may block: slow work belongs in a Hold."""

    @abstractmethod
    def enter(self, job: Job, tell: TellWait) -> Answer | Hold:
        """Called before each attempt, so a job that holds what the gate gives passes at once.

        A Hold's reason is only stored. If people should read of the wait at once, or its reason
        changes, call `tell`, which also prints it.
        """

    def leave(self, job: Job) -> None:
        """Called once the job's end is stored, whether or not it ever reached this gate."""
        return

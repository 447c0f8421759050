"""What is stored of work that is submitted. A later release must be able to read all of it."""

import os
import resource
import time
from contextlib import suppress
from typing import Self

from msgspec import Struct

from yurt.base.errors import InputError
from yurt.model.jobs import Job
from yurt.model.starting import EngineOptions
from yurt.policy.capacity.accounts import Claim

NOTICES = "yurt.log"  # In a detached run's folder: what yurt would have printed of its own.

# These belong to the job that submits the work, if one does.
_OF_A_JOB = (b"YURT_SHARE", b"YURT_RUN", b"YURT_LOCKS", b"YURT_CODE_FILE")
_LIMITS = (
    *(resource.RLIMIT_NOFILE, resource.RLIMIT_STACK, resource.RLIMIT_CORE),
    *(resource.RLIMIT_NPROC, resource.RLIMIT_MEMLOCK),
)
# A job that gets less of these than it was submitted with may be killed halfway.
_STRICT_LIMITS = {
    resource.RLIMIT_FSIZE: "-f",
    resource.RLIMIT_CPU: "-t",
    resource.RLIMIT_AS: "-v",
    resource.RLIMIT_DATA: "-d",
}


class Supply(Struct, frozen=True):
    """What the submitter says that this machine has. Runs that agree on it wait in one line."""

    cpu: float | None = None
    memory: int | None = None
    counts: tuple[tuple[str, int], ...] = ()
    shared_folder: str | None = None


class Ticket(Struct, kw_only=True):
    """All that the background process needs to know of a run that waits."""

    supply: Supply | None = None  # A run on a cluster waits for no room here.
    claim: Claim | None = None  # Of its first job.
    cards: tuple[str, ...] = ()
    after: list[int] = []  # Runs that must succeed first.
    after_any: list[int] = []  # Runs that must only end.
    has_file: bool = False


class QueuedCommand(Struct, tag="command"):
    job: Job
    project: str | None  # Under which its size is learned, if it is.
    workspace: str  # The project's, which may lie above the command's folder.
    overrides: dict[str, str]


class QueuedFile(Struct, tag="file"):
    text: str  # As it was when the run was submitted.
    more_jobs: list[str]  # Those that were named with `--resume`.
    only: bool
    fail_fast: bool
    use_cache: bool


class Submission(Struct, kw_only=True):
    """The private part, which is removed at the run's end."""

    folder: bytes
    env: list[tuple[bytes, bytes]]
    umask: int
    limits: dict[int, int]
    cpus: set[int]
    niceness: int
    secrets: set[str] = set()  # To mask in what the `notify` command prints.
    notify: str | None = None
    options: EngineOptions = EngineOptions()
    work: QueuedCommand | QueuedFile | None = None

    @classmethod
    def from_here(cls) -> Self:
        os.umask(umask := os.umask(0o077))
        return cls(
            folder=os.getcwdb(),
            env=[(name, value) for name, value in os.environb.items() if name not in _OF_A_JOB],
            umask=umask,
            limits={kind: resource.getrlimit(kind)[0] for kind in (*_LIMITS, *_STRICT_LIMITS)},
            cpus=os.sched_getaffinity(0),
            niceness=os.nice(0),
        )

    def move_in(self) -> None:
        """Give this process the submitter's surroundings. Raises InputError."""
        os.environb.clear()
        os.environb.update(self.env)
        time.tzset()
        os.umask(self.umask)
        with suppress(OSError):  # The cores may have gone.
            os.sched_setaffinity(0, self.cpus)
        with suppress(PermissionError):  # Only root can become less nice.
            os.setpriority(os.PRIO_PROCESS, 0, self.niceness)
        try:
            os.chdir(self.folder)
        except OSError as error:
            raise InputError(f"cannot enter {os.fsdecode(self.folder)}: {error.strerror}") from None
        for kind, soft in self.limits.items():
            _set_limit(kind, soft)


def _set_limit(kind: int, soft: int) -> None:
    hard = resource.getrlimit(kind)[1]
    if hard != resource.RLIM_INFINITY and not 0 <= soft <= hard:
        if flag := _STRICT_LIMITS.get(kind):
            raise InputError(
                f"the background process was started under a lower 'ulimit {flag}'; "
                "submit this again once the queue is empty"
            )
        soft = hard
    resource.setrlimit(kind, (soft, hard))

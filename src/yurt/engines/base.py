"""The interface that every engine offers."""

import math
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path

from yurt.base.errors import Say
from yurt.engines.members import Members
from yurt.machine.open_files import open_files, raise_soft_limit
from yurt.model.resources import Resources
from yurt.model.specs import Job, MemberSpec, WorkerSpec
from yurt.model.starting import EngineOptions, Finding
from yurt.model.states import Outcome
from yurt.model.worker import Ending, Worker
from yurt.policy.capacity.headroom import Allowance

LINGER_SECONDS = 2  # For processes that a job leaves behind, to finish by themselves.


class Running(ABC):
    """A worker whose command has begun."""

    #: When a node had room for it, by the monotonic clock. None where it had room from the start.
    placed_at: float | None = None

    @property
    @abstractmethod
    def elapsed(self) -> float:
        """Seconds since the command began, less any pauses."""

    @abstractmethod
    async def wait(self) -> Ending:
        """Return once nothing is left of the worker and its log is whole."""

    @abstractmethod
    def stop(self, outcome: Outcome, *, at_once: bool = False) -> None:
        """End it with TERM, a grace period and KILL; `at_once` skips to KILL."""

    @abstractmethod
    def pass_on(self, number: int, *, to_group: bool) -> None:
        """Deliver a signal that yurt got, unless the command has had it too.

        `to_group` says that it was sent to yurt's whole process group, as a terminal's are.
        """

    def pause(self, *, to_group: bool) -> bool:
        """yurt got SIGTSTP. False if the command goes on by its own choice, so yurt must too."""
        return True

    def resume(self) -> None:
        return

    def acknowledge(self) -> None:
        """Its ending is stored, so the engine need keep it no longer."""
        return

    def usage(self) -> int | None:
        """The memory that it needs right now."""
        return None

    def held_by_services(self) -> int:
        """The memory that is reserved for them."""
        return 0

    def own_pids(self) -> list[int]:
        """Its processes on this machine, less those of any steps below it."""
        return []

    def cpu_seconds(self) -> float | None:
        """What it has used so far."""
        return None

    def set_oom_score(self, score: int) -> None:
        """Set how readily it is killed when memory runs out, from 0 to 1000."""
        return


class Engine(ABC):
    #: What yurt shares out itself. None where the engine has a scheduler of its own.
    capacity: Resources | None = None
    #: Processes with the same share divide one capacity.
    share: str = ""
    #: Where its workers are to be found again, in words, if they outlive yurt.
    cluster_name: str | None = None
    #: Whether a worker can be let past its reservation.
    elastic: bool = True
    #: Names the cgroup whose one limit this process's `auto` workers share with other processes'.
    limit_group: str | None = None
    #: That group's limit, as it was last decided.
    elastic_limit: int | None = None

    def __init__(self, options: EngineOptions, say: Say) -> None:
        self.options = options
        self.capabilities = options.capabilities
        self._say = say
        self._said: set[str] = set()

    def say_once(self, message: str) -> None:
        if message not in self._said:
            self._said.add(message)
            self._say(message)

    async def connect(self) -> None:
        """Learn what there is to run on, changing nothing."""
        return

    async def open(self, home: Path) -> None:
        """Get ready to start workers. `home` is a folder that lasts as long as this process."""
        return

    def lose_patience(self) -> None:
        """yurt has been told to end, so no outage is to be waited out from now on."""
        return

    async def tidy(self) -> None:
        """Return once nothing is left of the workers whose endings were acknowledged."""
        return

    @abstractmethod
    async def close(self) -> None:
        """Undo `open`."""

    async def disconnect(self) -> None:
        """Undo `connect`."""
        return

    @abstractmethod
    def largest(self, spec: WorkerSpec) -> Resources:
        """The most that such a worker could ever get."""

    @abstractmethod
    def refusal(self, spec: WorkerSpec) -> str | None:
        """Why such a worker can never start, if so. Raises InputError if it is invalid here."""

    def total_memory(self) -> int | None:
        """Of all the machines that it runs workers on."""
        return self.capacity.memory if self.capacity else None

    def member_refusal(self, member: MemberSpec) -> str | None:
        """Why such a worker could be a job, but not a member of a pool."""
        return None

    def most_members(self, spec: WorkerSpec, *, one_per_node: bool) -> int:
        """How many could run at once, with nothing else running. `spec` must not be refused."""
        return 1 if one_per_node else fitting(spec, self.largest(spec))

    def preview(self, worker: Worker) -> object:
        """What the engine would be asked for, as JSON, where that says more than the worker."""
        return None

    async def image_id(self, name: str) -> str | None:
        """What the name stands for in this run, if that is known. Raises StartFailed."""
        return None

    def take_snapshot(self, workspace: Path, jobs: Iterable[Job]) -> None:
        """If jobs get copies of their files, have these ones see the files as they are now."""
        return

    async def changed_input(self, workspace: Path, job: Job, made: Collection[str]) -> str | None:
        """An input that the job would not see as it is now. `made` are outputs, which it would."""
        return None

    @abstractmethod
    async def start(self, worker: Worker, waiting: Say) -> Running:
        """Return once the command has begun, telling `waiting` of what holds it up.

        Raises StartFailed. If cancelled, it leaves nothing behind.
        """

    async def recover(self, worker: Worker, waiting: Say) -> Running | None:
        """Take up a worker that a dead yurt started, or return None if it is gone."""
        return None

    async def has_workers(self, prefix: str) -> bool:
        """Whether a dead yurt has left any whose ids start with `prefix`."""
        return False

    async def discard(self, prefix: str, keep: Collection[str] = ()) -> int:
        """Remove the workers of a dead yurt whose ids start with `prefix`, and count them.

        Those in `keep` stay, and may then be recovered.
        """
        return 0

    @abstractmethod
    def members(self, folder: Path) -> Members:
        """Detached workers. `folder` lasts, and is for what this machine keeps of them."""

    def allowances(self) -> list[Allowance]:
        """What is left of this machine's processes and open files, as far as workers take any."""
        raise_soft_limit()
        return [open_files()]

    def overhead(self) -> int:
        """Inside a job, the memory of that job's processes that are in no worker."""
        return 0

    def available_memory(self) -> int | None:
        """What could be taken now, whoever holds the rest: other programs too."""
        return None

    def limits_together(self, spec: WorkerSpec) -> bool:
        """Whether such a worker, if it is `auto`, goes in the `limit_group`."""
        return False

    def limit_groups(self, limits: Mapping[str, int], leftovers: int, *, may_defer: bool) -> None:
        """Set the limit of each group that can be reached. `may_defer` is about raising one.

        `leftovers` have been taken off already: bytes in a tmpfs that a group may still be charged.
        """
        return

    @abstractmethod
    async def examine(self) -> list[Finding]:
        """What this engine can enforce, and how to fix what it cannot."""


def signal_behind(status: int | None) -> int | None:
    """For a command that ran under a shell, which reports signal N as 128 + N."""
    return status - 128 if status and 128 < status <= 128 + 64 else None


def read_app_code(text: str) -> int | None:
    """The code that a job wrote to $YURT_CODE_FILE: the last, if it wrote several."""
    words = text.split()
    is_code = words and words[-1].isascii() and words[-1].isdigit() and len(words[-1]) < 19
    return int(words[-1]) if is_code else None


def fitting(spec: WorkerSpec, room: Resources) -> int:
    """How many such workers fit."""
    return min(math.floor(round(room.cpu / spec.cpu, 6)), room.memory // (spec.declared or 1))

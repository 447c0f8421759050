"""The optional parts of an engine and of a running worker. `Machine` is in machine/protocols.py."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Protocol

from yurt.machine.protocols import Governed
from yurt.model.jobs import Job
from yurt.model.specs import WorkerSpec
from yurt.model.starting import Finding
from yurt.model.worker import Worker

if TYPE_CHECKING:
    from yurt.engines.members import Members
    from yurt.engines.overview import ClusterOverview
    from yurt.model.pools import MemberSpec


class Processes(Governed, Protocol):
    """A running worker's processes on this machine."""

    def own_pids(self) -> list[int]:
        """The command's processes, less those of any steps below it."""

    def pause(self, *, to_group: bool) -> bool:
        """Act on SIGTSTP. False if the command goes on by its own choice, so yurt must too."""

    def resume(self) -> None: ...


class Connection(Protocol):
    """The way to a cluster, whose workers outlive yurt."""

    @property
    def name(self) -> str:
        """The settings by which the workers can be found again, in words."""

    async def connect(self) -> None:
        """Learn what there is to run on, changing nothing."""

    async def disconnect(self) -> None: ...

    def lose_patience(self) -> None:
        """Wait out no outage from now on, since yurt has been told to end."""

    async def tidy(self) -> None:
        """Return once nothing is left of the workers whose endings were acknowledged."""

    async def has_workers(self, prefix: str) -> bool:
        """Whether a dead yurt has left any whose ids start with `prefix`."""

    async def overview(self) -> ClusterOverview:
        """For `yurt top`: the nodes, who holds them, and who waits."""


class FileCopies(Protocol):
    """The copies of the workspace that jobs run on."""

    def take_snapshot(self, workspace: Path, jobs: Iterable[Job]) -> None:
        """Have these jobs see the files as they are now."""

    async def changed_input(self, workspace: Path, job: Job, made: Collection[str]) -> str | None:
        """An input that the job would not see as it is now. `made` are outputs, which it would."""


class Images(Protocol):
    async def id_of(self, name: str, *, may_pull: bool = True) -> str:
        """What an image's name stands for in this run. Raises StartFailed."""


class Pools(Protocol):
    """Detached workers: the members of pools, and CI agents."""

    def refusal(self, member: MemberSpec) -> str | None:
        """Why a worker that could be a job cannot be a member, if so."""

    def most_members(self, spec: WorkerSpec, *, one_per_node: bool) -> int:
        """How many could run at once, with nothing else running. `spec` must not be refused."""

    def members(self, folder: Path) -> Members:
        """`folder` lasts, and holds what this machine keeps of the members."""


class Warm(Protocol):
    """Workers that stay after a job whose role is a `Call`, to carry out the next."""

    def retire(self, idle_seconds: float = 0.0) -> None:
        """End those that have been idle for so long."""

    async def close(self, grace: float) -> None:
        """End them all, and wait for that. Each has `grace` seconds to end by itself."""


class Diagnostics(Protocol):
    async def examine(self) -> list[Finding]:
        """For `yurt doctor`: what the engine can enforce, and how to fix what it cannot."""

    def preview(self, worker: Worker) -> object:
        """For a dry run: the engine's request as JSON, where that says more than the worker."""

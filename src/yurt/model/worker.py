"""What every engine is given, and what it gives back: a worker, and how it ended."""

import math
from collections.abc import Callable
from pathlib import Path
from typing import Protocol

from msgspec import Struct

from yurt.model.resources import Resources
from yurt.model.specs import ReadOnlyFolder, WorkerSpec
from yurt.model.states import Outcome


class Launcher(Protocol):
    """A process of a build that waits to run a command as its own child."""

    pid: int

    def launch(self, join_files: list[str], ended: Callable[[int | None, bool], None]) -> None:
        """The child joins its cgroups by writing 0 to each file.

        `ended` gets its status, or None if the launcher died first; and whether the status or the
        output tells of a SIGKILL.
        """


class Worker(Struct, frozen=True, kw_only=True):
    """One command, and all that is needed to run it at one size."""

    id: str  # Unique, and enough for the engine to find it again.
    id_prefix: str = ""  # Shared by the workers of one run or pool, to list them together.
    name: str
    project: str
    spec: WorkerSpec
    command: tuple[str, ...]
    env: dict[str, str]
    workspace: Path
    memory: int  # Reserved.
    limit: int  # Above `memory` only for `auto`.
    cpu: float
    log: str | None  # None gives it `streams` instead.
    streams: tuple[int, int, int] = (0, 1, 2)  # Descriptors for its stdin, stdout and stderr.
    descriptors: dict[int, int] = {}  # Others that it inherits, and what to put in their place.
    keys: int | None = None  # It gets a terminal, which goes to its log. What is typed comes here.
    inputs: tuple[str, ...] | None = None
    archive: Path | None = None  # Of the files that it starts with, in place of the workspace's.
    archive_prefix: str = ""  # The folder in it where it starts.
    rotates_log: bool = False
    timeout: float | None = None  # The scheduler enforces it, once the command has begun.
    outputs: tuple[str, ...] = ()
    #: An engine that runs it on a copy of the workspace stores here all that it changed there.
    changes: Path | None = None
    needed_outputs: tuple[str, ...] = ()  # Of the jobs before it.
    follows_failure: bool = False  # It is meant to, so it also needs what failed jobs left.
    peers: str | None = None  # For $YURT_PEERS_FILE. Such a worker shares its node's network.
    mounts: tuple[Path, ...] = ()  # Folders that it must see, even from inside an image.
    is_job: bool = False  # An attempt of a job, as opposed to a member or an agent.
    is_build_tool: bool = False  # It is measured, less its steps, and has no limit.
    launcher: Launcher | None = None  # Of a build's step.
    services: dict[str, "Worker"] = {}  # For those of its spec. With no command, an entry point.
    entry_point_args: tuple[str, ...] = ()
    published: dict[int, int] | None = None  # It has its own network: ports outside and inside.
    folders: dict[str, ReadOnlyFolder] = {}  # By the variable that tells it where each is.
    uses_node_network: bool = False  # Even in an image.

    @property
    def shares_network(self) -> bool:
        return self.uses_node_network or self.peers is not None or bool(self.services)

    @property
    def with_services(self) -> Resources:
        """What must be free for it to start."""
        cpu = sum(each.reserved_cpu for each in self.spec.services.values())
        memory = sum(each.memory for each in self.services.values())
        return Resources.of(self.cpu + cpu, self.memory + memory)

    @property
    def elastic(self) -> bool:
        return self.spec.memory is None

    @property
    def share(self) -> str:
        """The value of $YURT_SHARE."""
        return f"{self.id} {math.ceil(self.cpu)} {self.limit}"

    @property
    def exclusion_key(self) -> str | None:
        return self.spec.exclusion_key(self.project)


class Ending(Struct, kw_only=True):
    """How a worker ended. What the engine could not measure is None."""

    outcome: Outcome
    exit_code: int | None = None
    signal: int | None = None
    app_code: int | None = None
    peak_bytes: int | None = None
    mapped_bytes: int | None = None
    refault_bytes: int | None = None
    tmpfs_bytes: int | None = None
    heap_runtime: str | None = None
    left_behind: list[str] | None = None
    cpu_seconds: float | None = None
    seconds: float | None = None
    node: str | None = None
    image_digest: str | None = None
    detail: str | None = None
    limit_bytes: int | None = None  # If it had another than was asked for.
    services: dict[str, "Ending"] = {}
    failed_service: str | None = None

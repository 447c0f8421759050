"""What every engine is given, and what it gives back: a worker, and how it ended."""

import math
from collections.abc import Callable, Sequence
from enum import StrEnum, auto
from pathlib import Path
from socket import socket
from typing import Protocol

from msgspec import Struct
from msgspec.structs import replace

from yurt.model.resources import Resources
from yurt.model.results import MemoryHold, Resize
from yurt.model.specs import ReadOnlyFolder, WorkerSpec
from yurt.model.states import Outcome

VISIBLE_CARDS = "CUDA_VISIBLE_DEVICES"


class Launcher(Protocol):
    """A process of a build that waits to run a command as its own child."""

    pid: int

    def launch(self, join_files: list[str], ended: Callable[[int | None, bool], None]) -> None:
        """The child joins its cgroups by writing 0 to each file.

        `ended` gets its status, or None if the launcher died first; and whether the status or the
        output tells of a SIGKILL.
        """


class Log(Struct, frozen=True, tag=True):
    """No input, and both outputs to a file."""

    path: str
    rotates: bool = False


class Terminal(Struct, frozen=True, tag=True):
    """A terminal of the worker's own, whose output goes to a file."""

    path: str
    keys: int  # The descriptor on which typed keys arrive.


class Inherit(Struct, frozen=True, tag=True):
    """Descriptors of yurt's, which by default are those that yurt was given."""

    streams: tuple[int, int, int] = (0, 1, 2)
    descriptors: dict[int, int] = {}  # Further numbers, and what to put in their place.


class EngineLog(Struct, frozen=True, tag=True):
    """No input, and output that the engine keeps: a member's log, or a service's last line."""


Io = Log | Terminal | Inherit | EngineLog


class Archive(Struct, frozen=True):
    path: Path
    prefix: str = ""  # The folder in the archive where the command starts.


class Files(Struct, frozen=True, kw_only=True):
    """What a worker reads and makes, for where it does not see the workspace itself."""

    inputs: tuple[str, ...] | None = None
    archive: Archive | None = None  # Takes the place of the workspace's files.
    outputs: tuple[str, ...] = ()
    excluded_inputs: tuple[str, ...] = ()
    excluded_outputs: tuple[str, ...] = ()
    needed_outputs: tuple[str, ...] = ()  # Outputs of the jobs before this one.
    excluded_needed: tuple[str, ...] = ()  # What those jobs leave out of their outputs.
    changes: Path | None = None  # Where to store all that it changed in a copy of the workspace.
    mounts: tuple[Path, ...] = ()  # Folders that it must see, even from inside an image.
    folders: dict[str, ReadOnlyFolder] = {}  # Keyed by the variable that tells where each is.


class NodeNetwork(Struct, frozen=True, tag=True):
    """The network of its node, even in an image."""

    peers: str | None = None  # The text of $YURT_PEERS_FILE.


class OwnNetwork(Struct, frozen=True, tag=True):
    """A container's private network."""

    published: dict[int, int]  # Each port outside, and the port inside that it leads to.
    aliases: tuple[str, ...] = ()  # Further names for its loopback.


class JoinedNetwork(Struct, frozen=True, tag=True):
    """The private network of another worker's container."""

    worker_id: str


class Role(StrEnum):
    JOB = auto()  # An attempt of a job.
    SERVICE = auto()
    MEMBER = auto()  # A pool's member, or a CI agent.
    BUILD_TOOL = auto()  # Has no limit, and is measured without its steps.


class BuildStep(Struct, frozen=True, tag=True):
    """The role of a job whose command a process of the build starts."""

    launcher: Launcher


class Adopted(Struct, frozen=True, tag=True):
    """The role of a job whose command a build has started already."""

    pids: list[int]  # One program, or a pipeline, whose later programs are added as they start.


class Call(Struct, frozen=True, tag=True):
    """The role of a job that a warm worker carries out. Its command starts such a worker."""

    function: str
    #: Gets the number of the worker that waits for the job, and the socket to one that is new.
    hand_over: Callable[[int, socket | None], None]
    retired: Callable[[int], None]  # Gets the number of a worker that is to end.


class GrowthTerms(Struct, frozen=True, kw_only=True):
    """On what terms a running worker gets more memory, and is held while there is none."""

    grant: str  # Its name in the ledger. A service has its job's.
    cap: int
    service: str | None = None
    is_guess: bool = False  # No earlier run stands behind its size.
    may_run_again: bool = True
    is_adopted: bool = False  # It ran before it was admitted, and has been granted nothing.
    since: float | None = None  # Its place in line, where that is not its admission.


class Worker(Struct, frozen=True, kw_only=True):
    """One command, and all that is needed to run it at one size."""

    id: str  # Unique, and enough for the engine to find it again.
    id_prefix: str = ""  # Shared by the workers of one run or pool, to list them together.
    name: str
    project: str
    role: Role | BuildStep | Adopted | Call
    spec: WorkerSpec
    command: tuple[str, ...]  # Empty for a service that runs its image's entry point.
    env: dict[str, str]
    inherits_env: bool = True  # If not, it gets only those in `model/environment.py`.
    workspace: Path
    memory: int  # The reservation.
    limit: int  # Above `memory` only for `auto`.
    growth: GrowthTerms | None = None
    cpu: float
    cards: tuple[str, ...] = ()  # The graphics cards that it was given on this machine.
    timeout: float | None = None  # The scheduler enforces it, once the command has begun.
    io: Io = Inherit()
    files: Files = Files()
    network: NodeNetwork | OwnNetwork | JoinedNetwork | None = None  # Or the engine's choice.
    services: dict[str, "Worker"] = {}
    entry_point_args: tuple[str, ...] = ()

    def with_files(self, **changes: object) -> "Worker":
        return replace(self, files=replace(self.files, **changes))

    def with_cards(self, cards: Sequence[str]) -> "Worker":
        if not cards:
            return self
        env = self.env | {VISIBLE_CARDS: ",".join(cards)}
        return replace(self, cards=tuple(cards), env=env)

    @property
    def is_job(self) -> bool:
        return self.role not in (Role.MEMBER, Role.SERVICE)

    @property
    def log(self) -> str | None:
        return self.io.path if isinstance(self.io, Log | Terminal) else None

    @property
    def peers(self) -> str | None:
        return self.network.peers if isinstance(self.network, NodeNetwork) else None

    @property
    def has_input(self) -> bool:
        return isinstance(self.io, Inherit | Terminal)

    @property
    def shares_network(self) -> bool:
        return isinstance(self.network, NodeNetwork) or bool(self.services)

    @property
    def with_services(self) -> Resources:
        """What must be free for it to start."""
        cpu = sum(service.reserved_cpu for service in self.spec.services.values())
        memory = sum(service.memory for service in self.services.values())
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
    limit_bytes: int | None = None  # Set if the worker had another limit than was asked for.
    growth: list[Resize] = []
    holds: list[MemoryHold] = []
    services: dict[str, "Ending"] = {}
    failed_service: str | None = None

    @property
    def grown_to(self) -> int | None:
        return self.growth[-1].to_bytes if self.growth else None

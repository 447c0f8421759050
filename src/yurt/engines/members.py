"""The interface for detached workers, which outlive the yurt that started them."""

import hashlib
import math
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Collection, Sequence
from pathlib import Path

from msgspec import Struct

from yurt.base.units import format_size
from yurt.engines.checks import member_probes, with_probes
from yurt.engines.loads import Load, LoadMeter
from yurt.engines.pool_storage import MemberLogs, RosterStore
from yurt.model.ids import MemberId
from yurt.model.observations import Host, Observation, Stage
from yurt.model.pools import MemberSpec
from yurt.model.resources import Resources
from yurt.model.specs import Check, WorkerSpec
from yurt.model.states import Outcome
from yurt.model.worker import Ending, Worker

Condition = Callable[[], Awaitable[bool]]


class Member(Struct, frozen=True, kw_only=True):
    """One generation of one index."""

    id: MemberId
    worker: Worker
    node: str | None = None  # By default the engine chooses.
    preferred_node: str | None = None  # The engine's first choice, if that has room.
    ports: dict[str, int] = {}
    checks: dict[str, Check] = {}  # Keyed by READY and LIVE.
    service: str | None = None
    secrets: dict[str, str] = {}  # Variables that are never stored.
    is_disposable: bool = False  # Starts in a folder with only its inputs, and keeps no data.

    @property
    def probed_command(self) -> tuple[str, ...]:
        return with_probes(self.worker.command, member_probes(self.checks))


class Reservation(Struct, frozen=True):
    """An account in the machine's ledger, which lasts while some process holds `locks`."""

    home: Path
    locks: list[int]
    elastic_limit: int | None = None  # For the limit group, if the worker is `auto`.
    cards: tuple[str, ...] = ()


class Members(ABC):
    def __init__(self, folder: Path, scope: str, rosters: RosterStore, logs: MemberLogs) -> None:
        self.folder, self.rosters, self.logs = folder, rosters, logs
        #: Tells apart places whose members cannot see each other.
        self.scope = scope
        #: For the members whose load has been asked for. `observe` feeds them.
        self._meters: dict[str, LoadMeter] = {}

    @abstractmethod
    def runs_on_a_copy(self, spec: MemberSpec) -> bool:
        """Whether such a member gets deployed files, rather than the workspace itself."""

    # Observing

    @abstractmethod
    async def hosts(self, spec: WorkerSpec) -> list[Host]:
        """Every node that is up."""

    @abstractmethod
    async def observe(self, id_prefix: str, members: dict[str, Member]) -> dict[str, Observation]:
        """Every worker whose id has that prefix, whether or not it is among `members`."""

    async def load_of(self, worker_id: str) -> Load | str:
        """A member's mean use since the last call, or why that is not known."""
        return self._meters.setdefault(worker_id, LoadMeter()).read()

    def _drop_meters(self, id_prefix: str, seen: dict[str, Observation]) -> None:
        """Forget the load of members that were not seen running, so that none reads stale."""
        for worker_id in [name for name in self._meters if name.startswith(f"{id_prefix}-")]:
            if worker_id not in seen or seen[worker_id].stage is not Stage.RUNNING:
                del self._meters[worker_id]

    async def answers(self, worker_id: str) -> bool:
        """Whether a member that was just seen running still does, by asking its node."""
        return True

    def port_is_free(self, port: int) -> bool:
        return True

    # Acting. Each of these may be done twice.

    @abstractmethod
    async def prepare(self, member: Member) -> None:
        """Find the member a node, where it waits."""

    @abstractmethod
    async def launch(self, member: Member, reservation: Reservation | None) -> None: ...

    @abstractmethod
    async def publish(self, id_prefix: str, peers: str, outdated: Collection[str]) -> None:
        """Replace the peers file of these members, whole."""

    @abstractmethod
    async def warn(self, worker_id: str) -> None:
        """Make a member's $YURT_DRAIN_FILE."""

    @abstractmethod
    async def stop(self, worker_id: str, only_if: Condition | None = None) -> None:
        """Ask a member to end, without waiting. `only_if` is awaited as late as possible."""

    @abstractmethod
    async def remove(self, worker_id: str, secrets: Collection[str]) -> None:
        """Forget a member that has ended. Its output stays in its log, with `secrets` masked."""

    @abstractmethod
    async def wipe(self, id_prefix: str, homes: Sequence[Member]) -> list[str]:
        """Delete the pool's data, on the nodes of `homes`. Return a line for what has to stay."""


def digest(peers: str) -> str:
    return hashlib.blake2b(peers.encode(), digest_size=8).hexdigest()


def fitting(spec: WorkerSpec, room: Resources) -> int:
    """How many such workers fit."""
    return min(math.floor(round(room.cpu / spec.cpu, 6)), room.memory // (spec.declared or 1))


def ended(ending: Ending, limit: int | None) -> Observation:
    is_oom, limit = ending.outcome is Outcome.OOM, ending.grown_to or limit
    if name := ending.failed_service:
        note = f"lost its service {name}" + (" for lack of memory" if is_oom else "")
    elif ending.outcome in (Outcome.OK, Outcome.EXIT):
        note = f"exited with status {ending.exit_code}"
    elif is_oom:
        note = "ran out of memory" + (f" at {format_size(limit)}" if limit else "")
    else:
        note = {Outcome.START_FAILED: "could not start"}.get(ending.outcome, ending.outcome.value)
    detail = f" ({ending.detail})" if ending.detail else ""
    return Observation(
        stage=Stage.ENDED,
        outcome=ending.outcome,
        peak=ending.peak_bytes,
        grown_to=ending.grown_to,
        services_grown_to={name: service.grown_to for name, service in ending.services.items()},
        note=note + detail,
        failed_service=ending.failed_service,
        service_peaks={name: service.peak_bytes for name, service in ending.services.items()},
    )

"""The interface for detached workers, which outlive the yurt that started them."""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Collection, Sequence
from contextlib import asynccontextmanager, suppress
from pathlib import Path

from msgspec import Struct

from yurt.base.units import format_size
from yurt.model.ids import MemberId
from yurt.model.observations import Host, Observation, Stage
from yurt.model.specs import Check, MemberSpec, WorkerSpec
from yurt.model.states import Outcome
from yurt.model.worker import Ending, Worker

_USAGE = "usage"


class Member(Struct, frozen=True, kw_only=True):
    """One generation of one index."""

    id: MemberId
    worker: Worker
    node: str | None = None  # None leaves the choice to the engine.
    ports: dict[str, int] = {}
    checks: dict[str, Check] = {}  # Its `ready` and `live`.
    service: str | None = None
    secrets: dict[str, str] = {}  # Variables that are never stored.
    is_disposable: bool = False  # It starts in a folder with only its inputs, and keeps no data.


class Reservation(Struct, frozen=True):
    """An account in the machine's ledger, which lasts while some process holds `lock`."""

    home: Path
    lock: int
    elastic_limit: int | None = None  # For the limit group, if the worker is `auto`.


class Load(Struct, frozen=True):
    cores: float
    memory: int | None


class Members(ABC):
    #: Tells apart places whose members cannot see each other.
    scope = ""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    # Rosters, kept where every process that can reach the members finds them.

    @abstractmethod
    async def load(self, key: str) -> tuple[bytes | None, int]:
        """A roster and its version."""

    @abstractmethod
    async def save(self, key: str, roster: bytes, version: int) -> bool:
        """False if another process has saved it since that version."""

    @abstractmethod
    async def keys(self) -> list[str]: ...

    @asynccontextmanager
    async def exclusive(self, key: str) -> AsyncIterator[None]:
        """Locks a roster, for an engine whose `save` cannot compare versions."""
        yield

    # Deployed files. An archive is named by its digest, in a folder that is named by its roster.

    @abstractmethod
    def runs_on_a_copy(self, spec: MemberSpec) -> bool:
        """Or else in the workspace itself."""

    async def share_archive(self, archive: Path) -> str | None:
        """Keep it where other machines find it. Gives why that cannot be done."""
        return None

    async def fetch_archive(self, archive: Path, holders: Sequence[str]) -> None:
        """Bring it to this machine if that can be done, perhaps from one of these members."""
        return

    async def drop_archive(self, archive: Path) -> None:
        archive.unlink(missing_ok=True)

    # Observing

    @abstractmethod
    async def hosts(self, spec: WorkerSpec) -> list[Host]:
        """Every node that is up."""

    @abstractmethod
    async def observe(self, id_prefix: str, members: dict[str, Member]) -> dict[str, Observation]:
        """Every worker whose id has that prefix, whether or not it is among `members`."""

    @abstractmethod
    async def load_of(self, worker_id: str) -> Load | str:
        """What a member that has been observed uses now, or why that is not known."""

    def port_is_free(self, port: int) -> bool:
        return True

    def log_file(self, id_prefix: str, index: int) -> Path:
        """What this machine has of an index's output, over all its generations."""
        return self.folder / id_prefix / "logs" / f"{index}.log"

    async def log_span(self, worker_id: str) -> range:
        """The positions in a live member's output that `fetch_log` can still give."""
        return range(0)

    async def fetch_log(self, worker_id: str, start: int, secrets: Collection[str]) -> bytes:
        """Output of a live member that is not in `log_file` yet, with `secrets` masked.

        A negative `start` counts from the end.
        """
        return b""

    # Acting. Each of these may be done twice.

    @abstractmethod
    async def prepare(self, member: Member) -> None:
        """Find it a node, where it waits."""

    @abstractmethod
    async def launch(self, member: Member, reservation: Reservation | None) -> None: ...

    @abstractmethod
    async def publish(self, id_prefix: str, peers: str, outdated: Collection[str]) -> None:
        """Replace the peers file of these members, whole."""

    @abstractmethod
    async def warn(self, worker_id: str, *, is_due: bool) -> None:
        """Make its $YURT_DRAIN_FILE, or remove it."""

    @abstractmethod
    async def stop(self, worker_id: str) -> None:
        """Ask it to end, without waiting."""

    @abstractmethod
    async def remove(self, worker_id: str, secrets: Collection[str]) -> None:
        """Forget one that has ended. Its output stays in `log_file`, with `secrets` masked."""

    @abstractmethod
    async def wipe(self, id_prefix: str, homes: Sequence[Member]) -> list[str]:
        """Delete the pool's data, on the nodes of `homes`. Gives a line for what has to stay."""


def write_usage(home: Path, used: int, limit_group: str | None) -> None:
    """How a member's supervisor, which does not open the store, tells the ledger of its growth."""
    (draft := home / f"{_USAGE}.new").write_text(f"{used} {limit_group or ''}")
    draft.replace(home / _USAGE)


def read_usage(home: str) -> tuple[int, str | None]:
    with suppress(OSError, ValueError), open(f"{home}/{_USAGE}") as file:
        used, _, group = file.read().partition(" ")
        return int(used), group or None
    return 0, None


def digest(peers: str) -> str:
    return hashlib.blake2b(peers.encode(), digest_size=8).hexdigest()


def ended(ending: Ending, limit: int | None) -> Observation:
    if name := ending.failed_service:
        note = f"lost its service {name}" + (
            " for lack of memory" * (ending.outcome is Outcome.OOM)
        )
    elif ending.outcome in (Outcome.OK, Outcome.EXIT):
        note = f"exited with status {ending.exit_code}"
    elif ending.outcome is Outcome.OOM:
        note = "ran out of memory" + (f" at {format_size(limit)}" if limit else "")
    else:
        note = {Outcome.START_FAILED: "could not start"}.get(ending.outcome, ending.outcome.value)
    detail = f" ({ending.detail})" if ending.detail else ""
    return Observation(
        stage=Stage.ENDED,
        outcome=ending.outcome,
        peak=ending.peak_bytes,
        note=note + detail,
        failed_service=ending.failed_service,
        service_peaks={name: each.peak_bytes for name, each in ending.services.items()},
    )

"""What an engine stores for pools: their rosters and deployed files, and their members' logs."""

from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Collection, Sequence
from contextlib import asynccontextmanager
from pathlib import Path


class RosterStore(ABC):
    """Keeps rosters where every process that can reach the members finds them.

    An archive of deployed files is named by its digest, in a folder that is named by its roster.
    """

    @abstractmethod
    async def load(self, key: str) -> tuple[bytes | None, int]:
        """A roster and its version."""

    @abstractmethod
    async def save(self, key: str, roster: bytes, version: int) -> bool:
        """Return False if another process has saved the roster since that version."""

    @abstractmethod
    async def keys(self) -> list[str]: ...

    @asynccontextmanager
    async def exclusive(self, key: str) -> AsyncIterator[None]:
        """Lock a roster, for a store whose `save` cannot compare versions."""
        yield

    async def share_archive(self, archive: Path) -> str | None:
        """Keep an archive where other machines find it, or return why that cannot be done."""
        return None

    async def fetch_archive(self, archive: Path, holders: Sequence[str]) -> None:
        """Try to bring an archive to this machine, perhaps from one of these members."""
        return

    async def drop_archive(self, archive: Path) -> None:
        archive.unlink(missing_ok=True)


class MemberLogs:
    """The logs on this machine. An engine whose members run elsewhere also fetches the rest."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def file(self, id_prefix: str, index: int) -> Path:
        """What this machine has of an index's output, over all its generations."""
        return self._folder / id_prefix / "logs" / f"{index}.log"

    async def span(self, worker_id: str) -> range:
        """The positions in a live member's output that `fetch` can still give."""
        return range(0)

    async def fetch(self, worker_id: str, start: int, secrets: Collection[str]) -> bytes:
        """Output of a live member that is not in `file` yet, with `secrets` masked.

        A negative `start` counts from the end.
        """
        return b""

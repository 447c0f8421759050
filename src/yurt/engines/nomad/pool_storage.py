"""Rosters and deployed files in Nomad's variables, and the logs of members on their nodes."""

import os
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from pathlib import Path

from yurt.engines.masking import masker_of
from yurt.engines.nomad import pool_archives as archives
from yurt.engines.nomad.pool_archives import ROSTERS
from yurt.engines.nomad.task import evidence
from yurt.engines.nomad.task.task import Task
from yurt.engines.pool_storage import MemberLogs, RosterStore
from yurt.net.failures import Unreachable
from yurt.net.nomad.api import Api, NomadError
from yurt.net.nomad.variables import Variables

_MOST_FETCHED_BYTES = 8 << 20


class RosterVariables(RosterStore):
    def __init__(self, api: Api, task_of: Callable[[str], Task]) -> None:
        self._variables, self._task_of = Variables(api), task_of

    async def load(self, key: str) -> tuple[bytes | None, int]:
        return await self._variables.get_blob(ROSTERS + key)

    async def save(self, key: str, roster: bytes, version: int) -> bool:
        return await self._variables.put_blob(ROSTERS + key, roster, version)

    async def keys(self) -> list[str]:
        keys = (path.removeprefix(ROSTERS) for path in await self._variables.paths(ROSTERS))
        return [key for key in keys if "/" not in key]

    async def share_archive(self, archive: Path) -> str | None:
        return await archives.share(self._variables, archive)

    async def fetch_archive(self, archive: Path, holders: Sequence[str]) -> None:
        placed = (task for task in map(self._task_of, holders) if task.allocation)
        await archives.fetch(self._variables, archive, placed)

    async def drop_archive(self, archive: Path) -> None:
        await super().drop_archive(archive)
        await self._variables.delete_parts(archives.variables_of(archive))


class NodeLogs(MemberLogs):
    def __init__(self, folder: Path, task_of: Callable[[str], Task]) -> None:
        super().__init__(folder)
        self._task_of = task_of

    async def span(self, worker_id: str) -> range:
        parts = await self._parts(self._task_of(worker_id))
        return _whole(parts) if parts else range(0)

    async def _parts(self, task: Task) -> dict[str, range]:
        """The wrapper names the older file by the position at which it ends."""
        await task.refresh()
        parts, start = {}, 0
        if task.allocation and task.allocation["ClientStatus"] != "lost":
            with suppress(Unreachable, NomadError, KeyError):
                files = await task.files()
                ends = (int(name.removeprefix("log-")) for name in files if name.startswith("log-"))
                if start := max(ends, default=0):
                    older = f"log-{start}"
                    parts[older] = range(start - files[older]["Size"], start)
                parts["log"] = range(start, start + files["log"]["Size"])
        return parts

    async def fetch(self, worker_id: str, start: int, secrets: Collection[str]) -> bytes:
        task, data = self._task_of(worker_id), bytearray()
        if not (parts := await self._parts(task)):
            return b""
        first, size = _whole(parts).start, _whole(parts).stop
        start = max(first, size + start if start < 0 else start)
        # A secret may lie across `start`, so the bytes before it are read and masked too.
        overlap = max((len(os.fsencode(secret)) for secret in secrets), default=0)
        overlap, end = min(overlap, start - first), min(size, start + _MOST_FETCHED_BYTES)
        is_whole = False
        with suppress(Unreachable, NomadError):
            for name, part in parts.items():
                low, high = max(start - overlap, part.start), min(end, part.stop)
                await task.copy(name, low - part.start, high - part.start, data.extend)
            is_whole = end == size and evidence.is_over(task.allocation)
        log = bytes(data)
        if masker := masker_of(secrets):
            # What may be the start of a secret is left for the next call, if more can follow.
            log = masker.mask(log) if is_whole else masker.feed(log)
        return log[overlap:]


def _whole(parts: dict[str, range]) -> range:
    return range(min(p.start for p in parts.values()), max(p.stop for p in parts.values()))

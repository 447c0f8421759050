"""What the servers share through Nomad Variables: policies, and each group's latest event."""

import asyncio
import hashlib
from typing import Generic, TypeVar

import msgspec

from yurt.net.nomad.variables import Variables
from yurt.scaling.groups.leadership import NotLeader

T = TypeVar("T")


class SharedRecords(Generic[T]):
    """The leader's copy of one kind of record. A write fails if another has come first."""

    def __init__(self, variables: Variables, prefix: str, kind: type[T]) -> None:
        self.values: dict[str, T] = {}
        self._variables, self._prefix = variables, prefix
        self._decoder = msgspec.json.Decoder(kind)
        self._versions: dict[str, int] = {}

    async def load(self) -> None:
        paths = await self._variables.paths(self._prefix)
        self.values.clear()
        self._versions.clear()
        await asyncio.gather(*map(self._fetch, paths))

    async def _fetch(self, path: str) -> bool:
        items, self._versions[path] = await self._variables.get(path)
        if items:
            self.values[items["key"]] = self._decoder.decode(items["json"])
        return bool(items)

    async def put(self, key: str, value: T | None) -> None:
        """Write a record, or delete it if the value is empty."""
        path = self._prefix + hashlib.blake2b(key.encode(), digest_size=12).hexdigest()
        items = {"key": key, "json": msgspec.json.encode(value).decode()} if value else {}
        try:
            is_written = await self._variables.put(path, items, self._versions.get(path, 0))
        finally:
            # Read back even after a failure, which may have come after the write.
            if not await self._fetch(path):
                self.values.pop(key, None)
        if not is_written:
            raise NotLeader

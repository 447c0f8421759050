"""Which of several servers acts, and the records that it hands on to the next leader.

The leader keeps rewriting one Nomad variable, each time only if nobody else has. A standby takes
over once it has seen the variable stay the same for long enough. No two clocks are compared.
"""

import asyncio
import hashlib
import logging
import os
from collections.abc import Awaitable, Callable
from typing import Generic, TypeVar

import msgspec

from yurt.base.clock import uptime
from yurt.base.errors import Say, YurtError
from yurt.net.nomad.variables import Variables

RENEW_SECONDS = 2.0
VALID_SECONDS = 8.0  # How long a leader trusts a renewal.
TAKE_OVER_SECONDS = 12.0  # How long a standby waits, which must be longer.
_log = logging.getLogger(__name__)
T = TypeVar("T")


class NotLeader(YurtError):
    def __init__(self) -> None:
        super().__init__("this server is not the leader")


class Leadership:
    _ELECTED = "this server is the leader"

    def __init__(
        self,
        variables: Variables,
        path: str,
        address: str,
        place: str,
        on_election: Callable[[], Awaitable[None]],
        say: Say,
    ) -> None:
        """A server that is restarted in the same `place` need not wait for its old self."""
        self.leader_address: str | None = None
        self._variables, self._path = variables, path
        self._record = {"address": address, "place": place, "process": os.urandom(8).hex()}
        self._on_election, self._say = on_election, say
        self._writing = asyncio.Lock()
        self._is_first_look = True
        self._has_loaded = False
        self._valid_until = 0.0
        self._unchanged_since = (-1, 0.0)

    @property
    def is_leader(self) -> bool:
        return self._has_loaded and uptime() < self._valid_until

    async def step(self) -> float:
        if await self._campaign() and not self._has_loaded:
            await self._on_election()
            self._has_loaded = True
            self._say(self._ELECTED)
        return RENEW_SECONDS

    async def confirm(self) -> None:
        """Raise NotLeader unless Nomad agrees, just now, that this server leads."""
        is_fresh = self._valid_until - uptime() > VALID_SECONDS - 1
        if not (self._has_loaded and (is_fresh or await self._campaign()) and self.is_leader):
            raise NotLeader

    async def resign(self) -> None:
        items, version = await self._variables.get(self._path)
        if items.get("process") == self._record["process"]:
            await self._variables.put(self._path, {}, version)

    async def _read(self, asked: float) -> tuple[dict[str, str], int, bool]:
        """The leader's record, its version, and whether the lead is free."""
        items, version = await self._variables.get(self._path)
        if version != self._unchanged_since[0]:
            self._unchanged_since = version, uptime()
        return items, version, not items or asked - self._unchanged_since[1] > TAKE_OVER_SECONDS

    async def _campaign(self) -> bool:
        async with self._writing:
            asked = uptime()
            items, version, is_free = await self._read(asked)
            is_ours = items.get("process") == self._record["process"]
            if not is_ours:
                if self._has_loaded:
                    self._say("another server has become the leader")
                self._has_loaded = False
            is_old_self = self._is_first_look and items.get("place") == self._record["place"]
            self._is_first_look = False
            self.leader_address = items.get("address")
            record = self._record | {"renewal": os.urandom(4).hex()}
            may_lead = is_ours or is_free or is_old_self
            leads = may_lead and await self._variables.put(self._path, record, version)
            if leads:
                self._valid_until, self.leader_address = asked + VALID_SECONDS, record["address"]
            _log.debug("the leader is %s", "this server" if leads else self.leader_address)
            return leads


class DryRunLeadership(Leadership):
    """A dry run must not take the lead from servers that act.

    This one writes nothing, and answers requests only while there is no leader to send them to.
    """

    _ELECTED = "there is no leader, so this dry run answers requests until there is one"

    async def resign(self) -> None:
        return

    async def _campaign(self) -> bool:
        asked = uptime()
        items, _, is_free = await self._read(asked)
        if not is_free:
            self._has_loaded, self.leader_address = False, items.get("address")
            return False
        self._valid_until, self.leader_address = asked + VALID_SECONDS, self._record["address"]
        return True


class SharedRecords(Generic[T]):
    """The leader's copy of policies, or of latest events. A write fails if another came first."""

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

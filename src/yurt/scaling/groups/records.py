"""What the servers share through Nomad Variables: policies, and each group's latest event."""

import asyncio
import hashlib
import time
import uuid
from typing import Any, Literal

import msgspec
from msgspec import Struct

from yurt.model.scaling import ScalingPolicy
from yurt.net.nomad.variables import Variables
from yurt.policy.scaling.decide import Decision
from yurt.scaling.groups.leadership import NotLeader


class Details(Struct, frozen=True, rename="pascal"):
    count: int
    direction: Literal["in", "out"]


class Event(Struct, frozen=True, kw_only=True, rename="pascal"):
    """In Sherpa's shape."""

    id: str = msgspec.field(name="ID")
    eval_id: str = msgspec.field(name="EvalID", default="")
    source: Literal["API", "InternalAutoscaler"]
    time: int  # Nanoseconds.
    status: Literal["Completed", "Failed"]
    details: Details
    meta: dict[str, str] = {}


class Scaling(Struct, frozen=True, kw_only=True):
    """An event, and the details that Sherpa's format lacks."""

    group: str  # JOB:GROUP, or a pool's name.
    before: int
    after: int
    reason: str
    event: Event


def new_scaling(
    group: str, before: int, after: int, reason: str, meta: dict[str, str], *, by_hand: bool = False
) -> Scaling:
    event = Event(
        id=str(uuid.uuid4()),
        source="API" if by_hand else "InternalAutoscaler",
        time=time.time_ns(),
        status="Completed",
        details=Details(abs(after - before), "out" if after > before else "in"),
        meta=meta,
    )
    return Scaling(group=group, before=before, after=after, reason=reason, event=event)


def decided_scaling(group: str, decision: Decision) -> Scaling:
    return new_scaling(group, decision.count, decision.desired, decision.reason, _meta_of(decision))


def _meta_of(decision: Decision) -> dict[str, str]:
    """The signals that called for the change, under Sherpa's names."""
    meta: dict[str, str] = {}
    for vote in decision.votes:
        agrees = (
            vote.count is not None
            and (vote.count - decision.count) * (decision.desired - decision.count) > 0
        )
        if agrees and vote.value is not None:
            name = f"nomad-{vote.signal}" if vote.signal in ("cpu", "memory") else vote.signal
            meta |= {
                f"{name}-value": f"{vote.value:.2f}",
                f"{name}-threshold": f"{vote.threshold:.2f}",
            }
    return meta


class Shared:
    """The leader's copy of one kind of record. A write fails if another has come first."""

    def __init__(self, variables: Variables, prefix: str, kind: Any) -> None:
        self.values: dict[str, Any] = {}
        self._variables, self._prefix = variables, prefix
        self._decoder = msgspec.json.Decoder(kind)
        self._versions: dict[str, int] = {}

    async def load(self) -> None:
        paths = await self._variables.paths(self._prefix)
        self.values, self._versions = {}, {}
        await asyncio.gather(*map(self._fetch, paths))

    async def _fetch(self, path: str) -> bool:
        items, self._versions[path] = await self._variables.get(path)
        if items:
            self.values[items["key"]] = self._decoder.decode(items["json"])
        return bool(items)

    async def put(self, key: str, value: Any) -> None:
        """None deletes."""
        path = self._prefix + hashlib.blake2b(key.encode(), digest_size=12).hexdigest()
        items = {"key": key, "json": msgspec.json.encode(value).decode()} if value else {}
        try:
            is_written = await self._variables.put(path, items, self._versions.get(path, 0))
        finally:
            # Also after a failure, which may have come after the write.
            if not await self._fetch(path):
                self.values.pop(key, None)
        if not is_written:
            raise NotLeader


def shared_policies(variables: Variables, root: str) -> Shared:
    return Shared(variables, f"{root}/policies/", dict[str, ScalingPolicy])


def shared_events(variables: Variables, root: str) -> Shared:
    return Shared(variables, f"{root}/events/", Scaling)

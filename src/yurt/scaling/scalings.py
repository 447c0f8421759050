"""The record of one change of count, of a pool or of a Nomad group."""

import time
import uuid
from typing import Literal

from msgspec import Struct, field

from yurt.model.reasons.members import PoolReason, PoolWhy
from yurt.policy.scaling.decide import ScalingDecision


class Details(Struct, frozen=True, rename="pascal"):
    count: int
    direction: Literal["in", "out"]


class SherpaEvent(Struct, frozen=True, kw_only=True, rename="pascal"):
    """A scaling in Sherpa's shape, which the server's own API gives too."""

    id: str = field(name="ID")
    eval_id: str = field(name="EvalID", default="")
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
    reason_kind: PoolWhy = PoolWhy.UNKNOWN
    event: SherpaEvent

    @property
    def time(self) -> float:
        return self.event.time / 1e9


def new_scaling(
    group: str, before: int, after: int, why: PoolReason, meta: dict[str, str]
) -> Scaling:
    event = SherpaEvent(
        id=str(uuid.uuid4()),
        source="API" if why.kind is PoolWhy.BY_HAND else "InternalAutoscaler",
        time=time.time_ns(),
        status="Completed",
        details=Details(abs(after - before), "out" if after > before else "in"),
        meta=meta,
    )
    return Scaling(
        group=group, before=before, after=after, reason=why.text, reason_kind=why.kind, event=event
    )


def decided_scaling(group: str, decision: ScalingDecision) -> Scaling:
    """Its meta has the signals that called for the change, under Sherpa's names."""
    count, meta = decision.count, {}
    for vote in decision.votes:
        agrees = vote.count is not None and (vote.count - count) * (decision.desired - count) > 0
        if agrees and vote.value is not None:
            name = f"nomad-{vote.signal}" if vote.signal in ("cpu", "memory") else vote.signal
            meta[f"{name}-value"] = f"{vote.value:.2f}"
            meta[f"{name}-threshold"] = f"{vote.threshold:.2f}"
    return new_scaling(group, count, decision.desired, decision.reason, meta)

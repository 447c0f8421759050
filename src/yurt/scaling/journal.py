"""Decisions, changes of count and events, for people and for metrics."""

import logging
import math
import time
import uuid
from collections import Counter
from collections.abc import Callable, Mapping
from typing import Literal

import msgspec
from msgspec import Struct, field

from yurt.base.errors import Say
from yurt.model.reasons import members as reasons
from yurt.model.reasons.members import PoolReason, PoolWhy
from yurt.model.scaling import ScalingPolicy
from yurt.policy.scaling.decide import ScalingDecision, Vote
from yurt.store.history import EventKind, History, PoolEvent

HOUR, DAY = 3600, 24 * 3600
_log = logging.getLogger(__name__)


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
    """One change of count: its event, and the details that Sherpa's format lacks."""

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
        time=round(time.time() * 1e9),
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
            if vote.threshold is not None:
                meta[f"{name}-threshold"] = f"{vote.threshold:.2f}"
    return new_scaling(group, count, decision.desired, decision.reason, meta)


class Point(Struct, frozen=True, gc=False):
    time: float
    count: int
    values: tuple[tuple[str, float], ...]
    follows: bool = False  # The server has run ever since the point before.


_POINT = msgspec.msgpack.Decoder(Point)


class GroupStatus(Struct, kw_only=True):
    """The latest decision on a group or a pool."""

    name: str
    time: float
    count: int
    desired: int
    reason: str
    reason_kind: PoolWhy
    votes: list[Vote]
    errors: list[str] = []  # What is not understood in its policy.


class PolicyErrors(Struct, kw_only=True):
    """What is not understood in a group's policy."""

    name: str
    errors: list[str]


class Journal:
    """A `name` is a pool's, or JOB:GROUP."""

    def __init__(
        self, history: History, scope: str, is_pool: Callable[[str], bool], say: Say, detail: Say
    ) -> None:
        self.latest: dict[str, ScalingDecision] = {}
        self.policies: dict[str, ScalingPolicy | None] = {}  # Those behind the latest decisions.
        self.totals = Counter[tuple[str, str, str]]()  # Scalings by name, direction and status.
        self.holds: dict[str, object] = {}  # The cause of each hold that has been announced.
        self.errors: dict[str, list[str]] = {}  # Of the policies that have any now.
        self.shared: Mapping[str, Scaling] = {}  # Each group's latest scaling, by any server.
        self._history, self._scope, self._is_pool = history, scope, is_pool
        self._say, self._detail = say, detail
        self._points: dict[str, Point] = {}
        self._due: dict[str, float] = {}  # When the next decision would be overdue.

    def decided(
        self, name: str, decision: ScalingDecision, policy: ScalingPolicy | None, interval: float
    ) -> None:
        """`interval` is the time between decisions."""
        before = self.latest.get(name)
        for problem in decision.unknowns - (before.unknowns if before else set()):
            self._say(f"{name}: {problem}")
            event = PoolEvent(name, decision.time, EventKind.NO_DATA, problem, PoolWhy.SIGNALS)
            self._history.add_event(self._scope_of(name), event)
        line = f"{name}: {decision.count} -> {decision.desired}: {decision.reason}"
        self._detail(line)
        _log.debug("%s (%s)", line, decision.reason.kind)
        if decision.is_held and before and before.is_held:  # A hold counts from its second time.
            self._note_hold(name, decision, decision.count)
        elif decision.desired == decision.count and not decision.is_held:
            self.holds.pop(name, None)
        if decision.delay and decision.delay != (before and before.delay):
            self._note_stay(name, decision)
        self.latest[name], self.policies[name] = decision, policy
        self._add_point(name, decision, interval)

    def set_errors(self, errors: dict[str, list[str]]) -> None:
        """Replace the errors of all policies, and announce what has changed."""
        for name in sorted(self.errors.keys() - errors.keys()):
            self._say(f"{name}: the error in its policy is gone")
        for name, texts in errors.items():
            if texts != self.errors.get(name):
                text = "; ".join(texts)
                self._say(f"{name}: error in its policy: {text}")
                kind, why = EventKind.POLICY_ERROR, PoolWhy.BAD_POLICY
                event = PoolEvent(name, time.time(), kind, text, why)
                self._history.add_event(self._scope_of(name), event)
        self.errors = errors

    def held(self, name: str, obstacle: PoolReason) -> None:
        """Record that the latest decision was not carried out."""
        wish = self.latest[name]
        reason = reasons.blocked(obstacle, wish.desired, wish.reason)
        _log.debug("%s: %s (%s)", name, reason, reason.kind)
        self.latest[name] = msgspec.structs.replace(wish, desired=wish.count, reason=reason)
        self._note_hold(name, self.latest[name], wish.desired)

    def scaled(self, scaling: Scaling) -> None:
        name, event, record = scaling.group, scaling.event, msgspec.json.encode(scaling).decode()
        self._history.add_scaling(self._scope_of(name), event.id, scaling.time, record)
        self.totals[name, event.details.direction, event.status] += 1
        if event.status == "Completed":
            self.holds.pop(name, None)
        verb = "scaled" if event.status == "Completed" else "failed to scale"
        self._say(f"{name}: {verb} from {scaling.before} to {scaling.after}: {scaling.reason}")

    def forget(self, name: str) -> None:
        """Drop a pool or group that is no longer judged. What is stored stays."""
        for table in (self.latest, self.policies, self.holds, self._points, self._due):
            table.pop(name, None)

    def is_current(self, name: str, now: float) -> bool:
        """Whether the latest decision is a recent one."""
        return name in self._points and self._points[name].time <= now <= self._due[name]

    def status(self, name: str) -> GroupStatus | None:
        if not (latest := self.latest.get(name)):
            return None
        return GroupStatus(
            name=name,
            time=latest.time,
            count=latest.count,
            desired=latest.desired,
            reason=latest.reason.text,
            reason_kind=latest.reason.kind,
            votes=latest.votes,
            errors=self.errors.get(name, []),
        )

    def statuses(self) -> list[GroupStatus]:
        return list(filter(None, map(self.status, sorted(self.latest))))

    def points(self, name: str, seconds: float) -> list[Point]:
        """The points of the last so many seconds, the oldest first."""
        self._history.flush()
        records = self._history.readings(self._scope_of(name), name, time.time() - seconds)
        return list(map(_POINT.decode, records))

    def scalings(self, name: str | None = None) -> list[Scaling]:
        """This machine's of the last day, and each group's latest; the newest first."""
        return self._scalings(name, time.time() - DAY, math.inf, -1)

    def group_scalings(self) -> list[Scaling]:
        return [scaling for scaling in self.scalings() if not self._is_pool(scaling.group)]

    def events(self, name: str | None, most: int, before: float = math.inf) -> list[PoolEvent]:
        """The events and scalings of one pool or group, or of all; the newest first."""
        self._history.flush()
        scope = self._scope_of(name) if name else self._scope
        events = [
            *map(_as_event, self._scalings(name, 0, before, most)),
            *self._history.events(scope, name, before, most),
        ]
        earlier = (event for event in events if event.time < before)
        return sorted(earlier, key=lambda event: -event.time)[:most]

    def _scalings(self, name: str | None, since: float, before: float, most: int) -> list[Scaling]:
        records = self._history.scalings(self._scope, name, since, before, most)
        own = (msgspec.json.decode(record, type=Scaling) for record in records)
        shared = (scaling for scaling in self.shared.values() if name in (None, scaling.group))
        by_id = {scaling.event.id: scaling for scaling in (*shared, *own)}
        return sorted(by_id.values(), key=lambda scaling: -scaling.event.time)

    def _add_point(self, name: str, decision: ScalingDecision, interval: float) -> None:
        values = {vote.signal: vote.value for vote in decision.votes if vote.value is not None}
        last, follows = self._points.get(name), self.is_current(name, decision.time)
        point = Point(decision.time, decision.count, tuple(values.items()), follows)
        self._points[name], self._due[name] = point, decision.time + 2 * interval + 5
        # All are kept for an hour. One a minute is kept for a day, and so is each that is news.
        is_like_the_last = (
            last
            and follows
            and (last.time // 60, last.count) == (point.time // 60, point.count)
            and dict(last.values).keys() == values.keys()
        )
        expires = point.time + (HOUR if is_like_the_last else DAY)
        record = msgspec.msgpack.encode(point)
        self._history.add_reading(self._scope_of(name), name, point.time, expires, record)

    def _note_hold(self, name: str, decision: ScalingDecision, count: int) -> None:
        """Announce a hold once. A new maximum, or a dry run's new `count`, is another hold."""
        kind = decision.reason.kind
        cause = (kind, count) if kind in (PoolWhy.MAXIMUM, PoolWhy.DRY_RUN) else kind
        if self.holds.get(name) != cause:
            self.holds[name] = cause
            self._say(f"{name}: {self._note_stay(name, decision)}")

    def _note_stay(self, name: str, decision: ScalingDecision) -> str:
        why, text = decision.reason.kind, f"stays at {decision.count}: {decision.reason}"
        kind = EventKind.DRY_RUN if why is PoolWhy.DRY_RUN else EventKind.HELD
        event = PoolEvent(name, decision.time, kind, text, why)
        self._history.add_event(self._scope_of(name), event)
        return text

    def _scope_of(self, name: str) -> str:
        return self._scope if self._is_pool(name) else ""


def _as_event(scaling: Scaling) -> PoolEvent:
    kind = EventKind.BY_HAND if scaling.event.source == "API" else EventKind.SCALED
    if scaling.event.status == "Failed":
        kind = EventKind.FAILED
    text = f"{scaling.before} → {scaling.after}: {scaling.reason}"
    return PoolEvent(scaling.group, scaling.time, kind, text, scaling.reason_kind)

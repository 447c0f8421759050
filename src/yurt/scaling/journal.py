"""Decisions and events, for people and for metrics."""

import math
import time
from collections import Counter

import msgspec
from msgspec import Struct

from yurt.base.errors import Say
from yurt.model.scaling import ScalingPolicy
from yurt.policy.scaling.decide import Decision
from yurt.policy.scaling.signals import Vote
from yurt.scaling.groups.records import Scaling
from yurt.store.history import EventKind, History, PoolEvent

HOUR, DAY = 3600, 24 * 3600
DRY_RUN = "this is a dry run"


class Point(Struct, frozen=True, gc=False):
    time: float
    count: int
    values: tuple[tuple[str, float], ...]
    follows: bool = False
    """The server was watching ever since the point before."""


_POINT = msgspec.msgpack.Decoder(Point)


class GroupStatus(Struct, kw_only=True):
    """The latest decision on a group or a pool."""

    name: str
    time: float
    count: int
    desired: int
    reason: str
    votes: list[Vote]


class Journal:
    def __init__(self, history: History, pool_scope: str, say: Say, detail: Say) -> None:
        self.latest: dict[str, Decision] = {}
        self.policies: dict[str, ScalingPolicy] = {}  # By which those were made.
        self.totals = Counter[tuple[str, str, str]]()  # By group, direction and status.
        self.holds: dict[str, str] = {}  # Those that have lasted, and been logged.
        self._history, self._pool_scope, self._say, self._detail = history, pool_scope, say, detail
        self._points: dict[str, Point] = {}
        self._due: dict[str, float] = {}  # When the next decision would be overdue.

    def decided(
        self, group: str, decision: Decision, policy: ScalingPolicy, interval: float
    ) -> None:
        """`interval` is the time between decisions."""

        def unknown(each: Decision | None) -> set[str]:
            return {vote.says for vote in each.votes if vote.value is None} if each else set()

        before = self.latest.get(group)
        for problem in unknown(decision) - unknown(before):
            self._say(f"{group}: {problem}")
            self._note(group, decision, EventKind.NO_DATA, problem)
        self._detail(f"{group}: {decision.count} -> {decision.desired}: {decision.reason}")
        if decision.hold and before and before.hold:  # For two decisions in a row.
            self._note_hold(group, decision)
        elif decision.desired == decision.count and not decision.hold:
            self.holds.pop(group, None)
        if decision.delay and decision.delay != (before and before.delay):
            self._note(group, decision, EventKind.HELD, _stays(decision))
        self.latest[group], self.policies[group] = decision, policy
        self._add_point(group, decision, interval)

    def _add_point(self, group: str, decision: Decision, interval: float) -> None:
        values = {vote.signal: vote.value for vote in decision.votes if vote.value is not None}
        last = self._points.get(group)
        follows = self.is_watching(group, decision.time)
        self._due[group] = decision.time + 2 * interval + 5
        self._points[group] = point = Point(
            decision.time, decision.count, tuple(values.items()), follows
        )
        # All are kept for an hour. One a minute is kept for a day, and so is each that is news.
        is_like_the_last = (
            last
            and follows
            and (last.time // 60, last.count) == (point.time // 60, point.count)
            and dict(last.values).keys() == values.keys()
        )
        expires = point.time + (HOUR if is_like_the_last else DAY)
        record = msgspec.msgpack.encode(point)
        self._history.add_reading(self._scope_of(group), group, point.time, expires, record)

    def is_watching(self, group: str, now: float) -> bool:
        """Whether its latest decision is a recent one."""
        return group in self._points and self._points[group].time <= now <= self._due[group]

    def held(self, group: str, why: str) -> None:
        """The latest decision was not carried out."""
        decision = self.latest[group]
        reason = f"{why}; otherwise {decision.desired}, since {decision.reason}"
        hold = f"{why} (would be {decision.desired})" if why == DRY_RUN else why
        self.latest[group] = msgspec.structs.replace(
            decision, desired=decision.count, reason=reason, hold=hold
        )
        kind = EventKind.DRY_RUN if why == DRY_RUN else EventKind.HELD
        self._note_hold(group, self.latest[group], kind)

    def _note_hold(self, group: str, decision: Decision, kind: EventKind = EventKind.HELD) -> None:
        # What follows a colon is a detail, which may change while the cause stays.
        if self.holds.get(group) != (cause := (decision.hold or "").partition(": ")[0]):
            self.holds[group] = cause
            self._say(f"{group}: {_stays(decision)}")
            self._note(group, decision, kind, _stays(decision))

    def _note(self, group: str, decision: Decision, kind: EventKind, text: str) -> None:
        self._history.add_event(self._scope_of(group), PoolEvent(group, decision.time, kind, text))

    def scaled(self, scaling: Scaling) -> None:
        event, record = scaling.event, msgspec.json.encode(scaling).decode()
        self._history.add_scaling(self._scope_of(scaling.group), event.id, event.time / 1e9, record)
        self.totals[scaling.group, event.details.direction, event.status] += 1
        if event.status == "Completed":
            self.holds.pop(scaling.group, None)
        verb = "scaled" if event.status == "Completed" else "failed to scale"
        self._say(
            f"{scaling.group}: {verb} from {scaling.before} to {scaling.after}: {scaling.reason}"
        )

    def forget(self, group: str) -> None:
        """It is no longer judged. What is stored stays."""
        for each in (self.latest, self.policies, self.holds, self._points, self._due):
            each.pop(group, None)

    def _scope_of(self, group: str) -> str:
        return "" if ":" in group else self._pool_scope

    def scalings(
        self, group: str | None, since: float, before: float = math.inf, most: int = -1
    ) -> list[Scaling]:
        """The newest first."""
        texts = self._history.scalings(self._pool_scope, group, since, before, most)
        return [msgspec.json.decode(text, type=Scaling) for text in texts]

    def events(self, group: str | None, before: float, most: int) -> list[PoolEvent]:
        """All but the scalings, the newest first."""
        self._history.flush()
        scope = self._scope_of(group) if group else self._pool_scope
        return self._history.events(scope, group, before, most)

    def points(self, group: str, seconds: float) -> list[Point]:
        """The latest, the oldest first."""
        self._history.flush()
        records = self._history.readings(self._scope_of(group), group, time.time() - seconds)
        return list(map(_POINT.decode, records))

    def statuses(self) -> list[GroupStatus]:
        return list(filter(None, map(self.status, sorted(self.latest))))

    def status(self, group: str) -> GroupStatus | None:
        if not (latest := self.latest.get(group)):
            return None
        return GroupStatus(
            name=group,
            time=latest.time,
            count=latest.count,
            desired=latest.desired,
            reason=latest.reason,
            votes=latest.votes,
        )


def _stays(decision: Decision) -> str:
    return f"stays at {decision.count}: {decision.reason}"

"""Recent decisions and events, for people and for metrics."""

import time
from collections import Counter, deque

import msgspec
from msgspec import Struct

from yurt.autoscale.records import Scaling
from yurt.engines.base import Say
from yurt.policy.scaling import Decision, Vote
from yurt.store.blobs import Scalings

POINTS_KEPT = 240
EVENTS_KEPT_SECONDS = 24 * 3600


class Point(Struct, frozen=True, gc=False):
    time: float
    count: int
    values: tuple[tuple[str, float], ...]


class GroupStatus(Struct, kw_only=True):
    """The latest decision on a group or a pool."""

    name: str
    time: float
    count: int
    desired: int
    reason: str
    votes: list[Vote]


class Journal:
    def __init__(self, stored: Scalings, say: Say, detail: Say) -> None:
        self.latest: dict[str, Decision] = {}
        self.points: dict[str, deque[Point]] = {}
        self.totals = Counter[tuple[str, str, str]]()  # By group, direction and status.
        self.holds: dict[str, str] = {}  # Those that have lasted, and been logged.
        self._stored, self._say, self._detail = stored, say, detail

    def decided(self, group: str, decision: Decision) -> None:
        def unknown(each: Decision | None) -> set[str]:
            return {vote.says for vote in each.votes if vote.value is None} if each else set()

        for problem in unknown(decision) - unknown(self.latest.get(group)):
            self._say(f"{group}: {problem}")
        self._detail(f"{group}: {decision.count} -> {decision.desired}: {decision.reason}")
        before = self.latest.get(group)
        if decision.hold and before and before.hold:  # For two decisions in a row.
            self._note_hold(group, decision)
        elif decision.desired == decision.count and not decision.hold:
            self.holds.pop(group, None)
        self.latest[group] = decision
        values = {vote.signal: vote.value for vote in decision.votes if vote.value is not None}
        point = Point(decision.time, decision.count, tuple(values.items()))
        self.points.setdefault(group, deque(maxlen=POINTS_KEPT)).append(point)

    def held(self, group: str, why: str) -> None:
        """The latest decision was not carried out."""
        decision = self.latest[group]
        reason = f"{why}; otherwise {decision.desired}, since {decision.reason}"
        self.latest[group] = msgspec.structs.replace(
            decision, desired=decision.count, reason=reason, hold=why
        )
        self._note_hold(group, self.latest[group])

    def _note_hold(self, group: str, decision: Decision) -> None:
        # What follows a colon is a detail, which may change while the cause stays.
        if self.holds.get(group) != (cause := (decision.hold or "").partition(": ")[0]):
            self.holds[group] = cause
            self._say(f"{group}: stays at {decision.count}: {decision.reason}")

    def scaled(self, scaling: Scaling) -> None:
        event = scaling.event
        self._stored.add(event.id, event.time / 1e9, msgspec.json.encode(scaling).decode())
        self._stored.delete_before(time.time() - EVENTS_KEPT_SECONDS)
        self.totals[scaling.group, event.details.direction, event.status] += 1
        if event.status == "Completed":
            self.holds.pop(scaling.group, None)
        verb = "scaled" if event.status == "Completed" else "failed to scale"
        self._say(
            f"{scaling.group}: {verb} from {scaling.before} to {scaling.after}: {scaling.reason}"
        )

    def forget(self, group: str) -> None:
        self.latest.pop(group, None)
        self.points.pop(group, None)
        self.holds.pop(group, None)

    def events(self) -> list[Scaling]:
        """The newest first."""
        texts = self._stored.since(time.time() - EVENTS_KEPT_SECONDS)
        return [msgspec.json.decode(text, type=Scaling) for text in texts]

    def statuses(self) -> list[GroupStatus]:
        return [
            GroupStatus(
                name=name,
                time=each.time,
                count=each.count,
                desired=each.desired,
                reason=each.reason,
                votes=each.votes,
            )
            for name, each in sorted(self.latest.items())
        ]

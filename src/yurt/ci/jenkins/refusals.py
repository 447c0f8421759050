"""Counts the agents that fail to start for a queue item, and gives the item up with the reason."""

import time
from collections.abc import Sequence

from yurt.base.errors import Say
from yurt.ci.jenkins.controller import Controller, JenkinsError
from yurt.ci.jenkins.notices import Notices
from yurt.model.agents import Jenkins
from yurt.model.reasons.agents import UNCANCELLED
from yurt.model.reasons.reason import Reason
from yurt.policy.agents.decide import Item

LONGEST_WAIT = 60
_FORBIDDEN = (403, 422)


class Refusals:
    def __init__(self, controller: Controller, notices: Notices, say: Say) -> None:
        self._controller, self._notices, self._say = controller, notices, say
        self._settings: Jenkins | None = None
        self._failures: dict[int, tuple[int, float]] = {}  # An item's count, and its next try.
        self._uncancelled: set[int] = set()

    def review(self, settings: Jenkins, items: Sequence[Item]) -> dict[Item, Reason]:
        """Give the items that are refused and still queued. An edit of the file may let them in."""
        present = {item.id for item in items} if settings is self._settings else set()
        self._settings, self._uncancelled = settings, self._uncancelled & present
        self._failures = {item: self._failures[item] for item in present & self._failures.keys()}
        return {item: UNCANCELLED for item in items if item.id in self._uncancelled}

    @property
    def backing_off(self) -> list[int]:
        return [item for item, (_, until) in self._failures.items() if time.monotonic() < until]

    async def note_failure(self, item: Item, reason: str, *, is_lasting: bool = False) -> None:
        assert self._settings
        count = self._failures.get(item.id, (0, 0.0))[0] + 1
        self._failures[item.id] = count, time.monotonic() + min(2 ** (count - 1), LONGEST_WAIT)
        self._say(f"{item.url}: its agent failed: {reason}")
        if is_lasting:
            await self.refuse(item, f"its agent {reason}")
        elif count >= self._settings.attempts:
            await self.refuse(item, f"its agent failed to start {count} times: {reason}")

    async def refuse(self, item: Item, reason: str) -> None:
        # yurtNode looks for these words, and its label's id, in the build's description.
        await self._notices.tell(item.url, f"no worker for {item.label[:200]}: {reason}")
        try:
            await self._controller.cancel(item.id)
        except JenkinsError as error:
            if error.status not in _FORBIDDEN:
                raise
            self._uncancelled.add(item.id)

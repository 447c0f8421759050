"""Gives the jobs that wait for a node the sizes that have been learned since they were admitted."""

import asyncio
import logging
from collections import deque
from collections.abc import Collection

from msgspec.structs import replace

from yurt.policy.sizing.waiting import is_worth_resizing
from yurt.scheduler.sizes import new_record
from yurt.scheduler.state import Attempt, JobState
from yurt.sizing.sizer import Sizer
from yurt.store.runs import Runs

# The pause after a review, so that a long queue neither keeps yurt busy nor floods the cluster.
SECONDS_PER_LOOK, SECONDS_PER_CHANGE = 0.002, 0.01
ENDS_KEPT = 20

_log = logging.getLogger(__name__)


class Resizer:
    def __init__(self, runs: Runs, sizer: Sizer, active: Collection[JobState]) -> None:
        self._runs, self._sizer, self._active = runs, sizer, active
        self._clock, self._not_before = asyncio.get_running_loop().time, 0.0
        self._recent_seconds = deque[float](maxlen=ENDS_KEPT)

    @property
    def is_due(self) -> bool:
        return bool(self._outdated())

    def note_end(self, seconds: float | None) -> None:
        if seconds is not None:
            self._recent_seconds.append(seconds)

    def review(self) -> None:
        """Call inside a transaction."""
        if outdated := self._outdated():
            changes = sum(self._resize(state, attempt) for state, attempt in outdated)
            pause = len(outdated) * SECONDS_PER_LOOK + changes * SECONDS_PER_CHANGE
            self._not_before = self._clock() + pause

    def _outdated(self) -> list[tuple[JobState, Attempt]]:
        if self._clock() < self._not_before:
            return []
        return [
            (state, attempt)
            for state in self._active
            if (attempt := state.attempt) and attempt.is_unplaced and not attempt.is_stopped
            if attempt.revision not in (None, self._sizer.revision)
        ]

    def _resize(self, state: JobState, attempt: Attempt) -> bool:
        attempt.revision, record = self._sizer.revision, attempt.record
        sizes = replace(state.sizes)
        sizes.settings = sizes.revised_settings(self._sizer, attempt.admitted_with)
        learned = new_record(sizes, record.number, None, 0, 0)
        services = ((old, learned.services[name]) for name, old in record.services.items())
        pairs = [(record, learned), *services]
        if not any(
            is_worth_resizing(old.memory_bytes, new.memory_bytes, self._recent_seconds)
            for old, new in pairs
        ):
            return False
        for old, new in pairs:
            old.memory_bytes, old.limit_bytes = new.memory_bytes, new.limit_bytes
        _log.debug("%s: resized while it waits, as %s", state.name, record)
        state.sizes = sizes
        self._runs.put_attempt(state.id, record)
        attempt.start_afresh()
        return True

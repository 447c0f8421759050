"""Tells what holds a job up, without a report for each small step."""

import time
from collections.abc import Callable

from yurt.model.reasons import startup
from yurt.model.reasons.reason import Reason
from yurt.model.starting import Waiting

PROGRESS_SECONDS = 2.0


def sparingly(waiting: Waiting) -> Waiting:
    """Pass on a routine reason only if it changes whether the job is thought to have a node."""
    last = startup.PLACED

    def report(reason: Reason) -> None:
        nonlocal last
        if reason.kind is not last.kind or reason not in startup.ROUTINE:
            waiting(last := reason)

    return report


class TransferProgress:
    """Tells of a transfer once it has become a long one."""

    def __init__(
        self, describe: Callable[[int, int], Reason], total: int, waiting: Waiting
    ) -> None:
        self._describe, self._total, self._waiting = describe, total, waiting
        self._done, self._said = 0, time.monotonic()

    def add(self, size: int) -> None:
        self._done += size
        if time.monotonic() - self._said > PROGRESS_SECONDS:
            self._said = time.monotonic()
            self._waiting(self._describe(min(self._done, self._total), self._total))

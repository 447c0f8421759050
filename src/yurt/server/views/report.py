"""A run as one page that needs no server."""

import os
from collections import Counter
from contextlib import suppress

from yurt.base.units import KIB
from yurt.model.results import AttemptResult, RunResult
from yurt.model.states import Outcome
from yurt.server.views.excerpts import Excerpt
from yurt.server.views.failures import FAILING, Failure, end_of_log
from yurt.server.views.rendering import render
from yurt.server.views.size_tables import size_table, table_of
from yurt.server.views.waterfall import waterfall_of
from yurt.store.store import Store

PAGE_BYTES = 4_800_000  # Logs are cut shorter to stay within it.
MOST_LOG_BYTES, LEAST_LOG_BYTES = 32 * KIB, 200
_LOG_MARKUP = 110
MOST_ADVISED = 200


def report_of(store: Store, run: RunResult) -> str:
    whole = size_table(store, run.project, run.file)
    names = {job.name for job in run.jobs}
    names |= {f"{job.name}/{x}" for job in run.jobs for each in job.attempts for x in each.services}
    advised = [each for each in whole.jobs if each.name in names and each.advised_bytes]
    values = {
        "run": run,
        "counts": Counter(job.status for job in run.jobs),
        "waterfall": waterfall_of(store, run),
        "table": table_of(run.project, run.file, whole.problem, advised),
        "most_advised": MOST_ADVISED,
    }

    def page(logs: dict[str | None, Excerpt]) -> str:
        others = dict(logs)
        failures = [
            Failure(job, others.pop(job.attempts[-1].culprit.log, None) if job.attempts else None)
            for job in sorted(run.jobs, key=lambda job: job.allowed_failure)
            if job.status in FAILING
        ]
        return render("report.html", failures=failures, logs=others, **values)

    return page(_logs(run, PAGE_BYTES - len(page({}).encode(errors="replace"))))


def _logs(run: RunResult, room: int) -> dict[str | None, Excerpt]:
    """By path. Every failure has its own; the others have theirs if there is room left."""
    attempts = [each for job in run.jobs for each in job.attempts]
    failed = [x.culprit for x in attempts if x.outcome not in (None, Outcome.OK, Outcome.CANCELLED)]
    found: dict[str | None, Excerpt] = {}
    for group in (failed, [y for x in attempts for y in (x, *x.services.values())]):
        # The shortest first, so that what they leave of their share goes to the longer.
        waiting = sorted((x for x in group if x.log not in found and _size(x)), key=_size)
        for done, attempt in enumerate(waiting):
            share = min(MOST_LOG_BYTES, room // (len(waiting) - done) - _LOG_MARKUP)
            if share < LEAST_LOG_BYTES and group is not failed:
                break
            if excerpt := end_of_log(attempt, max(share, LEAST_LOG_BYTES)):
                found[attempt.log] = excerpt
                room -= len(excerpt.html.encode()) + _LOG_MARKUP
    return found


def _size(attempt: AttemptResult) -> int:
    with suppress(OSError):
        return os.path.getsize(attempt.log or "")
    return 0

"""A run's failed jobs, each with the end of its log."""

import os
from contextlib import suppress
from typing import NamedTuple

from yurt.model.results import AttemptResult, JobResult
from yurt.model.states import Status
from yurt.server.views import excerpts
from yurt.server.views.excerpts import Excerpt

FAILING = (Status.FAILED, Status.PAUSED)


class Failure(NamedTuple):
    job: JobResult
    log: Excerpt | None


def failure_of(job: JobResult, most_html: int, row_html: int = 0) -> Failure:
    last = job.attempts[-1].culprit if job.attempts else None
    return Failure(job, end_of_log(last, most_html, row_html) if last else None)


def end_of_log(attempt: AttemptResult, most_html: int, row_html: int = 0) -> Excerpt | None:
    """None if it is empty."""
    with suppress(OSError), open(attempt.log or "", "rb") as file:
        most = min(excerpts.MOST_BYTES, 16 * most_html)
        offset = file.seek(max(0, file.seek(0, os.SEEK_END) - most))
        if data := file.read(most):
            return excerpts.ending(data, offset, most_html, row_html)
    return None

"""Reads jobs and their attempts, and says what each is waiting for now."""

import json
import sqlite3
from collections.abc import Sequence
from datetime import UTC, datetime
from itertools import chain, islice
from pathlib import Path
from typing import Any

import msgspec

from yurt.model.capabilities import capabilities_of
from yurt.model.reasons import causes
from yurt.model.reasons.reason import Why
from yurt.model.results import AttemptResult, JobResult, LastWait, RunResult, Turn
from yurt.model.states import Outcome, Status

ATTEMPT = msgspec.json.Decoder(AttemptResult)
INTERRUPTED = causes.INTERRUPTED.text
MOST_NAMED = 5
# The + keeps SQLite to an index by name.
_UNFINISHED = "SELECT name FROM jobs WHERE run = ?1 AND +status IN ('pending', 'running', 'paused')"


def read_jobs(
    db: sqlite3.Connection, logs: Path, run: RunResult, where: str, values: Sequence[object]
) -> dict[int, JobResult]:
    """Those of the run that meet a condition, by id."""
    jobs: dict[int, JobResult] = {}
    rows = db.cursor()
    rows.row_factory = sqlite3.Row
    query = (
        "SELECT id, record, jobs.* FROM jobs LEFT JOIN attempts ON job = id"
        f" WHERE {where} ORDER BY id, number"
    )
    for row in rows.execute(query, values):
        job, record = row[:2]
        if job not in jobs:
            jobs[job] = _job_from(row)
        if record:
            attempt = ATTEMPT.decode(record)
            # Stored relative, so that the state folder can be moved.
            for each in (attempt, *attempt.services.values()):
                each.log = each.log and f"{logs}/{each.log}"
            jobs[job].attempts.append(attempt)
    awaited = _Awaited(db, int(run.run))
    for result in jobs.values():
        if run.killed and not run.ended:
            _show_as_interrupted(result, run)
        elif result.status is Status.PENDING and result.needs and not result.ready:
            result.reason = awaited.reason(result.needs)
    return jobs


def _job_from(row: Any) -> JobResult:
    kind, needs, turn, last_wait = row["reason_kind"], row["needs"], row["turn"], row["last_wait"]
    return JobResult(
        name=row["name"],
        family=row["family"],
        status=Status(row["status"]),
        reason=row["reason"],
        reason_kind=kind and Why(kind),
        reason_job=row["reason_job"],
        waiting_since=moment(row["waiting_since"]),
        cached=bool(row["cache_hit"]),
        cache_miss=row["cache_miss"],
        allowed_failure=bool(row["allowed_failure"]),
        needs=json.loads(needs) if needs else [],
        ready=moment(row["ready"]),
        turn=turn and msgspec.json.decode(turn, type=Turn),
        # Unless strict, msgspec takes a Unix time for a date.
        last_wait=last_wait and msgspec.json.decode(last_wait, type=LastWait, strict=False),
    )


def moment(unix_time: float | None) -> datetime | None:
    return None if unix_time is None else datetime.fromtimestamp(unix_time, UTC)


class _Awaited:
    """Worked out when it is read, since to store it would cost a write for each need that ends."""

    def __init__(self, db: sqlite3.Connection, run: int) -> None:
        self._db, self._run = db, run
        self._unfinished: dict[str, list[str]] = {}

    def reason(self, needs: list[str]) -> str:
        names = list(islice(chain.from_iterable(map(self._left_of, needs)), MOST_NAMED + 1))
        if not names:  # A need that was skipped counts as ended only once its own needs have.
            return "waits for the jobs that come before those that it needs"
        return f"waits for {', '.join(names[:MOST_NAMED])}" + " and others" * (
            len(names) > MOST_NAMED
        )

    def _left_of(self, need: str) -> list[str]:
        if need not in self._unfinished:
            # Every name in a matrix sorts between these two.
            rows = self._db.execute(
                f"{_UNFINISHED} AND name = ?2 UNION ALL {_UNFINISHED} AND name > ?3 AND name < ?4"
                f" LIMIT {MOST_NAMED + 1}",
                (self._run, need, f"{need}[", f"{need}\\"),
            )
            self._unfinished[need] = [name for (name,) in rows]
        return self._unfinished[need]


def write_off(attempt: AttemptResult) -> None:
    attempt.outcome, attempt.detail = Outcome.LOST, INTERRUPTED
    attempt.interrupted = True
    for service in attempt.services.values():
        service.outcome = Outcome.LOST


def write_off_if_lost(attempt: AttemptResult, run: RunResult) -> None:
    """For one that is stored as running."""
    if run.killed and not capabilities_of(run.engine).jobs_outlive_yurt:
        write_off(attempt)


def _show_as_interrupted(job: JobResult, run: RunResult) -> None:
    if job.status in (Status.RUNNING, Status.PENDING):
        job.status, job.reason = Status.PENDING, INTERRUPTED
        job.reason_kind, job.waiting_since = Why.INTERRUPTED, None
    for attempt in job.attempts:
        if attempt.outcome is None:
            write_off_if_lost(attempt, run)

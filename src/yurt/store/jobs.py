"""Reads jobs and their attempts, and says what each is waiting for now."""

import json
import sqlite3
from collections.abc import Sequence
from functools import cache
from itertools import chain, islice
from pathlib import Path

import msgspec

from yurt.model.engines import is_remote
from yurt.model.reasons import causes
from yurt.model.reasons.reason import Reason, Why
from yurt.model.reasons.stored import MOST_NEEDS, unfinished_needs
from yurt.model.results import AttemptResult, JobResult, LastWait, RunResult, Turn
from yurt.model.states import Outcome, Status
from yurt.store.damage import decoding
from yurt.store.database import moment, named_rows

ATTEMPT = msgspec.json.Decoder(AttemptResult)
#: Conditions on `jobs` for a job's own name and for its matrix's. Each has an index.
BY_NAME, BY_MATRIX = "name = ?", "family = ? AND family != name"
# The + keeps SQLite from the index by status.
_UNFINISHED = "SELECT name FROM jobs WHERE run = ? AND +status IN ('pending', 'running', 'paused')"


@decoding()
def read_jobs(
    db: sqlite3.Connection, logs: Path, run: RunResult, where: str, values: Sequence[object]
) -> dict[int, JobResult]:
    """The run's jobs that meet a condition, by id."""

    @cache
    def unfinished(need: str) -> list[str]:
        query = f"{_UNFINISHED} AND {BY_NAME} UNION ALL {_UNFINISHED} AND {BY_MATRIX} LIMIT ?"
        return [name for (name,) in db.execute(query, (*(int(run.run), need) * 2, MOST_NEEDS + 1))]

    jobs: dict[int, JobResult] = {}
    query = f"SELECT * FROM jobs LEFT JOIN attempts ON job = id WHERE {where} ORDER BY id, number"
    for row in named_rows(db, query, values):
        if row["id"] not in jobs:
            jobs[row["id"]] = _job_from(row)
        if row["record"]:
            attempt = read_attempt(row["record"], run)
            # Paths are stored relative, so that the state folder can be moved.
            for source in (attempt, *attempt.services.values()):
                source.log = source.log and f"{logs}/{source.log}"
            jobs[row["id"]].attempts.append(attempt)
    for job in jobs.values():
        if run.killed and job.status in (Status.RUNNING, Status.PENDING):
            _show_as_waiting(job, causes.INTERRUPTED)
        elif job.reason_kind is Why.NEEDS and job.needs:
            names = islice(chain.from_iterable(map(unfinished, job.needs)), MOST_NEEDS + 1)
            _show_as_waiting(job, unfinished_needs(list(names)))
    return jobs


def read_attempt(record: str, run: RunResult) -> AttemptResult:
    """An attempt that is stored as running is lost if it died with its run's process."""
    attempt = ATTEMPT.decode(record)
    if run.killed and not (attempt.outcome or is_remote(run.engine)):
        write_off(attempt)
    return attempt


def write_off(attempt: AttemptResult) -> None:
    """End an attempt that died with its yurt process."""
    attempt.outcome, attempt.interrupted = Outcome.LOST, True
    attempt.detail = causes.INTERRUPTED.text
    for service in attempt.services.values():
        service.outcome = Outcome.LOST


def _job_from(row: sqlite3.Row) -> JobResult:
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


def _show_as_waiting(job: JobResult, reason: Reason) -> None:
    job.status, job.waiting_since = Status.PENDING, None
    job.reason, job.reason_kind = reason.text, reason.kind

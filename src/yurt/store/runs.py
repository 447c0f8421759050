"""Runs, their jobs and their attempts."""

import json
import os
import sqlite3
from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct
from msgspec.structs import asdict

from yurt.base.errors import InputError
from yurt.model.reasons.reason import ROOM_WAITS, Reason
from yurt.model.results import (
    AttemptResult,
    BuildResult,
    Kind,
    RunResult,
    Turn,
    UsageTrace,
)
from yurt.model.states import Status
from yurt.store.damage import decoding
from yurt.store.database import moment, named_rows
from yurt.store.jobs import ATTEMPT, read_jobs
from yurt.store.owners import is_alive
from yurt.store.pins import Pins
from yurt.store.run_query import RunQuery

# A condition that is always true, by which SQLite counts in the index by status and reads no rows.
_ANY_STATUS = f"status IN ({', '.join(repr(status.value) for status in Status)})"
_BUILD_FILE = "build.json"
_ROOM_WAITS = ", ".join(sorted(f"'{kind}'" for kind in ROOM_WAITS))
# The parameters are the job, its status, the reason's kind, text and job, and the time.
# On the right of each `=`, a column has its value from before the update.
_SET_JOB = f"""UPDATE jobs SET status = ?2, reason_kind = ?3, reason = ?4, reason_job = ?5,
    ready = iif(
        reason_kind = 'needs' AND ?3 IS NOT 'needs' AND ?2 NOT IN ('skipped', 'cancelled'),
        ?6, ready
    ),
    last_wait = iif(
        ?2 = 'cancelled' AND status = 'pending' AND reason_kind != 'needs',
        json_object('reason', reason, 'kind', reason_kind, 'until', ?6), last_wait
    ),
    waiting_since = CASE
        WHEN ?2 = 'cancelled' AND status = 'pending' THEN waiting_since
        WHEN ?2 NOT IN ('pending', 'running') OR ?3 IS NULL THEN NULL
        WHEN ?2 != status THEN ?6
        WHEN ?3 = reason_kind OR (?3 IN ({_ROOM_WAITS}) AND reason_kind IN ({_ROOM_WAITS}))
            THEN waiting_since
        ELSE ?6
    END
    WHERE id = ?1"""


class NewRun(Struct, frozen=True, kw_only=True):
    kind: Kind
    project: str
    workspace: Path
    engine: str
    file: Path | None = None
    vars: dict[str, str] = {}
    selection: list[str] = []
    args: list[str] | None = None
    only: bool = False
    cluster: str | None = None


class LiveRun(Struct, frozen=True):
    """A run as the process that drives it knows it."""

    id: int
    kind: Kind
    owner: str
    id_prefix: str  # The start of its workers' ids. The column is called `token`.
    project: str
    workspace: Path
    started: float
    logs: str | None  # The folder of its logs, unless its output is not stored.

    def worker_id(self, job_id: int, attempt: int) -> str:
        return f"{self.id_prefix}-{job_id}-{attempt}"


class StoredJob(Struct):
    id: int
    fingerprint: str
    work: str  # The fingerprint of what it does, whatever its size, timeout and retries.
    status: Status
    plan: bytes | None = None
    attempts: int = 0
    cache_hit: str | None = None
    ready: float = 0.0  # When its needs had ended, or else when the run last began.
    family: str = ""
    is_placeholder: bool = False


class PendingJob(Struct):
    name: str
    family: str
    fingerprint: str
    work: str
    reason: Reason  # The job's first wait.
    needs: Sequence[str] = ()
    is_placeholder: bool = False  # True if it stands for the jobs of a late matrix.

    def columns(self) -> tuple[object, ...]:
        identity = self.name, self.family, self.fingerprint, self.work, self.is_placeholder
        needs = json.dumps(self.needs) if self.needs else None
        return *identity, self.reason.kind.value, self.reason.text, needs


class OpenAttempt(Struct):
    """An attempt that was stored as about to start, and never as ended."""

    job_id: int
    job: str
    record: AttemptResult


class _StoredAttempt(AttemptResult, omit_defaults=True):
    """Most fields have their defaults, which a row can do without."""


class Runs:
    def __init__(self, db: sqlite3.Connection, folder: Path) -> None:
        self._db = db
        self._folder = folder
        self.pins = Pins(folder)

    def folder_of(self, run: int) -> Path:
        return self._folder / "runs" / str(run)

    def make_folder(self, run: int) -> None:
        """Set aside any folder from before the database was replaced, since ids start afresh."""
        folder = self.folder_of(run)
        if folder.exists() and any(folder.iterdir()):
            folder.rename(f"{folder}.before-{self.id_prefix(run)}")
        folder.mkdir(parents=True, exist_ok=True)

    # Writing

    def create(self, new: NewRun, owner: str, now: float, parent: int | None = None) -> int:
        place = (new.project, str(new.workspace), new.file and str(new.file), new.engine)
        asked = (json.dumps(new.vars), json.dumps(new.selection), json.dumps(new.args), new.only)
        run = self._db.execute(
            "INSERT INTO runs (project, workspace, file, engine, vars, selection, args,"
            " only_named, status, owner, token, started, kind, cluster, parent)"
            " VALUES (?, ?, ?, ?, ?, ?, ?, ?, 'running', ?, ?, ?, ?, ?,"
            " (SELECT id FROM runs WHERE id = ? AND ended IS NULL))",
            (*place, *asked, owner, f"yurt-{owner}", now, new.kind.value, new.cluster, parent),
        ).lastrowid
        assert run is not None
        self.pins.add(run)
        return run

    def reopen(self, run: int, selection: list[str], engine: str, owner: str, now: float) -> None:
        self.pins.add(run)
        self._db.execute(
            "UPDATE runs SET status = 'running', selection = ?, engine = ?, owner = ?,"
            " ended = NULL, counts = NULL, killed = NULL, cancel_requested = 0, resumed = ?"
            " WHERE id = ?",
            (json.dumps(selection), engine, owner, now, run),
        )
        self._db.execute("DELETE FROM usage WHERE run = ?", (run,))

    def set_cluster(self, run: int, cluster: str | None) -> None:
        self._db.execute("UPDATE runs SET cluster = ? WHERE id = ?", (cluster, run))

    def finish(self, run: int, status: Status, now: float, *, killed: bool = False) -> None:
        self._db.execute(
            "UPDATE runs SET status = ?, ended = ?, counts = ?, killed = ? WHERE id = ?",
            (status.value, now, json.dumps(self._count_jobs(run)), killed, run),
        )

    def put_jobs(self, run: int, jobs: Iterable[PendingJob]) -> None:
        """Make jobs pending. A job whose definition changed loses its planned retry."""
        self._db.executemany(
            "INSERT INTO jobs (run, name, family, fingerprint, work, placeholder,"
            " reason_kind, reason, needs, status) VALUES (?1, ?2, ?3, ?4, ?5, ?6, ?7, ?8, ?9,"
            " 'pending') ON CONFLICT DO UPDATE SET status = 'pending', family = ?3,"
            " fingerprint = ?4, work = ?5, placeholder = ?6, reason_kind = ?7, reason = ?8,"
            " needs = ?9, plan = iif(fingerprint = ?4, plan, NULL), reason_job = NULL,"
            " cache_hit = NULL, cache_miss = NULL, allowed_failure = NULL, ready = NULL,"
            " turn = NULL, last_wait = NULL, waiting_since = NULL",
            ((run, *job.columns()) for job in jobs),
        )

    def add_job(self, run: int, name: str, reason: Reason, now: float) -> int:
        """Add a job that is ready at once and never resumed, such as a step. Return its id."""
        row = self._db.execute(
            "INSERT INTO jobs (run, name, family, fingerprint, reason_kind, reason, ready, status)"
            " VALUES (?, ?, ?, '', ?, ?, ?, 'pending')",
            (run, name, name, reason.kind.value, reason.text, now),
        ).lastrowid
        assert row is not None
        return row

    def set_job(self, job: int, status: Status, reason: Reason | None, now: float) -> None:
        """Store a change of status or wait, from which the times of the job's waits follow.

        A job is `ready` once it no longer waits for its needs, and a job that is cancelled while
        it waits for anything else keeps that as its `last_wait`.
        """
        columns = (reason.kind.value, reason.text, reason.job) if reason else (None, None, None)
        self._db.execute(_SET_JOB, (job, status.value, *columns, now))

    def set_turn(self, job: int, waited_for: Reason) -> None:
        """Store the lock, pool or `max_parallel` that held the job up, and the job before it."""
        turn = msgspec.json.encode(Turn(waited_for.text, waited_for.job, waited_for.kind)).decode()
        self._db.execute("UPDATE jobs SET turn = ? WHERE id = ?", (turn, job))

    def cancel_unfinished(self, run: int, reason: Reason) -> None:
        """Cancel the jobs of a dead run. They get no `last_wait`, since nobody saw it end."""
        self._db.execute(
            "UPDATE jobs SET status = 'cancelled', reason_kind = ?, reason = ?,"
            " waiting_since = NULL WHERE run = ? AND status IN ('pending', 'running')",
            (reason.kind.value, reason.text, run),
        )

    def delete_job(self, job: int) -> None:
        """Delete a job that has no attempts."""
        self._db.execute("DELETE FROM jobs WHERE id = ?", (job,))

    def set_cache(self, job: int, *, hit: str | None = None, miss: str | None = None) -> None:
        query = "UPDATE jobs SET cache_hit = ?, cache_miss = ? WHERE id = ?"
        self._db.execute(query, (hit, miss, job))

    def allow_failure(self, job: int) -> None:
        self._db.execute("UPDATE jobs SET allowed_failure = 1 WHERE id = ?", (job,))

    def set_plan(self, job: int, plan: bytes | None) -> None:
        self._db.execute("UPDATE jobs SET plan = ? WHERE id = ?", (plan, job))

    def put_attempt(self, job: int, record: AttemptResult) -> None:
        # An update in place writes fewer pages than a replacement does.
        query = "INSERT INTO attempts VALUES (?1, ?2, ?3) ON CONFLICT DO UPDATE SET record = ?3"
        text = msgspec.json.encode(_StoredAttempt(**asdict(record))).decode()
        self._db.execute(query, (job, record.number, text))

    def put_build(self, run: int, build: BuildResult) -> None:
        """Call before the run's end is stored, since only then is it read."""
        self.make_folder(run)
        (self.folder_of(run) / _BUILD_FILE).write_bytes(msgspec.json.encode(build))

    def put_usage(self, run: int, trace: UsageTrace) -> None:
        query = "INSERT OR REPLACE INTO usage VALUES (?, ?)"
        self._db.execute(query, (run, msgspec.msgpack.encode(trace)))

    def request_cancel(self, run: int) -> None:
        query = "UPDATE runs SET cancel_requested = cancel_requested + 1 WHERE id = ?"
        self._db.execute(query, (run,))

    def delete(self, run: int) -> None:
        self._db.execute(
            "DELETE FROM attempts WHERE job IN (SELECT id FROM jobs WHERE run = ?)", (run,)
        )
        self._db.execute("DELETE FROM jobs WHERE run = ?", (run,))
        self._db.execute("DELETE FROM usage WHERE run = ?", (run,))
        self._db.execute("DELETE FROM runs WHERE id = ?", (run,))

    def delete_folder(self, run: int) -> int:
        """Return the bytes that were freed."""
        import shutil  # Slow to import, and only `yurt gc` needs it.

        freed = 0
        for folder, _, files in os.walk(self.folder_of(run)):
            with suppress(OSError):  # Another gc is ahead of this one.
                freed += sum(os.lstat(f"{folder}/{name}").st_size for name in files)
        shutil.rmtree(self.folder_of(run), ignore_errors=True)
        return freed

    # Reading

    def _row(self, run: int, columns: str) -> Any:
        return self._db.execute(f"SELECT {columns} FROM runs WHERE id = ?", (run,)).fetchone()

    def requests_to_cancel(self, run: int) -> int:
        return int(self._row(run, "cancel_requested")[0])

    def cluster(self, run: int) -> str | None:
        return self._row(run, "cluster")[0] or None

    def id_prefix(self, run: int) -> str:
        return str(self._row(run, "token")[0])

    @decoding()
    def live(self, run: int) -> LiveRun:
        row = self._row(run, "owner, token, project, workspace, started, kind")
        owner, id_prefix, project, workspace, started, kind = row
        logs = str(self.folder_of(run)) if kind == Kind.RUN else None
        return LiveRun(run, Kind(kind), owner, id_prefix, project, Path(workspace), started, logs)

    @decoding()
    def jobs(self, run: int) -> dict[str, StoredJob]:
        rows = self._db.execute(
            "SELECT name, id, fingerprint, work, status, plan,"
            " (SELECT count(*) FROM attempts WHERE job = jobs.id), cache_hit,"
            " coalesce(ready, (SELECT coalesce(resumed, started) FROM runs WHERE id = ?1)),"
            " family, placeholder FROM jobs WHERE run = ?1",
            (run,),
        )
        return {
            name: StoredJob(job, fingerprint, work, Status(status), *rest)
            for name, job, fingerprint, work, status, *rest in rows
        }

    @decoding()
    def open_attempts(self, run: int) -> list[OpenAttempt]:
        rows = self._db.execute(
            "SELECT id, name, record FROM jobs JOIN attempts ON job = id"
            " WHERE run = ? AND json_extract(record, '$.outcome') IS NULL",
            (run,),
        )
        return [OpenAttempt(job, name, ATTEMPT.decode(text)) for job, name, text in rows]

    def without_end(self) -> list[RunResult]:
        """The runs that are under way, or whose process died."""
        # Asked directly, SQLite would read every run to save itself the sorting.
        return self.headers("id IN (SELECT id FROM runs WHERE ended IS NULL)", ())

    def unfinished(self, workspace: Path) -> list[RunResult]:
        """This workspace's runs whose process died."""
        runs = self.headers("workspace = ? AND ended IS NULL", (str(workspace),))
        return [run for run in runs if run.status is not Status.RUNNING]

    def beside(self, run: LiveRun, since: float) -> list[int]:
        """The workspace's other runs that were under way then or later, but for nested ones."""
        rows = self._db.execute(
            "SELECT id FROM runs WHERE workspace = ?2 AND kind = 'run' AND id != ?1"
            " AND coalesce(ended, ?3) >= ?3"
            " AND parent IS NOT ?1 AND id IS NOT (SELECT parent FROM runs WHERE id = ?1)",
            (run.id, str(run.workspace), since),
        )
        return [other for (other,) in rows]

    def recent(self, workspaces: Sequence[Path] | None, most: int) -> list[RunResult]:
        """Runs without their jobs, the newest first."""
        if workspaces is None:
            return self.headers("1", (), most)
        return self._newest_in(workspaces, "1", (), most)

    def latest(self, workspaces: Sequence[Path], wanted: RunQuery) -> RunResult | None:
        """The run that was last begun or resumed, without its jobs."""
        where, values = wanted.as_sql(workspaces)
        newest = self._newest_in(workspaces, where, values, 1)
        found = [(run.started.timestamp(), run) for run in newest]
        for workspace in set(workspaces):
            query = (
                "SELECT resumed, id FROM runs WHERE workspace = ? AND resumed IS NOT NULL"
                f" AND {where} ORDER BY resumed DESC LIMIT 1"
            )
            rows = self._db.execute(query, (str(workspace), *values)).fetchall()
            found += [(resumed, self.header(run)) for resumed, run in rows]
        return max(found, key=lambda pair: pair[0])[1] if found else None

    def _newest_in(
        self, workspaces: Sequence[Path], where: str, values: tuple[Any, ...], most: int
    ) -> list[RunResult]:
        found = [
            run
            for workspace in set(workspaces)
            for run in self.headers(f"workspace = ? AND {where}", (str(workspace), *values), most)
        ]
        return sorted(found, key=lambda run: -int(run.run))[:most]

    def header(self, run: int | str) -> RunResult:
        """The run without its jobs."""
        if found := self.headers("id = ?", (parse_id(str(run)),)):
            return found[0]
        raise InputError(f"there is no run '{run}'; 'yurt runs' lists them")

    @decoding()
    def status_counts(self, run: RunResult) -> Counter[Status]:
        """The run's jobs by status. A job that was running when its yurt died is pending."""
        row = self._row(int(run.run), "counts")
        stored = json.loads(row[0]) if row and row[0] else self._count_jobs(int(run.run))
        counts = Counter({Status(status): count for status, count in stored.items()})
        if run.killed:
            counts[Status.PENDING] += counts.pop(Status.RUNNING, 0)
        return +counts

    def _count_jobs(self, run: int) -> dict[str, int]:
        query = f"SELECT status, count(*) FROM jobs WHERE {_ANY_STATUS} AND run = ? GROUP BY status"
        return dict(self._db.execute(query, (run,)))

    def counts(self) -> dict[str, int]:
        """Runs by status."""
        query = "SELECT status, count(*) FROM runs WHERE ended IS NOT NULL GROUP BY status"
        counts = Counter[str](dict(self._db.execute(query)))
        counts.update(run.status.value for run in self.without_end())
        return counts

    def projects_built_in(self, workspaces: Iterable[Path]) -> set[str]:
        query = "SELECT DISTINCT project FROM runs WHERE workspace = ? AND kind = 'build'"
        return {name for path in workspaces for (name,) in self._db.execute(query, (str(path),))}

    def job_names(self, run: int) -> list[str]:
        return [name for (name,) in self._db.execute("SELECT name FROM jobs WHERE run = ?", (run,))]

    @decoding()
    def result(self, run: int | str) -> RunResult:
        result = self.header(run)
        folder = self.folder_of(int(run))
        result.jobs = list(read_jobs(self._db, folder, result, "run = ?", (int(run),)).values())
        if result.kind is Kind.BUILD and result.ended:
            with suppress(FileNotFoundError):  # The build's yurt died.
                text = (folder / _BUILD_FILE).read_bytes()
                result.build = msgspec.json.decode(text, type=BuildResult)
        return result

    @decoding()
    def usage(self, run: int) -> UsageTrace | None:
        row = self._db.execute("SELECT trace FROM usage WHERE run = ?", (run,)).fetchone()
        return msgspec.msgpack.decode(row[0], type=UsageTrace) if row else None

    @decoding()
    def headers(self, where: str, values: tuple[Any, ...], most: int = -1) -> list[RunResult]:
        """The runs that meet a condition, without their jobs; the newest first."""
        query = f"SELECT * FROM runs WHERE {where} ORDER BY id DESC LIMIT {most}"
        return [self._header(row) for row in named_rows(self._db, query, values).fetchall()]

    def _header(self, row: sqlite3.Row) -> RunResult:
        status, ended, killed = row["status"], row["ended"], row["killed"]
        if ended is None and not is_alive(self._folder / "owners" / row["owner"]):
            # The run may have ended properly since the row was read.
            status, ended = self._row(row["id"], "status, ended") or (status, ended)
            if not ended:
                status, killed = Status.FAILED, True
        return RunResult(
            run=str(row["id"]),
            status=Status(status),
            kind=Kind(row["kind"]),
            project=row["project"],
            workspace=row["workspace"],
            file=row["file"],
            engine=row["engine"],
            vars=json.loads(row["vars"]),
            selection=json.loads(row["selection"]),
            args=json.loads(row["args"] or "null"),
            only=bool(row["only_named"]),
            started=datetime.fromtimestamp(row["started"], UTC),
            ended=moment(ended),
            resumed=moment(row["resumed"]),
            killed=bool(killed),
        )


def parse_id(text: str) -> int | None:
    """A run's id, if the text has the form of one that SQLite can hold."""
    return int(text) if text.isascii() and text.isdigit() and len(text) < 19 else None

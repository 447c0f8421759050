import json
import os
import shutil
import sqlite3
import subprocess
import sys
from contextlib import closing, nullcontext

import pytest

import yurt
from tests.rigs.in_process import yurt_in_process
from tests.rigs.needs import ROOT
from yurt.model.results import UsageTrace, Waits
from yurt.pools import rosters
from yurt.store import database, locks
from yurt.store.schema import MIGRATIONS
from yurt.store.store import Store


def test_an_older_store_is_migrated_with_its_rows(tmp_path):
    with Store(tmp_path) as store:
        store.runs.put_usage(1, UsageTrace(capacity_bytes=1, capacity_cpu=1))
    later = (*MIGRATIONS, ("ALTER TABLE usage ADD COLUMN note TEXT DEFAULT 'new'",))
    with closing(database.connect(tmp_path, later)) as db:
        assert db.execute("SELECT run, note FROM usage").fetchall() == [(1, "new")]
        assert db.execute("PRAGMA user_version").fetchone() == (len(later),)


def test_a_migration_that_fails_changes_nothing(tmp_path):
    database.connect(tmp_path).close()
    with pytest.raises(yurt.YurtError):
        database.connect(tmp_path, (*MIGRATIONS, ("DROP TABLE usage", "NOT SQL")))
    with Store(tmp_path) as store:
        assert store.runs.usage(1) is None


def test_a_newer_store_is_refused_untouched(work):
    database.connect(work.state).close()
    with closing(sqlite3.connect(file := work.state / database.FILE_NAME)) as db:
        db.execute("PRAGMA user_version = 999")
    before = file.read_bytes()
    work.jobs(a={"run": "touch ran"})
    done = work.yurt("run")
    assert done.returncode == 3
    assert "from a newer yurt" in done.stderr
    assert file.read_bytes() == before
    assert not (work / "ran").exists()


def test_a_damaged_store_gets_a_way_out(work):
    work.state.mkdir()
    (work.state / database.FILE_NAME).write_text("not a database" * 100)
    done = yurt_in_process(work, "runs")
    assert done.returncode == 3
    assert "move it aside" in done.stderr


@pytest.mark.parametrize(
    "fixture", sorted(ROOT.glob("tests/fixtures/format-*")), ids=lambda path: path.name
)
def test_what_a_release_stored_opens_whole(work, fixture):
    shutil.copytree(fixture / "state", work.state)
    shutil.copy(fixture / "yurt.yaml", work.path)
    with closing(sqlite3.connect(work.state / database.FILE_NAME)) as db:
        db.executescript((fixture / "yurt.sql").read_text())

    def assert_within(then, now):
        """A later release may add keys."""
        if isinstance(then, dict):
            for key, value in then.items():
                assert_within(value, now[key])
        elif isinstance(then, list):
            for pair in zip(then, now, strict=True):
                assert_within(*pair)
        else:
            assert now == then

    shown = yurt_in_process(work, "show", "1", "--json").stdout.replace(f"{work.state}/", "")
    assert_within(json.loads((fixture / "run.json").read_text()), json.loads(shown))
    assert yurt_in_process(work, "logs", "fails", "--run=1").stdout == "broken\n"
    assert work.run("--dry-run").jobs["grows"]["memory_bytes"] > 30 * 2**20
    (roster,) = (work.state / "pools/rosters").iterdir()
    assert [slot.generation for slot in rosters.decode(roster.read_bytes()).slots] == [1, 1]
    assert work.yurt("pool", "status", "zk").stdout == "zk is down\n"

    with closing(sqlite3.connect(work.state / database.FILE_NAME)) as db, db:
        db.execute(
            "UPDATE runs SET workspace = ?, file = ? WHERE id = 1",
            (str(work.path), str(work / "yurt.yaml")),
        )
    resumed = work.run("--resume")
    assert [len(resumed.outcomes(job)) for job in resumed.jobs] == [2, 1, 1, 4], resumed


@pytest.mark.slow
def test_work_that_a_release_queued_is_carried_out(work):
    stored = ROOT / "tests/fixtures/format-5/queued"
    (work.state / "queue").mkdir(parents=True)
    shutil.copy(stored / "submission", work.state / "queue/1")
    with closing(sqlite3.connect(work.state / database.FILE_NAME)) as db:
        db.executescript((stored / "yurt.sql").read_text())
    waited = work.yurt("wait", "1")
    assert (waited.returncode, "told succeeded" in waited.stderr) == (0, True)
    assert work.yurt("logs", "--run=1").stdout == "kept /\n"


def test_format_4_converts_what_earlier_formats_left_out(tmp_path):
    with closing(sqlite3.connect(tmp_path / database.FILE_NAME)) as db:
        db.executescript((ROOT / "tests/fixtures/format-2/yurt.sql").read_text())
    with closing(database.connect(tmp_path, MIGRATIONS[:3])) as db:
        db.executescript("""
            UPDATE attempts SET record = json_remove(record, '$.outcome') WHERE job = 3;
            UPDATE jobs SET fingerprint = 'work:whole' WHERE name = 'fails';
            INSERT INTO scalings VALUES ('event', 5, '{}', NULL);
        """)
    with Store(tmp_path) as store:
        stored, result = store.runs.jobs(1)["fails"], store.runs.result(1)
        assert (stored.work, stored.fingerprint) == ("work", "whole")
        assert store.history.scalings("any", None, 0, 9, 9) == ["{}"]
    assert result.job("learned[n=2]").attempts[0].outcome == "lost"
    first = result.job("grows").attempts[0]
    assert first.waits == Waits()
    assert abs((result.job("grows").ready - first.started).total_seconds()) < 0.002


def test_the_writer_is_looked_for_only_once_commits_have_stopped(tmp_path, monkeypatch):
    monkeypatch.setattr(database, "_commits_seen", {})
    monkeypatch.setattr(locks, "writer_of", lambda _: os.getpid())
    with closing(database.connect(tmp_path)) as db, closing(database.connect(tmp_path)) as rival:
        db.execute("PRAGMA busy_timeout = 0")
        names_writer = []
        for has_committed in (True, True, False):
            if has_committed:
                rival.execute("INSERT INTO usage (trace) VALUES ('')")
                rival.commit()
                database.transaction(rival)
            with pytest.raises(database.Locked) as locked:
                database.transaction(db, patience=0)
            names_writer.append(str(os.getpid()) in str(locked.value))
    assert names_writer == [False, False, True]


HOLDER = """
import sqlite3, sys, time
db = sqlite3.connect(sys.argv[1], isolation_level=None)
db.execute("BEGIN IMMEDIATE")
print(flush=True)
while time.process_time() < 1:
    pass
sys.stdin.read(int(sys.argv[2]))
"""


@pytest.mark.parametrize("is_yurt", [True, False])
def test_a_writer_outwaits_a_yurt_that_is_slow_but_not_another_program(tmp_path, is_yurt):
    (script := tmp_path / ("yurt" if is_yurt else "other")).write_text(HOLDER)
    command = [sys.executable, script, tmp_path / database.FILE_NAME, "0" if is_yurt else "1"]
    with (
        closing(database.connect(tmp_path)) as db,
        subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder,
    ):
        holder.stdout.readline()
        with nullcontext() if is_yurt else pytest.raises(database.Locked, match=str(holder.pid)):
            assert database.transaction(db, patience=0.6).in_transaction

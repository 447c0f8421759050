"""Putting outputs back never corrupts a database, or takes away all that is left of an input."""

import os
import sqlite3
import sys
from contextlib import closing

import pytest

from tests.rigs.results import tries

TWICE = [{"when": "exit", "attempts": 2}]
LOAD = """
import os, sqlite3
db = sqlite3.connect("db")
db.execute("pragma cache_size = 1")
db.executemany("insert into t values (?)", [("a" * 200,)] * 300)
db.commit()
db.execute("update t set x = x || 'b'")
if os.environ["YURT_ATTEMPT"] == "1":
    os._exit(1)
db.commit()
db.close()
"""
ARCHIVE = "mkdir -p out; for f in $(ls inbox); do cat inbox/$f >out/$f; {} inbox/$f; done"


@pytest.mark.parametrize("mode", ["delete", "wal"])
@pytest.mark.parametrize("retry", [TWICE, []], ids=["retry", "resume"])
def test_a_database_is_put_back_with_its_journals(run, work, mode, retry):
    with closing(sqlite3.connect(work / "db")) as db:
        db.executescript(
            f"pragma journal_mode = {mode}; create table t (x); create index i on t (x)"
        )
    (work / "load.py").write_text(LOAD)
    script = f"echo $YURT_ATTEMPT >>db.log; {sys.executable} -S load.py"
    work.jobs(load={"outputs": ["db"], "retry": retry, "run": script})
    assert run().ok or run(resume=True).ok
    with closing(sqlite3.connect(work / "db")) as db:
        assert db.execute("pragma integrity_check").fetchall() == [("ok",)]
        assert db.execute("select count(*) from t").fetchall() == [(300,)]
    assert work.lines("db.log") == ["1", "2"]


def test_a_journal_stays_with_a_database_that_was_edited(run, work):
    script = "[ $YURT_ATTEMPT = 2 ] || { echo job | tee db >db-wal; false; }"
    work.jobs(load={"outputs": ["db"], "run": script})
    run()
    (work / "db").write_text("edited\n")
    assert (run(resume=True).ok, (work / "db-wal").exists()) == (True, True)


@pytest.fixture
def archiver(work):
    (work / "inbox").mkdir()
    (work / "inbox/a").write_text("only copy\n")
    return {"inputs": ["inbox"], "outputs": ["out"]}


@pytest.mark.parametrize(("use_up", "how"), [("rm", "disappeared"), (": >", "changed")])
def test_a_job_that_used_up_an_input_waits_until_that_is_restored(run, work, archiver, use_up, how):
    script = f"{ARCHIVE.format(use_up)}; [ $YURT_ATTEMPT = 2 ]"
    work.jobs(a=archiver | {"retry": TWICE, "run": script})
    for resume in (False, True):
        result = run(resume=resume)
        assert (tries(result), work.read("out/a")) == ({"a": 1}, "only copy\n")
        assert f"its input inbox/a {how} while it ran" in result.job("a").reason
    (work / "inbox/a").write_text("again\n")
    assert (run(resume=True).ok, work.read("out/a")) == (True, "again\n")


def test_nor_is_such_a_success_undone(run, work, archiver):
    work.jobs(a=archiver | {"run": ARCHIVE.format("rm")}, b={"needs": "a", "run": "test -e fixed"})
    run()
    (work / "fixed").touch()
    assert "inbox/a disappeared" in run(resume=True).job("a").reason
    assert work.read("out/a") == "only copy\n"


def test_caches_outputs_and_kept_work_are_no_obstacle(run, work, archiver):
    files = ["src/__pycache__/a", "src/.tool/a", "src/.tool/CACHEDIR.TAG", "src/made", "src/same"]
    for path in files:
        (work / path).parent.mkdir(parents=True, exist_ok=True)
        (work / path).touch()
    fails_once = "[ $YURT_ATTEMPT = 2 ]"
    script = f"touch src/same; echo | tee -a {' '.join(files[:-1])}; {fails_once}"
    keeps = {"keep_outputs": True, "run": f"{ARCHIVE.format('rm')}; {fails_once}"}
    work.jobs(
        a={"inputs": ["src"], "outputs": ["src/made"], "retry": TWICE, "run": script},
        b=archiver | keeps | {"retry": TWICE},
    )
    assert (run().ok, os.listdir(work / "out")) == (True, ["a"])


def test_an_input_may_be_deleted_before_a_resume(run, work, archiver):
    (work / "inbox/bad").touch()
    work.jobs(a=archiver | {"run": f"{ARCHIVE.format('test -s')}"})
    assert not run().ok
    (work / "inbox/bad").unlink()
    assert (run(resume=True).ok, os.listdir(work / "out")) == (True, ["a"])


def test_a_resume_says_once_that_an_attempt_made_no_copies(run, work, caplog):
    work.jobs(a={"outputs": ["rows"], "run": "echo row >>rows; [ $YURT_ATTEMPT = 3 ]"})
    run()
    (work.state / "runs/1/1.files").unlink()
    assert (run(resume=True).ok, run(resume=True).ok) == (False, True)
    assert caplog.text.count("a: cannot put back rows") == 1

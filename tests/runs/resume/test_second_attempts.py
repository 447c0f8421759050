"""Putting outputs back never corrupts a database, or takes away what nothing can make again."""

import os
import re
import sqlite3
import sys
from contextlib import closing

import pytest

from tests.rigs.results import tries
from tests.rigs.workspace import await_file
from yurt.runs.resume import attempts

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


def test_a_change_counts_though_its_time_is_ahead_of_the_coarse_clock(
    run, work, archiver, monkeypatch
):
    began = attempts.file_time()
    monkeypatch.setattr(attempts, "file_time", lambda: began)
    work.jobs(a=archiver | {"retry": TWICE, "run": f"{ARCHIVE.format(': >')}; false"})
    assert "its input inbox/a changed while it ran" in run().job("a").reason


def test_a_success_that_used_up_an_input_is_not_undone(run, work, archiver):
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


def test_a_removed_output_may_have_been_the_only_copy(run, work, caplog):
    (work / "in").write_text("only a\n")
    script = "mkdir out; [ ! -e in ] || { sed -i s/a/b/ in; mv in out; false; }"
    work.jobs(a={"outputs": ["out"], "retry": TWICE, "run": script})
    run()
    copies = re.search("removed out/in for the retry; copies are in (.*)", caplog.text)[1]
    assert (work / copies / "out/in").read_text() == "only b\n"


def test_checkpoints_and_the_last_attempts_files_stay(run, work):
    fails = {"run": "echo $YURT_ATTEMPT >>$YURT_JOB; exit 1", "retry": TWICE}
    work.jobs(
        kept=fails | {"keep_outputs": True, "outputs": ["kept"]},
        reset=fails | {"outputs": ["reset"]},
    )
    run()
    assert (work.lines("kept"), work.lines("reset")) == (["1", "2"], ["2"])


def test_what_a_neighbour_made_in_a_shared_folder_stays(run, work):
    fails_once = f"touch began; {await_file('dist/theirs')}; [ $YURT_ATTEMPT = 2 ]"
    writes = f"{await_file('began')}; mkdir dist; echo >dist/theirs"
    work.jobs(
        a={"outputs": ["dist"], "retry": TWICE, "run": fails_once},
        b={"outputs": ["dist"], "run": writes},
    )
    assert (run().ok, work.read("dist/theirs")) == (True, "\n")


def test_an_output_whose_name_is_not_utf8_is_put_back_on_a_resume(run, work):
    (work / "out").mkdir()
    (odd := work / os.fsdecode(b"out/\xff")).write_text("old\n")
    work.jobs(a={"outputs": ["out"], "run": "echo row | tee -a out/*; [ $YURT_ATTEMPT = 2 ]"})
    assert (run().ok, run(resume=True).ok, odd.read_text()) == (False, True, "old\nrow\n")

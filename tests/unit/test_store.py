import sqlite3
from contextlib import closing

import pytest

import yurt
from yurt.store import database
from yurt.store.schema import MIGRATIONS
from yurt.store.store import Store


def test_an_older_store_is_migrated_with_its_rows(tmp_path):
    with Store(tmp_path) as store:
        store.sizes.put("shop", "build", b"history")
    later = (*MIGRATIONS, ("ALTER TABLE sizes ADD COLUMN note TEXT DEFAULT 'new'",))
    with closing(database.connect(tmp_path, later)) as db:
        assert db.execute("SELECT history, note FROM sizes").fetchall() == [(b"history", "new")]
        assert db.execute("PRAGMA user_version").fetchone() == (len(later),)


def test_a_migration_that_fails_changes_nothing(tmp_path):
    database.connect(tmp_path).close()
    with pytest.raises(yurt.YurtError):
        database.connect(tmp_path, (*MIGRATIONS, ("DROP TABLE sizes", "NOT SQL")))
    with Store(tmp_path) as store:
        assert store.sizes.names("shop") == []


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
    done = work.yurt("runs")
    assert done.returncode == 3
    assert "move it aside" in done.stderr

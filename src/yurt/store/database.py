"""Opening, upgrading and writing to the SQLite file."""

import fcntl
import logging
import os
import sqlite3
import time
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from datetime import UTC, datetime
from pathlib import Path

from yurt.base.errors import YurtError
from yurt.store.damage import decoding
from yurt.store.schema import MIGRATIONS, Migrations

FILE_NAME = "yurt.db"
BUSY_SECONDS = 60
_TRY_MILLISECONDS = 100
_PATH_QUERY = "SELECT file FROM pragma_database_list"
_OUTSIDE_CAUSES = tuple(
    f"SQLITE_{name}" for name in ("CANTOPEN", "FULL", "IOERR", "NOMEM", "PERM", "READONLY")
)
# By a connection's id: SQLite's count of others' commits, when it last found the store locked.
_commits_seen: dict[int, int] = {}

_log = logging.getLogger(__name__)


def default_state_dir() -> Path:
    if chosen := os.environ.get("YURT_STATE_DIR"):
        return Path(chosen)
    states = os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state"
    return Path(states, "yurt")


def connect(folder: Path, migrations: Migrations = MIGRATIONS) -> sqlite3.Connection:
    path = folder / FILE_NAME
    # SQLite's message about a damaged schema may itself be no text.
    with explained(folder), decoding():
        # Logs may hold secrets.
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        if path.exists() and not (os.access(path, os.W_OK) and os.access(folder, os.W_OK)):
            return _snapshot(path, migrations)
        if _stored_version(path, len(migrations)) < len(migrations):
            _upgrade(path, migrations)
        db = sqlite3.connect(path, timeout=BUSY_SECONDS, isolation_level=None)
        # With a write-ahead log, this loses nothing when a process dies, and stays whole when
        # the machine does.
        db.execute("PRAGMA synchronous = NORMAL")
        db.execute("PRAGMA wal_autocheckpoint = 2000")
        # After the first read, only writes can be kept waiting, and `transaction` retries those.
        _version(db, path, len(migrations))
        db.execute(f"PRAGMA busy_timeout = {_TRY_MILLISECONDS}")
    return db


def copy_of(folder: Path) -> sqlite3.Connection:
    """A read-only copy in memory, for a disk that is too full for `connect`."""
    path = folder / FILE_NAME
    with explained(folder), decoding():
        try:
            return _snapshot(path, MIGRATIONS)
        except sqlite3.OperationalError:
            return _snapshot(path, MIGRATIONS, is_alone=True)


def _reader(path: Path, mode: str = "mode=ro") -> closing[sqlite3.Connection]:
    # Read-only, so that closing it does not fold a newer release's log into its file.
    return closing(sqlite3.connect(f"{path.as_uri()}?{mode}", uri=True, timeout=BUSY_SECONDS))


def _stored_version(path: Path, newest: int) -> int:
    if not path.exists():
        return 0
    with _reader(path) as db:
        return _version(db, path, newest)


def _version(db: sqlite3.Connection, path: Path, newest: int) -> int:
    version: int = db.execute("PRAGMA user_version").fetchone()[0]
    if version > newest:
        raise YurtError(
            f"{path} is from a newer yurt (format {version}; this one knows up to {newest}) and "
            "was left untouched; upgrade yurt, or set YURT_STATE_DIR to another folder"
        )
    return version


def _snapshot(path: Path, migrations: Migrations, *, is_alone: bool = False) -> sqlite3.Connection:
    """A store that cannot be written can still be read, through a copy that can be upgraded."""
    db = sqlite3.connect(":memory:", isolation_level=None)
    # SQLite would try to make a write-ahead log, unless told that the file cannot change.
    mode = "mode=ro" if os.path.exists(f"{path}-wal") else "immutable=1"
    with _reader(path, "mode=rw" if is_alone else mode) as stored:
        if is_alone:  # SQLite then keeps the log's index in memory, and not in a new file.
            stored.execute("PRAGMA locking_mode = EXCLUSIVE")
        stored.backup(db)
    _migrate(db, path, migrations)
    db.execute("PRAGMA query_only = ON")
    return db


def _upgrade(path: Path, migrations: Migrations) -> None:
    # SQLite does not wait for a rival when it switches to a write-ahead log.
    with (path.parent / "upgrade.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        with closing(sqlite3.connect(path, timeout=BUSY_SECONDS, isolation_level=None)) as db:
            db.execute("PRAGMA page_size = 2048")  # The least that holds an attempt's row whole.
            db.execute("PRAGMA journal_mode = WAL")
            _migrate(db, path, migrations)


def _migrate(db: sqlite3.Connection, path: Path, migrations: Migrations) -> None:
    with transaction(db):
        version = _version(db, path, len(migrations))
        for number, steps in enumerate(migrations[version:], version + 1):
            _log.debug("migrating %s to format %d", path, number)
            for step in steps:
                if isinstance(step, str):
                    db.execute(step)
                else:
                    step(db, path.parent)
            db.execute(f"PRAGMA user_version = {number}")


class Locked(sqlite3.OperationalError):
    sqlite_errorname = "SQLITE_BUSY"

    def __init__(self, pid: int | None) -> None:
        super().__init__("the database is locked" + (f" by process {pid}" if pid else ""))


def transaction(db: sqlite3.Connection, *, patience: float = BUSY_SECONDS) -> sqlite3.Connection:
    """Begin a transaction. The `with` block commits it, or rolls it back after an error.

    Raises Locked once nothing has moved for `patience` seconds. On an overloaded machine, one
    process among many may have to wait for longer than that while others write.
    """
    before, give_up = None, 0.0
    while not _begin(db):
        commits, writer, work = db.execute("PRAGMA data_version").fetchone()[0], None, None
        # Finding the writer is costly in a crowd, and needless while commits go on.
        if commits == _commits_seen.pop(id(db), None):
            from yurt.store import locks

            path = Path(db.execute(_PATH_QUERY).fetchone()[0])
            writer = locks.writer_of(path)
            with locks.continued(writer, path.parent):
                if _begin(db):
                    break
            work = locks.work_done(writer, path.parent)
        _commits_seen[id(db)] = commits
        if (commits, work) != before:
            before, give_up = (commits, work), time.monotonic() + patience
        if time.monotonic() >= give_up:
            raise Locked(writer)
    return db


def _begin(db: sqlite3.Connection) -> bool:
    try:
        db.execute("BEGIN IMMEDIATE")
    except sqlite3.OperationalError as error:
        if not error.sqlite_errorname.startswith("SQLITE_BUSY"):
            raise
        return False
    return True


def named_rows(db: sqlite3.Connection, query: str, values: Sequence[object]) -> sqlite3.Cursor:
    cursor = db.cursor()
    cursor.row_factory = sqlite3.Row
    return cursor.execute(query, values)


def moment(unix_time: float | None) -> datetime | None:
    return None if unix_time is None else datetime.fromtimestamp(unix_time, UTC)


@contextmanager
def explained(folder: Path) -> Iterator[None]:
    """Turn a failure of the store into a message with a way out."""
    try:
        yield
    except (sqlite3.Error, OSError) as error:
        raise store_error(folder, error) from error


def store_error(folder: Path, error: sqlite3.Error | OSError) -> YurtError:
    cause = error.strerror if isinstance(error, OSError) else str(error)
    if path := getattr(error, "filename", None):
        cause = f"{path}: {cause}" if str(path) != str(folder) else cause
    name = getattr(error, "sqlite_errorname", None) or ""
    if isinstance(error, OSError) or name.startswith(_OUTSIDE_CAUSES):
        fix = "check its permissions and free space, or set YURT_STATE_DIR to another folder"
    elif name.startswith(("SQLITE_BUSY", "SQLITE_LOCKED", "SQLITE_PROTOCOL")):
        fix = "another process keeps it locked"
    else:
        fix = f"it is damaged: restore {FILE_NAME} from a backup, or move it aside to start afresh"
    return YurtError(f"cannot use the state in {folder}: {cause}; {fix}")

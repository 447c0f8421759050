"""What this machine's servers have seen and done of pools and Nomad groups.

A scope keeps apart pools of the same name. It is empty for Nomad groups.
"""

import sqlite3
import time
from collections import deque
from contextlib import suppress
from enum import StrEnum

from msgspec import Struct

from yurt.store.database import Locked, decoding, transaction

EVENTS_KEPT_SECONDS = 7 * 24 * 3600
MOST_UNSTORED = 50_000


class EventKind(StrEnum):
    SCALED = "scaled"
    FAILED = "failed"
    BY_HAND = "by_hand"
    HELD = "held"
    DRY_RUN = "dry_run"
    NO_DATA = "no_data"
    REFUSED_EDIT = "refused_edit"
    EDITED = "edited"
    RESTARTED = "restarted"
    DOWN = "down"


class PoolEvent(Struct, frozen=True):
    subject: str
    """A pool or a Nomad group. Empty if it concerns all the pools of the file."""
    time: float
    kind: EventKind
    text: str


class History:
    def __init__(self, db: sqlite3.Connection) -> None:
        self._db = db
        self._events = deque[tuple[object, ...]](maxlen=MOST_UNSTORED)
        self._readings = deque[tuple[object, ...]](maxlen=MOST_UNSTORED)

    def add_scaling(self, scope: str, event: str, at: float, record: str) -> None:
        with transaction(self._db):
            self._db.execute("INSERT INTO scalings VALUES (?, ?, ?, ?)", (event, at, record, scope))
            self._db.execute("DELETE FROM scalings WHERE time < ?", (at - EVENTS_KEPT_SECONDS,))

    def scalings(
        self, scope: str, group: str | None, since: float, before: float, most: int
    ) -> list[str]:
        """Those of the scope's pools and of Nomad groups, the newest first."""
        rows = self._db.execute(
            "SELECT record FROM scalings WHERE scope IN (?1, '') AND time >= ?3 AND time < ?4"
            " AND (?2 IS NULL OR json_extract(record, '$.group') = ?2) ORDER BY time DESC LIMIT ?5",
            (scope, group, since, before, most),
        )
        return [record for (record,) in rows]

    def add_event(self, scope: str, event: PoolEvent) -> None:
        """It may be added twice."""
        self._events.append((scope, event.subject, event.time, event.kind.value, event.text))

    def add_reading(
        self, scope: str, subject: str, at: float, expires: float, record: bytes
    ) -> None:
        self._readings.append((scope, subject, at, expires, record))

    def flush(self) -> None:
        """Store the events and readings in one transaction, unless that would mean waiting."""
        if not (self._events or self._readings):
            return
        now = time.time()
        with suppress(Locked), transaction(self._db, patience=0):
            self._db.executemany(
                "INSERT OR IGNORE INTO events (scope, subject, time, kind, text)"
                " VALUES (?, ?, ?, ?, ?)",
                self._events,
            )
            self._db.executemany("REPLACE INTO readings VALUES (?, ?, ?, ?, ?)", self._readings)
            self._db.execute("DELETE FROM readings WHERE expires < ?", (now,))
            self._db.execute("DELETE FROM events WHERE time < ?", (now - EVENTS_KEPT_SECONDS,))
            self._events.clear()
            self._readings.clear()

    @decoding()
    def events(self, scope: str, subject: str | None, before: float, most: int) -> list[PoolEvent]:
        """The newest first. With no subject, those of the scope's pools and of Nomad groups."""
        where = "+scope IN (?1, '')" if subject is None else "scope = ?1 AND subject IN (?2, '')"
        rows = self._db.execute(
            f"SELECT subject, time, kind, text FROM events WHERE {where} AND time < ?3"
            " ORDER BY time DESC LIMIT ?4",
            (scope, subject, before, most),
        )
        return [PoolEvent(name, at, EventKind(kind), text) for name, at, kind, text in rows]

    def readings(self, scope: str, subject: str, since: float) -> list[bytes]:
        """The oldest first."""
        query = (
            "SELECT record FROM readings WHERE scope = ? AND subject = ? AND time >= ?"
            " ORDER BY time"
        )
        return [record for (record,) in self._db.execute(query, (scope, subject, since))]

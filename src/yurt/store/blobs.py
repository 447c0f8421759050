"""Tables whose rows are values that only their callers understand."""

import sqlite3


class Sizes:
    """What has been learned of each job."""

    def __init__(self, db: sqlite3.Connection) -> None:
        self._db = db

    def get(self, project: str, job: str) -> bytes | None:
        query = "SELECT history FROM sizes WHERE project = ? AND job = ?"
        row = self._db.execute(query, (project, job)).fetchone()
        return row[0] if row else None

    def put(self, project: str, job: str, history: bytes) -> None:
        self._db.execute(
            "INSERT INTO sizes VALUES (?, ?, ?)"
            " ON CONFLICT DO UPDATE SET history = excluded.history",
            (project, job, history),
        )

    def names(self, project: str) -> list[str]:
        query = "SELECT job FROM sizes WHERE project = ? ORDER BY job"
        return [name for (name,) in self._db.execute(query, (project,))]

    def delete(self, project: str, job: str) -> None:
        self._db.execute("DELETE FROM sizes WHERE project = ? AND job = ?", (project, job))


class NoSizes(Sizes):
    """For commands with no name, which have nothing in common."""

    def __init__(self) -> None: ...

    def get(self, project: str, job: str) -> None: ...

    def put(self, project: str, job: str, history: bytes) -> None: ...

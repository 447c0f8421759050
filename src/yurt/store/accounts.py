"""The ledger's rows: what each yurt process holds of the machine, and what it waits for."""

import sqlite3


class Accounts:
    def __init__(self, db: sqlite3.Connection) -> None:
        self._db = db

    def others(self, owner: str, share: str) -> dict[str, bytes]:
        query = "SELECT owner, account FROM ledger WHERE share = ? AND owner != ?"
        return dict(self._db.execute(query, (share, owner)))

    def get(self, owner: str) -> tuple[str, bytes] | None:
        """An owner's share and account."""
        query = "SELECT share, account FROM ledger WHERE owner = ?"
        return next(self._db.execute(query, (owner,)), None)

    def put(self, owner: str, share: str, account: bytes) -> None:
        self._db.execute("INSERT OR REPLACE INTO ledger VALUES (?, ?, ?)", (owner, share, account))

    def delete(self, owner: str) -> None:
        self._db.execute("DELETE FROM ledger WHERE owner = ?", (owner,))

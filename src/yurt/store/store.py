"""The state folder as a whole."""

import sqlite3
import traceback
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Self

import msgspec

from yurt.base.errors import InputError
from yurt.base.printing import printable
from yurt.store import database
from yurt.store.accounts import Accounts
from yurt.store.damage import BadRow
from yurt.store.database import BUSY_SECONDS
from yurt.store.queue import QueueRows
from yurt.store.runs import Runs

if TYPE_CHECKING:
    from yurt.store.held_outputs import HeldOutputs
    from yurt.store.history import History
    from yurt.store.learned import Learned
    from yurt.store.search import Search


class Store:
    """Use in a `with` block, which closes the store and explains any failure of SQLite."""

    def __init__(self, folder: Path | None = None, *, in_memory: bool = False) -> None:
        """`in_memory` gives a read-only copy, for which the disk needs no room."""
        self.folder = (folder or database.default_state_dir()).absolute()
        self.owners = self.folder / "owners"
        self._db = (database.copy_of if in_memory else database.connect)(self.folder)
        self.runs = Runs(self._db, self.folder)
        self.ledger = Accounts(self._db)
        self.queue = QueueRows(self._db)

    # The other tables are imported late, since many commands need none of them.

    def learned(self, project: str) -> "Learned":
        from yurt.store.learned import Learned

        return Learned(self._db, project)

    def held_outputs(self, run: int) -> "HeldOutputs":
        from yurt.store.held_outputs import HeldOutputs

        return HeldOutputs(self._db, run)

    @cached_property
    def search(self) -> "Search":
        from yurt.store.search import Search

        return Search(self._db, self.runs)

    @cached_property
    def history(self) -> "History":
        from yurt.store.history import History

        return History(self._db)

    def transaction(self, *, patience: float = BUSY_SECONDS) -> AbstractContextManager[object]:
        return database.transaction(self._db, patience=patience)

    @contextmanager
    def durable_transaction(self) -> Iterator[None]:
        """Not even a power cut loses it once it has been committed."""
        self._db.execute("PRAGMA synchronous = FULL")
        try:
            with self.transaction():
                yield
        finally:
            self._db.execute("PRAGMA synchronous = NORMAL")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._db.close()
        self.runs.pins.close()
        if isinstance(error, UnicodeEncodeError):
            text = printable(error.object)
            raise InputError(f"yurt cannot store {text}, which is not UTF-8; rename it") from None
        if isinstance(error, msgspec.DecodeError):  # A plan or an account is damaged.
            error = BadRow(error)
        if isinstance(error, UnicodeDecodeError) and _arose_in_store(error):
            error = BadRow(error)  # SQLite's own message quotes a damaged name.
        if isinstance(error, sqlite3.Error):
            raise database.store_error(self.folder, error) from error


def _arose_in_store(error: Exception) -> bool:
    *_, (frame, _) = traceback.walk_tb(error.__traceback__)
    return bool(frame.f_globals["__package__"] == __package__)

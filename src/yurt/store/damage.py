"""Turns a stored value that cannot be decoded into an error of the store."""

import sqlite3
from collections.abc import Iterator
from contextlib import contextmanager


class BadRow(sqlite3.DatabaseError):
    """SQLite keeps no checksums, so damage inside a value shows only when it is decoded."""

    def __init__(self, cause: Exception) -> None:
        super().__init__(f"a stored value cannot be read ({cause!s:.100})")


@contextmanager
def decoding() -> Iterator[None]:
    try:
        yield
    except UnicodeEncodeError:  # The fault is in a value that was asked for, not a stored one.
        raise
    # A row raises IndexError if the name of one of its columns is damaged.
    except (ValueError, TypeError, OverflowError, IndexError) as error:
        raise BadRow(error) from error

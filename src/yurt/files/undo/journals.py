"""The files that SQLite and DuckDB keep beside a database. They count as part of that output.

A database with a journal from another moment is corrupt. The endings are a fixed list, since
`report.md` beside the output `report` may well be somebody else's.
"""

import os
from collections.abc import Iterable

ENDINGS = ("-journal", "-wal", "-shm", ".wal")
_SHARED_MEMORY = b"-shm"


def journals_of(outputs: Iterable[str]) -> list[str]:
    """Patterns, as the outputs are."""
    return [output + ending for output in outputs if output != "." for ending in ENDINGS]


def with_journals(outputs: Iterable[str]) -> list[str]:
    named = list(outputs)
    return named + journals_of(named)


def database_of(path: bytes) -> bytes:
    """The path itself, unless it is that of a journal."""
    for ending in map(os.fsencode, ENDINGS):
        if path.endswith(ending):
            return path.removesuffix(ending)
    return path


def holds_data(path: bytes) -> bool:
    """SQLite's shared memory is only an index, which even a reader rewrites."""
    return not path.endswith(_SHARED_MEMORY)

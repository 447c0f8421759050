"""The files that SQLite and DuckDB keep beside a database. They count as part of that output.

A database with a journal from another moment is corrupt. The endings are a fixed list, since
`report.md` beside the output `report` may well be somebody else's.
"""

from collections.abc import Iterable

ENDINGS = ("-journal", "-wal", "-shm", ".wal")


def journals_of(outputs: Iterable[str]) -> list[str]:
    return [output + ending for output in outputs if output != "." for ending in ENDINGS]


def with_journals(outputs: Iterable[str]) -> list[str]:
    named = list(outputs)
    return named + journals_of(named)


def database_of(path: str) -> str:
    """The database that a journal belongs to. Any other path stays as it is."""
    for ending in ENDINGS:
        if path.endswith(ending):
            return path.removesuffix(ending)
    return path


def holds_data(path: str) -> bool:
    """SQLite's shared memory is only an index, which even a reader rewrites."""
    return not path.endswith("-shm")

"""Whose a path is, when jobs that ran at the same time have outputs that overlap."""

import os
from collections.abc import Iterable, Sequence
from enum import Enum, auto
from fnmatch import fnmatchcase

from yurt.files.globs import WILDCARD, alternatives


class Writer(Enum):
    THIS_JOB = auto()
    OTHER_JOB = auto()
    BOTH = auto()  # Both jobs name this very path.
    UNKNOWN = auto()  # The path is in a folder, or matches a pattern, that both name.


class Patterns:
    """Matches by name alone, since the path may have been deleted."""

    def __init__(self, patterns: Iterable[str]) -> None:
        self.names = {os.path.normpath(name) for text in patterns for name in alternatives(text)}
        self._globs = [name.split("/") for name in self.names if WILDCARD.search(name)]

    def depth(self, path: str, *, globs: bool) -> int:
        """The depth of the innermost match that is the path or holds it, or -1 if there is none."""
        parts = path.split("/")
        for count in range(len(parts), -1, -1):
            if ("/".join(parts[:count]) or ".") in self.names:
                return count
            if globs and any(_matches(parts[:count], glob) for glob in self._globs):
                return count
        return -1

    def lead_into(self, folder: str) -> bool:
        return any(name.startswith(f"{folder}/") for name in self.names)


def writer_of(path: str, own: Patterns, others: Patterns) -> Writer:
    """A job that names a path inside another job's folder has it to itself."""
    theirs = others.depth(path, globs=True)
    if theirs < 0 or own.depth(path, globs=False) > theirs:
        return Writer.THIS_JOB
    if others.depth(path, globs=False) > own.depth(path, globs=True):
        return Writer.OTHER_JOB
    return Writer.BOTH if path in own.names and path in others.names else Writer.UNKNOWN


def _matches(parts: Sequence[str], glob: Sequence[str]) -> bool:
    if glob and glob[0] == "**":
        return any(_matches(parts[skipped:], glob[1:]) for skipped in range(len(parts) + 1))
    if not (parts and glob):
        return not (parts or glob)
    return fnmatchcase(parts[0], glob[0]) and _matches(parts[1:], glob[1:])

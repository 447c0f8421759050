"""Faults in a file, gathered so that all are reported at once."""

import os
from pathlib import Path

from yurt.base.errors import InputError
from yurt.base.printing import printable

MOST_REPORTED = 100

Note = tuple[int, str]  # A line of the file, and what to say of it.


class Faults:
    def __init__(self, file: Path) -> None:
        self.file = file
        self._found: dict[tuple[int, str], None] = {}  # A matrix repeats its job's faults.

    def __len__(self) -> int:
        return len(self._found)

    def add(self, line: int, message: str) -> None:
        self._found[line, message] = None
        if len(self._found) >= MOST_REPORTED:
            raise self.error(f"stopped after {MOST_REPORTED} faults")

    def error(self, *last_words: str) -> InputError:
        (first_line, first), *others = sorted(self._found, key=lambda fault: fault[0])
        lines = [first, *(f"{place(self.file, line)}: {text}" for line, text in others)]
        return fault_at(self.file, first_line, "\n".join([*lines, *last_words]))

    def raise_if_any(self) -> None:
        if self._found:
            raise self.error()


def fault_at(file: Path | str, line: int | None, message: str) -> InputError:
    """An error whose message opens with FILE:LINE."""
    error = InputError(f"{place(file, line)}: {message}")
    error.is_located = bool(line)
    return error


def place(file: Path | str, line: int | None = None) -> str:
    """FILE:LINE, with the file as the caller would type it."""
    try:
        shown = min(os.path.relpath(file), str(file), key=len)
    except FileNotFoundError:  # The current folder has been deleted.
        shown = str(file)
    return f"{shown}:{line}" if line else shown


def describe(error: OSError) -> str:
    """An error from the system, with the paths that it is about."""
    reason = error.strerror or str(error)
    names = [name for name in (error.filename, error.filename2) if name is not None]
    paths = [str(name) if isinstance(name, int) else os.fsdecode(name) for name in names]
    if isinstance(error, FileNotFoundError) and not (paths and os.path.isabs(paths[0])):
        try:
            os.getcwd()
        except FileNotFoundError:
            folder = os.path.realpath("/proc/self/cwd").removesuffix(" (deleted)")
            return f"the current folder, {printable(folder)}, has been deleted; cd to another"
    return f"{printable(' -> '.join(paths))}: {reason}" if paths else reason

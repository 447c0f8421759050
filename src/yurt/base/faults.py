"""Faults in a file, gathered so that all are reported at once."""

import os
from collections.abc import Iterable
from pathlib import Path

from yurt.base.errors import InputError
from yurt.base.printing import printable

MOST_REPORTED = 100

Note = tuple[int, str]  # A line of the file, and what to say of it.


class Faults:
    def __init__(self, file: Path) -> None:
        self.file = file
        self._found: dict[Note, None] = {}  # A matrix repeats its job's faults.

    def __len__(self) -> int:
        return len(self._found)

    def add(self, line: int, message: str) -> None:
        self._found[line, message] = None
        if len(self._found) >= MOST_REPORTED:
            raise faults_at(self.file, self._found, f"\nstopped after {MOST_REPORTED} faults")

    def fatal(self, line: int, message: str) -> InputError:
        """The error for a fault after which no more can be read, with those before it."""
        self.add(line, message)
        return faults_at(self.file, self._found)

    def raise_if_any(self) -> None:
        if self._found:
            raise faults_at(self.file, self._found)


def fault_at(file: Path | str, line: int | None, message: str) -> InputError:
    """An error whose message opens with FILE:LINE."""
    error = InputError(f"{place(file, line)}: {message}")
    error.is_located = bool(line)
    return error


def faults_at(file: Path | str, notes: Iterable[Note], ending: str = "") -> InputError:
    """An error with a line for each note, in the file's order. There must be at least one."""
    (first_line, first), *others = sorted(notes, key=lambda note: note[0])
    lines = [first, *(f"{place(file, line)}: {text}" for line, text in others)]
    return fault_at(file, first_line, "\n".join(lines) + ending)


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

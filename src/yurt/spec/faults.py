"""Faults in a file, gathered so that all are reported at once."""

import os
from pathlib import Path

from yurt.errors import InputError

MOST_REPORTED = 100


class Faults:
    def __init__(self, file: Path) -> None:
        self._file = file
        self._found: dict[tuple[int, str], None] = {}  # A matrix repeats its job's faults.

    def __len__(self) -> int:
        return len(self._found)

    def add(self, line: int, message: str) -> None:
        self._found[line, message] = None
        if len(self._found) >= MOST_REPORTED:
            raise InputError(f"{self.error()}\nstopped after {MOST_REPORTED} faults")

    def error(self) -> InputError:
        found = sorted(self._found, key=lambda fault: fault[0])
        return InputError("\n".join(f"{place(self._file, line)}: {text}" for line, text in found))

    def raise_if_any(self) -> None:
        if self._found:
            raise self.error()


def place(file: Path | str, line: int | None = None) -> str:
    """FILE:LINE, with the file as the caller would type it."""
    shown = min(os.path.relpath(file), str(file), key=len)
    return f"{shown}:{line}" if line else shown

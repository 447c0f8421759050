"""A folder's size, kept up by those who add to it, so that few of them have to measure it."""

import fcntl
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TextIO

from yurt.base.errors import InputError
from yurt.base.units import parse_size

TRIMMED_TO = 0.9  # Of the limit, so that the next run need not trim again.


def parse_limit(text: str) -> int:
    return 0 if text.strip() == "0" else parse_size(text)


def limit_from(variable: str, default: str) -> int:
    try:
        return parse_limit(os.environ.get(variable) or default)
    except ValueError as error:
        raise InputError(f"{variable}: {error}") from None


class Tally:
    """The methods raise OSError."""

    def __init__(self, file: str | Path) -> None:
        self._file = file

    def is_over(self, limit: int, *, added: int) -> bool:
        """Count the added bytes. A folder that was never measured may be over any limit."""
        with self._locked() as file:
            if not (text := file.read()).isdecimal():
                return True
            _replace(file, total := int(text) + added)
            return total > limit

    def set(self, size: int) -> None:
        with self._locked() as file:
            _replace(file, size)

    @contextmanager
    def _locked(self) -> Iterator[TextIO]:
        with open(self._file, "a+", encoding="ascii", errors="replace") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            file.seek(0)
            yield file


def _replace(file: TextIO, size: int) -> None:
    file.truncate(0)
    file.write(str(size))

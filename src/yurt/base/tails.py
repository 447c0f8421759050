"""Reads the end of a file that may be of any size, and may still be growing."""

import os
from pathlib import Path
from typing import NamedTuple

TAIL_BYTES = 64 * 1024  # How much of a job's output the retry rules see.


class Tail(NamedTuple):
    data: bytes
    offset: int  # Where the data starts in the file.


def read_tail(path: Path | str | None, most: int = TAIL_BYTES, *, not_before: int = 0) -> Tail:
    """The last `most` bytes. A file that is missing or unreadable counts as empty."""
    try:
        with open(path or "", "rb") as file:
            offset = file.seek(max(not_before, file.seek(0, os.SEEK_END) - most))
            return Tail(file.read(most), offset)
    except OSError:
        return Tail(b"", 0)

"""Reading logs, which may be of any size and hold any bytes."""

import os
import re
import shutil
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

TAIL_BYTES = 64 * 1024  # What retry rules see of a log.

_ESCAPES = re.compile(
    r"\x1b(?:\[[0-?]*[ -/]*[@-~]|\][^\x07\x1b]*(?:\x07|\x1b\\)?)"
    r"|[\x00-\x08\x0b-\x1f\x7f\ufffe\uffff]"
)


def harmless(text: str) -> str:
    """A job's output, without anything that would steer a terminal or break XML."""
    return _ESCAPES.sub("", text)


def tail(path: Path | str | None, most_bytes: int) -> tuple[list[str], bool]:
    """The last lines, and whether they are all of it."""
    try:
        with open(path or "", "rb") as log:
            skipped = log.seek(max(0, log.seek(0, os.SEEK_END) - most_bytes))
            return lines_of(log.read(most_bytes)), not skipped
    except OSError:
        return [], True


def lines_of(output: bytes) -> list[str]:
    text = output.decode(errors="replace").rstrip()
    # A progress bar rewrites its line, and only the last state is worth showing.
    return [harmless(line.rstrip().rpartition("\r")[2]) for line in text.split("\n") if text]


def copy(path: Path | str | None, position: int, destination: BinaryIO) -> int:
    """Pass on what is there from that position. Gives the position to go on from."""
    with suppress(FileNotFoundError), open(path or "", "rb") as log:
        log.seek(position)
        shutil.copyfileobj(log, destination)
        destination.flush()
        return log.tell()
    return position


def identity(path: Path | str | None) -> bytes | None:
    """The same for logs of the same length, start and end. None for an empty one."""
    import hashlib

    with suppress(OSError), open(path or "", "rb") as log:
        start, size = log.read(TAIL_BYTES), log.seek(0, os.SEEK_END)
        log.seek(max(0, size - TAIL_BYTES))
        return hashlib.sha256(b"%d %b%b" % (size, start, log.read())).digest() if size else None
    return None

"""Writing to people. A reader that goes away never stops a run."""

import errno
import json
import os
import stat
import sys
from collections.abc import Sequence
from typing import TextIO

import click
import msgspec

from yurt.base.errors import YurtError

_COLOURS = {"succeeded": "green", "failed": "red", "paused": "yellow", "running": "cyan"}


def is_terminal(stream: TextIO | None) -> bool:
    return stream is not None and stream.isatty() and os.environ.get("TERM") != "dumb"


def is_one_stream() -> bool:
    """Whether stdout and stderr go to the same place."""
    return os.path.sameopenfile(1, 2)


def encoded(stream: TextIO | None, text: str) -> bytes:
    if "\x1b" in text and (os.environ.get("NO_COLOR") or not is_terminal(stream)):
        text = click.unstyle(text)
    return text.encode(stream.encoding, "replace") if stream else b""


def write(stream: TextIO | None, text: str) -> None:
    if stream is None:
        return
    try:
        stream.write(encoded(stream, text).decode(stream.encoding) + "\n")
        stream.flush()
    except OSError as error:
        has_left = isinstance(error, BrokenPipeError) or _has_hung_up(stream, error)
        silence(stream)
        # Progress is not worth stopping for, and a reader that has left wants no more.
        if stream is not sys.stderr and not has_left:
            raise YurtError(f"cannot write the output: {error.strerror}") from None


def _has_hung_up(stream: TextIO, error: OSError) -> bool:
    return error.errno == errno.EIO and stat.S_ISCHR(os.fstat(stream.fileno()).st_mode)


def silence(stream: TextIO) -> None:
    os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


def say(text: str = "") -> None:
    """Print a result, on stdout."""
    write(sys.stdout, text)


def tell(text: str) -> None:
    """Print progress, a warning or an error, on stderr."""
    write(sys.stderr, text)


def notice(message: str) -> None:
    tell(f"yurt: {message}")


def print_json(value: object) -> None:
    try:
        text = msgspec.json.format(msgspec.json.encode(value), indent=2).decode()
    except UnicodeEncodeError:  # A file's name need not be UTF-8.
        text = json.dumps(msgspec.to_builtins(value), indent=2)
    if not text.isascii() and sys.stdout.encoding != "utf-8":
        text = json.dumps(json.loads(text), indent=2)
    say(text)


def tinted(text: str, status: str) -> str:
    return click.style(text, fg=_COLOURS[status]) if status in _COLOURS else text


def columns(rows: Sequence[Sequence[str]]) -> str:
    """Rows aligned in columns. The last cell of a row may be any length."""
    widths: dict[int, int] = {}
    for row in rows:
        for index, cell in enumerate(row[:-1]):
            widths[index] = max(widths.get(index, 0), _width(cell))
    return "\n".join(
        "  ".join(
            cell + " " * (widths.get(index, 0) - _width(cell)) for index, cell in enumerate(row)
        ).rstrip()
        for row in rows
    )


def _width(cell: str) -> int:
    """The width in terminal columns: a CJK character takes two, and a combining accent none."""
    if (text := click.unstyle(cell)).isascii():
        return len(text)
    from rich.cells import cell_len  # Slow to import, and seldom needed.

    return cell_len(text)

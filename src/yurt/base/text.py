"""Reads the text files that yurt is given."""

import errno
import json
import os
from pathlib import Path

from yurt.base.errors import InputError
from yurt.base.faults import fault_at, place
from yurt.base.units import format_size


def read_text(path: Path, *, limit: int, errors: str = "strict", may_be_pipe: bool = False) -> str:
    return decode(read_bytes(path, limit=limit, may_be_pipe=may_be_pipe), path, errors)


def decode(data: bytes, path: Path | str, errors: str = "strict") -> str:
    """Decode UTF-8, -16 or -32, with or without a byte order mark. Line ends are kept."""
    try:
        return data.decode(json.detect_encoding(data), errors)
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        problem = f"this is not valid {error.encoding.upper()}; save the file as UTF-8"
        raise fault_at(path, line, problem) from None


def read_bytes(path: Path, *, limit: int, may_be_pipe: bool = False) -> bytes:
    """`may_be_pipe` allows a pipe that the caller has opened, as in /dev/stdin or `<(command)`.

    A named pipe is never opened, since nothing may ever write to it.
    """
    too_large = InputError(f"{place(path)} is larger than the limit of {format_size(limit)}")
    try:
        refuse_special_files(path, may_be_pipe=may_be_pipe)
        if path.stat().st_size > limit:
            raise too_large
        with path.open("rb") as file:
            data = file.read(limit + 1)
    except OSError as error:
        raise InputError(f"cannot read {place(path)}: {error.strerror}") from None
    if len(data) > limit:
        raise too_large
    return data


def refuse_special_files(*paths: Path | str | None, may_be_pipe: bool = True) -> None:
    """Raises OSError for a file that could keep its reader waiting for ever."""
    for path in map(Path, filter(None, paths)):
        if not path.exists() or path.is_file() or path.is_dir():
            continue
        real = path.resolve()
        is_unnamed_pipe = not real.exists()  # Its link in /proc leads to `pipe:[NUMBER]`.
        if not (str(real) == os.devnull or (may_be_pipe and is_unnamed_pipe)):
            kind = "a pipe" if path.is_fifo() else "a device or a socket"
            raise OSError(errno.EINVAL, f"it is {kind}; save its text in a file")

"""`yurt.sizes`: learned sizes as text, to commit. Each line has a size and then a name."""

import json
import os
import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from yurt.base.atomic import write_atomically
from yurt.base.errors import InputError, Say
from yurt.base.faults import place
from yurt.base.printing import printable
from yurt.base.text import read_text
from yurt.base.units import MIB, parse_memory, whole_mib

FILE_NAME = "yurt.sizes"
MOST_BYTES = 64 * MIB
MOST_NAMED = 10
SMALLEST = 32 * MIB  # Below this, differences change nothing.
KEPT_WITHIN = (0.95, 1.25)  # A saved size stands while it is so many times the measured one.
_HEADING = "# What yurt has learned. Written by `yurt sizes --save`; a machine's own sizes win.\n"
_LINE = re.compile(r"([0-9.]+ ?[a-zA-Z]{1,3})[\s,;]+(\S.*)")


def read_saved(workspace: Path, say: Say) -> dict[str, int]:
    """No fault in it stops a run. Of two sizes for one name, as after a merge, the larger holds."""
    if not os.path.lexists(path := workspace / FILE_NAME):
        return {}
    try:
        text = _text_of(path)
    except InputError as error:
        say(f"{error}; going on without it")
        return {}
    sizes: dict[str, int] = {}
    damaged = []
    for number, line in enumerate(map(str.strip, text.splitlines()), 1):
        if not line or line.startswith("#"):
            continue
        try:
            if not (match := _LINE.fullmatch(line)):
                raise ValueError(f"'{printable(line):.60}' is not a size and a name")
            name = _name_in(match[2])
            sizes[name] = max(sizes.get(name, 0), parse_memory(match[1]))
        except ValueError as error:
            damaged.append(f"{place(path, number)}: {error}; skipped")
    for line in damaged[:MOST_NAMED]:
        say(line)
    if damaged[MOST_NAMED:]:
        say(f"{place(path)}: skipped {len(damaged) - MOST_NAMED} more lines")
    return sizes


def updated(saved: Mapping[str, int], measured: Mapping[str, int]) -> dict[str, int]:
    """What was not measured here stays, since this machine may have built only a part."""
    sizes, (low, high) = dict(saved), KEPT_WITHIN
    for name, size in measured.items():
        size = max(size, SMALLEST)
        if not low * size <= saved.get(name, 0) <= high * size:
            sizes[name] = _rounded(size)
    return sizes


def write_saved(workspace: Path, sizes: Mapping[str, int]) -> bool:
    """Tell whether the file changed."""
    path = (workspace / FILE_NAME).resolve()
    comments = _comments(path)
    lines = [
        f"{comments.pop(name, '')}{whole_mib(size) // MIB:>6}MiB  {_spelling(name)}\n"
        for name, size in sorted(sizes.items())
    ]
    content = "".join([_HEADING, *lines, *comments.values()]).encode()
    if path.is_file() and path.read_bytes() == content:
        return False
    try:
        write_atomically(path, content)
    except OSError as error:
        raise InputError(f"cannot write {place(path)}: {error.strerror}") from None
    return True


def _spelling(name: str) -> str:
    """Put a name in JSON's quotes if it would not be read back as it is."""
    is_plain = name.isprintable() and name == name.strip() and name[:1] not in '",;'
    return name if is_plain else json.dumps(name)


def _name_in(spelling: str) -> str:
    with suppress(ValueError):
        return str(json.loads(spelling)) if spelling.startswith('"') else spelling
    return spelling


def _comments(path: Path) -> dict[str, str]:
    """What people have added, by the name on the line below."""
    comments: dict[str, str] = {}
    above = ""
    with suppress(InputError):
        for line in map(str.strip, _text_of(path).splitlines()):
            if line.startswith("#") and line != _HEADING.strip():
                above += line + "\n"
            elif above and (match := _LINE.fullmatch(line)):
                name = _name_in(match[2])
                comments[name], above = comments.get(name, "") + above, ""
    return comments | {"": above}


def _text_of(path: Path) -> str:
    return read_text(path, limit=MOST_BYTES, errors="backslashreplace")


def _rounded(size: int) -> int:
    """Round up to two digits."""
    mebibytes = whole_mib(size) // MIB
    step: int = 10 ** (len(str(mebibytes)) - 2)
    return -(-mebibytes // step) * step * MIB

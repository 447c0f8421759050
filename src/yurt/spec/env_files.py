"""The files under `env_file`, in Docker Compose's syntax."""

import codecs
import os
import re
from collections import ChainMap
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from pathlib import Path

from msgspec import Struct

from yurt.errors import InputError
from yurt.spec.commands import MAX_ARGUMENT_BYTES
from yurt.spec.faults import place, printable
from yurt.spec.interpolation import Interpolator
from yurt.spec.model import Job
from yurt.spec.secret_values import secrets_in
from yurt.spec.text import read_text
from yurt.spec.units import MIB

_BLANK = re.compile(r"(?:\s+|#.*)*+")
_ENTRY = re.compile(
    r"""(?:export[^\S\n]+)?(?P<name>[\w.\[\]-]+)[^\S\n]*+
    (?:[=:][^\S\n]*+
        (?: '(?P<single>(?:\\[\s\S]|[^'\\])*+)'
          | "(?P<double>(?:\\[\s\S]|[^"\\])*+)"
          | (?P<bare>(?!['"])(?:\S|(?<=\S)[^\S\n]++(?=[^\s\#]))*+)
        )
    )?
    [^\S\n]*+(?:\#.*)?(?=\n|\Z)""",
    re.VERBOSE,
)
_ESCAPE = re.compile(r'\\(?:[abfnrtv"\\$]|0[0-3][0-7]{2})')


class FileEnv(Struct, frozen=True):
    values: dict[str, str]
    secrets: set[str]


class _Entry(Struct, frozen=True):
    line: int
    name: str
    template: str | None  # None takes the caller's value.


class EnvFileReader:
    """Reads each file once. No error shows a value, which may be a secret."""

    def __init__(self, workspace: Path, say: Callable[[str], None]) -> None:
        self._workspace, self._say = workspace, say
        self._entries: dict[Path, list[_Entry]] = {}

    def env_of(self, job: Job) -> FileEnv:
        """The later files win. Raises InputError."""
        env = FileEnv({}, set())
        # In Compose's order, so that a file which is shared with it gives the same values.
        known = ChainMap(os.environ, job.worker.env, job.env, env.values)
        for file in job.env_files:
            if not os.path.exists(path := self._workspace / file.path) and not file.required:
                continue
            if path not in self._entries:
                self._entries[path] = list(_parse(path))
            for entry in self._entries[path]:
                try:
                    value = self._value(path, entry, partial(_look_up, known, env.secrets))
                except ValueError as error:
                    where = f"{place(path, entry.line)}: {entry.name}"
                    raise InputError(f"{where}: {printable(str(error))}") from None
                if value is not None:
                    env.values[entry.name] = value
                    env.secrets.update(secrets_in(entry.name, value))
        return env

    def _value(self, path: Path, entry: _Entry, look_up: Callable[[str], str | None]) -> str | None:
        if entry.template is None:
            return look_up(entry.name)
        interpolator = Interpolator(look_up, MAX_ARGUMENT_BYTES - len(entry.name) - 1)
        value = interpolator.expand(entry.template)
        if "\0" in value:
            raise ValueError("a value cannot contain a NUL character")
        for name in interpolator.unset:
            self._say(
                f"{place(path, entry.line)}: ${{{name}}} is not set, and so is empty; "
                f"write ${{{name}:-}} to allow that, or ${{{name}?}} to forbid it"
            )
        return value


def _look_up(known: Mapping[str, str], secrets: set[str], name: str) -> str | None:
    """A secret stays one when it becomes part of another value."""
    if value := known.get(name):
        secrets.update(secrets_in(name, value))
    return value


def _parse(path: Path) -> Iterator[_Entry]:
    text = re.sub(r"\r\n?", "\n", read_text(path, limit=MIB))
    position, line = 0, 1
    while (blank := _BLANK.match(text, position)) and blank.end() < len(text):
        line += blank[0].count("\n")
        if not (entry := _ENTRY.match(text, blank.end())):
            raise InputError(f"{place(path, line)}: expected NAME=VALUE, with quotes closed")
        yield _Entry(line, entry["name"], _template(entry))
        position, line = entry.end(), line + entry[0].count("\n")


def _template(entry: re.Match[str]) -> str | None:
    if entry["single"] is not None:
        return entry["single"].replace("\\'", "'").replace("$", "$$")
    if entry["double"] is not None:
        return _ESCAPE.sub(_unescape, entry["double"])
    bare: str | None = entry["bare"]
    # In `NAME= # text`, the value is empty.
    is_comment = bare and bare.startswith("#") and entry.string[entry.start("bare") - 1].isspace()
    return "" if is_comment else bare


def _unescape(escape: re.Match[str]) -> str:
    if escape[0] == "\\$":
        return "$$"
    return codecs.decode(escape[0].replace("\\0", "\\", 1), "unicode_escape")

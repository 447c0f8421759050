"""The files under `env_file`, in Docker Compose's syntax."""

import codecs
import os
import re
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from pathlib import Path

from msgspec import Struct

from yurt.base.errors import InputError, Say
from yurt.base.faults import fault_at, place
from yurt.base.printing import printable
from yurt.base.text import read_text
from yurt.base.units import MIB
from yurt.config.keys.commands import MAX_ARGUMENT_BYTES
from yurt.model.jobs import Job
from yurt.model.secret_values import secrets_in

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
MAX_DEPTH = 50
_NAME = r"[A-Za-z_][A-Za-z0-9_]*"
_REFERENCE = re.compile(
    rf"\$(?:\$|(?P<bare>{_NAME})|\{{(?:(?P<braced>{_NAME})(?P<operator>\}}|:?[-+?]))?)"
)
_LITERAL_DOLLAR = "for a $ that is only text, write $$ or put the value in single quotes"


class FileEnv(Struct, frozen=True):
    values: dict[str, str]
    secrets: set[str]


class _Assignment(Struct, frozen=True):
    path: Path
    line: int
    name: str
    template: str | None  # A line with no value takes the caller's.


class EnvFileReader:
    """Reads each file once. No error shows a value, which may be a secret."""

    def __init__(self, workspace: Path, say: Say) -> None:
        self._workspace, self._say = workspace, say
        self._entries: dict[Path, list[_Assignment]] = {}

    def env_of(self, job: Job) -> FileEnv:
        """The variables of the job's env files, of which the later win. Raises InputError."""
        entries: list[_Assignment] = []
        for file in job.env_files:
            if not os.path.exists(path := self._workspace / file.path) and not file.required:
                continue
            if path not in self._entries:
                self._entries[path] = list(_parse(path))
            entries += self._entries[path]
        return _Resolver(entries, job.env | job.worker.env, self._say).resolve()


class _Resolver:
    """A reference gives the value that the job gets, so that no two of its variables disagree.

    Only a line's reference to its own name gives the value from before that line.
    """

    def __init__(self, entries: list[_Assignment], overrides: Mapping[str, str], say: Say) -> None:
        self._entries = [
            entry for entry in entries if entry.template is not None or entry.name in os.environ
        ]
        self._overrides, self._say = overrides, say
        self._last: dict[str, int] = {}  # Entries are known by their index.
        self._previous: list[int | None] = []
        for index, entry in enumerate(self._entries):
            self._previous.append(self._last.get(entry.name))
            self._last[entry.name] = index
        self._values: dict[int, str] = {}
        self._begun: set[int] = set()
        self._secrets: set[str] = set()

    def resolve(self) -> FileEnv:
        values = {}
        for index, entry in enumerate(self._entries):
            try:
                values[entry.name] = self._value(index)
            except RecursionError:
                raise _fault(entry, "its chain of references is too long") from None
        return FileEnv(values, self._secrets)

    def _value(self, index: int) -> str:
        if index not in self._values:
            entry = self._entries[index]
            if index in self._begun:
                raise _fault(entry, "it refers to a variable that refers back to it")
            self._begun.add(index)
            self._values[index] = value = self._expand(entry, partial(self._look_up, index))
            self._secrets |= secrets_in(entry.name, value)
        return self._values[index]

    def _look_up(self, index: int, name: str) -> str | None:
        is_own = name == self._entries[index].name
        source = self._previous[index] if is_own else self._last.get(name)
        if source is not None and name not in self._overrides:
            return self._value(source)
        if value := self._overrides.get(name, os.environ.get(name)):
            self._secrets |= secrets_in(name, value)  # A secret stays one inside another value.
        return value

    def _expand(self, entry: _Assignment, look_up: Callable[[str], str | None]) -> str:
        if entry.template is None:
            return os.environ[entry.name]
        interpolator = _Interpolator(look_up, MAX_ARGUMENT_BYTES - len(entry.name) - 1)
        try:
            value = interpolator.expand(entry.template)
        except ValueError as error:
            raise _fault(entry, printable(str(error))) from None
        if "\0" in value:
            raise _fault(entry, "a value cannot contain a NUL character")
        for name in interpolator.unset:
            self._say(
                f"{place(entry.path, entry.line)}: ${{{name}}} is not set, and so is empty; "
                f"write ${{{name}:-}} to allow that, or ${{{name}?}} to forbid it"
            )
        return value


def _fault(entry: _Assignment, problem: str) -> InputError:
    return fault_at(entry.path, entry.line, f"{entry.name}: {problem}")


def _parse(path: Path) -> Iterator[_Assignment]:
    text = re.sub(r"\r\n?", "\n", read_text(path, limit=MIB))
    position, line = 0, 1
    while (blank := _BLANK.match(text, position)) and blank.end() < len(text):
        line += blank[0].count("\n")
        if not (entry := _ENTRY.match(text, blank.end())):
            raise fault_at(path, line, "expected NAME=VALUE, with quotes closed")
        yield _Assignment(path, line, entry["name"], _template(entry))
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


class _Interpolator(Struct):
    """Expands `$NAME` and `${NAME:-DEFAULT}`. A ValueError shows no value: it may be secret."""

    look_up: Callable[[str], str | None]
    longest: int  # A bound, since values that mention each other can double at each line.
    unset: list[str] = []  # The names that were taken to be empty.

    def expand(self, text: str, depth: int = 0) -> str:
        if depth > MAX_DEPTH:
            raise ValueError(f"${{...}} is nested deeper than the limit of {MAX_DEPTH} levels")
        result, position = "", 0
        while (match := _REFERENCE.search(text, position)) and len(result) <= self.longest:
            result += text[position : match.start()]
            position = match.end()
            if match[0] == "$$":
                result += "$"
            elif match["bare"]:
                result += self._bare(match["bare"])
            elif not match["braced"]:
                raise ValueError(f"expected ${{NAME}} or ${{NAME:-DEFAULT}}; {_LITERAL_DOLLAR}")
            elif match["operator"] == "}":
                result += self._braced(match["braced"])
            else:
                end = _closing_brace(text, position)
                operand, position = text[position:end], end + 1
                result += self._choose(match["braced"], match["operator"], operand, depth)
        result += text[position:]
        if len(result) > self.longest:
            raise ValueError("the value is over the kernel's limit of 128 KiB for a variable")
        return result

    def _bare(self, name: str) -> str:
        # Compose would drop an unset name, and so cut short a password that holds a dollar sign.
        if (value := self.look_up(name)) is None:
            raise ValueError(
                f"a $NAME in the value is not set; write ${{NAME:-}} if it may be empty; "
                f"{_LITERAL_DOLLAR}"
            )
        return value

    def _braced(self, name: str) -> str:
        if (value := self.look_up(name)) is None:
            self.unset.append(name)
        return value or ""

    def _choose(self, name: str, operator: str, operand: str, depth: int) -> str:
        value = self.look_up(name)
        is_set = bool(value) if operator.startswith(":") else value is not None
        if operator.endswith("+"):
            return self.expand(operand, depth + 1) if is_set else ""
        if is_set:
            return value or ""
        if operator.endswith("-"):
            return self.expand(operand, depth + 1)
        raise ValueError(f"{name} is required, and has no value: {operand or 'set it'}")


def _closing_brace(text: str, start: int) -> int:
    depth = 1
    for brace in re.compile("[{}]").finditer(text, start):
        depth += 1 if brace[0] == "{" else -1
        if depth == 0:
            return brace.start()
    raise ValueError(f"a ${{ is not closed; {_LITERAL_DOLLAR}")

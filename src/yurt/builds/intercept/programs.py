"""Tells, from its path, whether a program that is about to start may be a step."""

import os
import re
import stat
from collections.abc import Sequence
from contextlib import suppress

from msgspec import Struct

from yurt.builds.tools.table import STEP_COMMAND, Tool, matches, tool_at

_INTERPRETER = re.compile(r"(node(js)?|python[0-9.]*|perl|ruby|(ba|da)?sh)")
_MOST_REMEMBERED = 10_000


class Candidate(Struct, frozen=True, kw_only=True):
    real_path: str
    tool: Tool | None = None
    is_asked_for: bool = False  # Named by --step.
    is_step_command: bool = False
    is_interpreter: bool = False  # An interpreter's script may be a step.

    @property
    def is_step(self) -> bool:
        return bool(self.tool) or self.is_asked_for or self.is_step_command


class Programs:
    """What is known of each path. Several threads may ask at once."""

    def __init__(self, globs: Sequence[str]) -> None:
        #: Programs that were started, and that would have gained privileges outside the build.
        self.privileged: set[str] = set()
        self.has_sccache = False
        self._globs = list(globs)
        self._known: dict[str, Candidate | None] = {}

    def add_globs(self, globs: Sequence[str]) -> None:
        self._globs, self._known = self._globs + list(globs), {}

    def candidate(self, path: str) -> Candidate | None:
        """`path` is absolute."""
        known = self._known  # Another thread may replace it.
        if path in known:
            return known[path]
        if path.startswith(("/proc/", "/dev/fd/")):  # Such a path means another file to yurt.
            return None
        # A search of PATH tries many files that do not exist, and the build may yet make one.
        if not os.access(path, os.X_OK):
            return None
        if len(self._known) > _MOST_REMEMBERED:
            self._known = {}
        self._known[path] = found = self._examine(path)
        return found

    def script(self, path: str) -> Candidate | None:
        """The script that an interpreter is given, if it is a step."""
        found = self._describe(path, is_native=False)
        return found if found.is_step and os.path.isfile(path) else None

    def _examine(self, path: str) -> Candidate | None:
        facts, start = os.stat(path), b""
        if not stat.S_ISREG(facts.st_mode):
            return None
        if (facts.st_mode & stat.S_ISUID and facts.st_uid != os.geteuid()) or _has_caps(path):
            self.privileged.add(os.path.basename(path))
        with suppress(PermissionError), open(path, "rb", buffering=0) as file:
            start = file.read(4)
        if not start.startswith((b"\x7fELF", b"#!")):  # The caller will start it again with sh.
            return None
        found = self._describe(path, is_native=start == b"\x7fELF")
        self.has_sccache |= found.real_path.endswith("/sccache")
        return found if found.is_step or found.is_interpreter else None

    def _describe(self, path: str, *, is_native: bool) -> Candidate:
        real = os.path.realpath(path)
        name, tool = os.path.basename(real), tool_at(real)
        return Candidate(
            real_path=real,
            tool=tool if tool and (is_native or tool.is_script) else None,
            is_asked_for=matches(self._globs, path, real),
            is_step_command=name == STEP_COMMAND,
            is_interpreter=bool(_INTERPRETER.fullmatch(name)),
        )


def _has_caps(path: str) -> bool:
    with suppress(OSError):
        return bool(os.getxattr(path, "security.capability"))
    return False

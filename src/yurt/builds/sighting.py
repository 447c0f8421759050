"""What a running program of a build is called, and what it is piped to."""

import os
from contextlib import suppress

from msgspec import Struct

from yurt.base import procfs
from yurt.base.digests import short_digest
from yurt.builds.tools.command import step_name
from yurt.builds.tools.paths import TEMPORARY, Paths
from yurt.policy.sizing.values import SizeKey

_MOST_FILES, _MOST_WORDS = 2, 20  # In a name; and of the command line, to look among.


class Sighting(Struct, frozen=True, kw_only=True):
    """A program as it was first seen, since the files that it goes on to write would rename it."""

    argv: list[str]
    is_fork: bool
    name: str
    key: SizeKey
    parent: int
    input_pipe: str | None
    output_pipe: str | None

    def is_piped_to(self, other: "Sighting") -> bool:
        """Only siblings count. Under `make -j | tee`, all programs write to one pipe."""
        return self.parent == other.parent and (self._feeds(other) or other._feeds(self))

    def _feeds(self, other: "Sighting") -> bool:
        return self.output_pipe is not None and self.output_pipe == other.input_pipe


def look_at(pid: int, workspace: str, before: Sighting | None) -> Sighting | None:
    """Gives `before` while the process runs the same program. Raises OSError."""
    # In this order, so that a child is never taken for its parent as it starts a program.
    is_fork = (not before or before.is_fork) and procfs.is_fork(pid)
    argv = procfs.arguments_of(pid)
    if not (argv and argv[0].strip()):  # It is starting another program, or ending.
        return None
    if before and (before.argv, before.is_fork) == (argv, is_fork):
        return before
    paths = Paths(procfs.folder_of(pid), workspace)
    name = _name(argv, paths, is_fork=is_fork)
    return Sighting(
        argv=argv,
        is_fork=is_fork,
        name=name,
        key=SizeKey(name=f"{name} [{_digest(argv[1:], paths)}]", family=name),
        parent=procfs.parent_of(pid),
        input_pipe=_pipe_at(pid, 0),
        output_pipe=_pipe_at(pid, 1),
    )


def _name(argv: list[str], paths: Paths, *, is_fork: bool) -> str:
    """Only its files are in the name, since any other argument may be a secret."""
    program, *args = argv
    program = os.path.basename(program.split()[0])
    files = [word for word in args[:_MOST_WORDS] if os.path.isfile(paths.whole(word))]
    words = [shown for shown in map(paths.shown, files) if TEMPORARY not in shown][:_MOST_FILES]
    if args[:1] == ["-m"] and program.startswith("python"):
        words = [*args[:2], *words]
    if paths.folder != paths.workspace:
        words.append(f"(in {paths.shown('.')})")
    if is_fork:  # It has its parent's command line, and a size of its own.
        words.append("(forked)")
    return step_name(program, *words)


def _digest(args: list[str], paths: Paths) -> str:
    shown = (paths.shown(word) if word[:1] == "/" else word for word in args)
    lasting = " ".join(word for word in shown if TEMPORARY not in word)
    return short_digest(os.fsencode(lasting), 2)


def _pipe_at(pid: int, descriptor: int) -> str | None:
    with suppress(OSError):
        if (target := procfs.file_at(pid, descriptor)).startswith("pipe:"):
            return target
    return None

"""Finds the programs of a build that take much memory and are no steps, to adopt them as steps.

Such a program goes on as the same process. It is measured, learned and held, and never run again.
"""

import os
import time
from collections.abc import Callable, Iterator
from contextlib import suppress

from msgspec import Struct

from yurt.base import procfs
from yurt.base.digests import short_digest
from yurt.base.units import MIB
from yurt.builds.tools.command import step_name
from yurt.builds.tools.paths import TEMPORARY, Paths
from yurt.builds.tools.table import is_assembler
from yurt.engines.parts import Processes
from yurt.machine.sampler import OwnMemory
from yurt.policy.sizing.values import SizeKey

_LEAST_HEAVY, _MOST_HEAVY = 12 * MIB, 64 * MIB
_MOST_FILES, _MOST_WORDS = 2, 20  # In a name; and of the command line, to look among.
_MOST_SCANNING = 0.05  # The share of a core that looking at a tool's many processes may take.


class HeavyProgram(Struct, frozen=True):
    pid: int
    name: str
    key: SizeKey
    #: When the oldest adopted program above it was found, or else when it was itself.
    since: float


class _Sighting(Struct, frozen=True):
    """A program as it was first seen, since the files that it goes on to write would rename it."""

    argv: list[str]
    is_fork: bool
    name: str
    key: SizeKey
    was_heavy: bool  # In an earlier run.


class _Watched(Struct):
    memory: OwnMemory
    sighting: _Sighting | None = None


class Finder:
    def __init__(
        self,
        workspace: str,
        capacity: int,
        is_step: Callable[[int], bool],
        learned_memory: Callable[[SizeKey], int],
    ) -> None:
        """`is_step` knows the compilers that run as part of the tool."""
        self._workspace, self._is_step, self._learned_memory = workspace, is_step, learned_memory
        self._heavy = min(max(capacity // 32, _LEAST_HEAVY), _MOST_HEAVY)
        self._tool_pid: int | None = None
        self._watched: dict[int, _Watched] = {}
        self._found: dict[int, float] = {}
        self._next_scan = 0.0

    def scan(self, tool: Processes) -> list[HeavyProgram]:
        """The programs that have been found since the last scan. The tool itself is never one."""
        if (now := time.monotonic()) < self._next_scan:
            return []
        busy, pids = time.thread_time(), tool.own_pids()
        self._tool_pid = self._tool_pid or procfs.oldest(pids)
        self._found = {pid: since for pid, since in self._found.items() if procfs.exists(pid)}
        self._watched = {
            pid: self._watched.get(pid) or _Watched(OwnMemory(pid))
            for pid in pids
            if pid != self._tool_pid and pid not in self._found
        }
        programs = []
        for pid, process in self._watched.items():
            with suppress(OSError):  # It has ended, or is another user's.
                process.sighting = seen = self._look_at(pid, process.sighting)
                if seen and _is_heavy(seen, process.memory, self._heavy) and not self._is_step(pid):
                    os.kill(pid, 0)
                    above = (self._found[each] for each in _ancestors(pid) if each in self._found)
                    self._found[pid] = since = next(above, now)
                    programs.append(HeavyProgram(pid, seen.name, seen.key, since))
        if not programs:
            self._next_scan = now + (time.thread_time() - busy) / _MOST_SCANNING
        return programs

    def _look_at(self, pid: int, before: _Sighting | None) -> _Sighting | None:
        # In this order, so that a child is never taken for its parent as it starts a program.
        is_fork = (not before or before.is_fork) and procfs.is_fork(pid)
        argv = procfs.arguments_of(pid)
        if not (argv and argv[0].strip()):  # It is starting another program, or ending.
            return None
        if before and (before.argv, before.is_fork) == (argv, is_fork):
            return before
        name, key = self._identify(argv, procfs.folder_of(pid), is_fork=is_fork)
        return _Sighting(argv, is_fork, name, key, self._learned_memory(key) > self._heavy)

    def _identify(self, argv: list[str], folder: str, *, is_fork: bool) -> tuple[str, SizeKey]:
        """Only its files are in the name, since any other argument may be a secret."""
        program, *args = argv
        paths = Paths(folder, self._workspace)
        program = os.path.basename(program.split()[0])
        files = [word for word in args[:_MOST_WORDS] if os.path.isfile(paths.whole(word))]
        words = [shown for shown in map(paths.shown, files) if TEMPORARY not in shown][:_MOST_FILES]
        if args[:1] == ["-m"] and program.startswith("python"):
            words = [*args[:2], *words]
        if paths.folder != paths.workspace:
            words.append(f"(in {paths.shown('.')})")
        if is_fork:  # It has its parent's command line, and a size of its own.
            words.append("(forked)")
        name = step_name(program, *words)
        shown = (paths.shown(word) if word[:1] == "/" else word for word in args)
        lasting = " ".join(word for word in shown if TEMPORARY not in word)
        digest = short_digest(os.fsencode(lasting), 2)
        return name, SizeKey(name=f"{name} [{digest}]", family=name)


def _is_heavy(program: _Sighting, memory: OwnMemory, heavy: int) -> bool:
    # A held program keeps what it has taken, so one that is known to need much is not waited for.
    # A fork is, since it may be about to start quite another program.
    if program.was_heavy and not program.is_fork:
        return True
    if not memory.is_above(heavy):
        return False
    # An assembler follows each of gcc's compilers, and is small and brief. Once it is adopted,
    # they must leave the wide margin that any program needs.
    return not is_assembler(program.argv[0]) or memory.is_above(_MOST_HEAVY)


def _ancestors(pid: int) -> Iterator[int]:
    while (pid := procfs.parent_of(pid)) > 1:
        yield pid

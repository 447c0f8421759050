"""Finds the programs of a build that take much memory and are no steps, to adopt them as steps.

Such a program goes on as the same process. It is measured, learned and held, and never run again.
The programs of a pipeline are adopted as one step, since none can finish while another is held.
"""

import os
import time
from collections.abc import Callable
from contextlib import suppress

from msgspec import Struct
from msgspec.structs import replace

from yurt.base import procfs
from yurt.base.units import MIB
from yurt.builds.sighting import Sighting, look_at
from yurt.builds.tools.command import step_name
from yurt.builds.tools.table import is_assembler
from yurt.engines.parts import Processes
from yurt.machine.sampler import OwnMemory
from yurt.policy.sizing.values import SizeKey

_LEAST_HEAVY, _MOST_HEAVY = 12 * MIB, 64 * MIB
_MOST_SCANNING = 0.05  # The share of a core that looking at a tool's many processes may take.


class HeavyProgram(Struct, frozen=True):
    #: With the rest of its pipeline. `Finder` adds those that start later.
    pids: list[int]
    name: str
    key: SizeKey
    #: When the oldest adopted program above it was found, or else when it was itself.
    since: float


class _Watched(Struct, frozen=True):
    sighting: Sighting
    memory: OwnMemory


class _Found(Struct, frozen=True):
    sighting: Sighting
    program: HeavyProgram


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
        self._found: dict[int, _Found] = {}
        self._next_scan = 0.0

    def scan(self, tool: Processes) -> list[HeavyProgram]:
        """The programs that have been found since the last scan. The tool itself is never one."""
        if (now := time.monotonic()) < self._next_scan:
            return []
        busy, pids = time.thread_time(), tool.own_pids()
        self._tool_pid = self._tool_pid or procfs.oldest(pids)
        self._found = {pid: found for pid, found in self._found.items() if procfs.exists(pid)}
        self._watch([pid for pid in pids if pid != self._tool_pid and pid not in self._found])
        self._join_pipelines()
        programs = []
        for pid, process in self._watched.items():
            if pid not in self._found and self._is_heavy(process) and self._may_adopt(pid):
                programs.append(self._adopt(pid, process.sighting, now))
        if not programs:
            self._next_scan = now + (time.thread_time() - busy) / _MOST_SCANNING
        return programs

    def _watch(self, pids: list[int]) -> None:
        """Keeps the order of the ids, so a pipeline is learned under its first heavy program."""
        watched, self._watched = self._watched, {}
        for pid in sorted(pids):
            before = watched.get(pid)
            with suppress(OSError):  # It has ended, or is another user's.
                if sighting := look_at(pid, self._workspace, before.sighting if before else None):
                    memory = before.memory if before else OwnMemory(pid)
                    self._watched[pid] = _Watched(sighting, memory)

    def _is_heavy(self, process: _Watched) -> bool:
        seen = process.sighting
        # A held program keeps what it has taken, so one that was heavy before is adopted at once.
        # A fork is not, since it may be about to start quite another program.
        if not seen.is_fork and self._learned_memory(seen.key) > self._heavy:
            return True
        if not process.memory.is_above(self._heavy):
            return False
        # An assembler follows each of gcc's compilers, and is small and brief. Once it is adopted,
        # they must leave the wide margin that any program needs.
        return not is_assembler(seen.argv[0]) or process.memory.is_above(_MOST_HEAVY)

    def _may_adopt(self, pid: int) -> bool:
        try:
            os.kill(pid, 0)
        except OSError:  # It has ended, or is another user's.
            return False
        return not self._is_step(pid)

    def _adopt(self, pid: int, seen: Sighting, now: float) -> HeavyProgram:
        above = (self._found[each] for each in procfs.ancestors_of(pid) if each in self._found)
        since = next((found.program.since for found in above), now)
        program = HeavyProgram([pid], seen.name, seen.key, since)
        self._found[pid] = _Found(seen, program)
        self._join_pipelines()
        members = [self._found[each].sighting for each in sorted(program.pids)]
        names = [member.name for member in members if member is seen or not member.is_fork]
        return replace(program, name=step_name(" | ".join(names)))

    def _join_pipelines(self) -> None:
        """Add to each adopted program those that it is piped to, directly or through others."""
        members = list(self._found.values())
        while members:
            member = members.pop()
            for pid, other in self._watched.items():
                is_piped = pid not in self._found and member.sighting.is_piped_to(other.sighting)
                if is_piped and self._may_adopt(pid):
                    member.program.pids.append(pid)
                    self._found[pid] = _Found(other.sighting, member.program)
                    members.append(self._found[pid])

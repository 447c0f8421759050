"""The workers of a build: its tool, which is only measured, and steps, which the tool starts."""

import signal
import time
from functools import partial

from yurt.base import procfs
from yurt.base.kernel_files import read_counters
from yurt.base.process_tree import ProcessTree
from yurt.base.units import KIB
from yurt.engines.local.process import Exits, Process, SubreapedProcess
from yurt.engines.local.supervise import Exit, Supervised, freeze
from yurt.machine.cgroups.base import Cgroup
from yurt.machine.cgroups.peak import MemoryUse
from yurt.machine.sampler import OwnMemory, cpu_seconds_of, memory_of
from yurt.machine.sweep import send
from yurt.model.states import Outcome
from yurt.model.worker import Ending, Launcher, Worker

# After TERM, for a compiler to remove its temporary files, and a make to return its tokens.
_STEP_GRACE = 0.2
# Both are above the build tool's OOM score, in case an outer limit is hit.
_FIRST_VICTIM, _LATER_VICTIM = 1000, 300
_MOST_SAMPLING = 0.05  # The share of a core that measuring a tool's many processes may take.
_SHELLS, _MAKES = ("sh", "dash", "bash"), ("make", "gmake")


class BuildProcesses:
    """With no cgroups, a step's processes are told from the tool's by their ancestors."""

    def __init__(self) -> None:
        self.tree = ProcessTree()
        self.launchers: set[int] = set()
        self.adopted: set[int] = set()
        self.is_ending = False  # yurt has told the tool's processes to end.

    def tool(self, worker: Worker, code_file: str, grace: float, cgroup: Cgroup | None) -> Process:
        tool = (_ToolProcess if cgroup else _SubreapedToolProcess)(worker, code_file, grace, cgroup)
        tool.build = self
        return tool

    def start_step(self, worker: Worker, launcher: Launcher, cgroup: Cgroup | None) -> Process:
        return _StepProcess(worker, launcher, cgroup, self)

    def adopt(self, worker: Worker, pids: list[int], exits: Exits) -> Supervised:
        return _AdoptedProcess(worker, pids, self, exits)


class _ToolProcess(Process):
    build: BuildProcesses
    _next_sample = 0.0
    _left_out: frozenset[int] = frozenset()

    def own_pids(self) -> list[int]:
        return [pid for pid in self._with_adopted() if pid not in self.build.adopted]

    def _with_adopted(self) -> list[int]:
        return self.pids()

    def cpu_seconds(self) -> float | None:
        """The tool is not idle while an adopted program works."""
        seconds = self.cgroup.cpu_seconds() if self.cgroup else None
        return cpu_seconds_of(self._with_adopted()) if seconds is None else seconds

    def usage(self) -> int | None:
        if self.build.adopted - self._left_out:  # Else they would be counted twice.
            self._next_sample = self._sampled = 0.0
        return super().usage()

    def _measure(self) -> MemoryUse:
        """Adopted programs stay in the tool's cgroup, so the rest is then measured one by one."""
        self._left_out = frozenset(self.build.adopted)
        if not self._left_out:
            return super()._measure()
        return MemoryUse(memory_of(self.own_pids(), exact_above=0))

    def _sample(self) -> None:
        if (began := time.monotonic()) >= self._next_sample:
            busy = time.thread_time()
            super()._sample()
            self._next_sample = began + (time.thread_time() - busy) / _MOST_SAMPLING

    def _terminate(self, pids: list[int]) -> None:
        self.build.is_ending = True
        super()._terminate(pids)

    def _memory_kill(self) -> None:
        """If the kernel takes one of its processes, the tool says so, as it would without yurt."""

    def _search_for_runtime(self, used: int) -> None:
        """The tool has no limit for a heap to be sized by."""


class _SubreapedToolProcess(_ToolProcess, SubreapedProcess):
    def usage(self) -> int:
        """Count yurt and the subreaper too, as the capacity may be a limit that yurt cannot see."""
        own = procfs.status_field("self", "RssAnon") + procfs.status_field(self._pid, "RssAnon")
        return (super().usage() or 0) + own * KIB

    def _with_adopted(self) -> list[int]:
        if not self._pid:
            return []
        return self.build.tree.below(self._pid, without=frozenset(self.build.launchers))


class _StepProcess(Process):
    def __init__(
        self, worker: Worker, launcher: Launcher, cgroup: Cgroup | None, build: BuildProcesses
    ) -> None:
        super().__init__(worker, "", _STEP_GRACE, cgroup)
        self._build, self._launcher_pid = build, launcher.pid
        self._kills_before = 0 if cgroup else _kills_for_memory()
        build.launchers.add(self._launcher_pid)
        self.began()
        launcher.launch(cgroup.join_files if cgroup else [], self._ended)

    def _ended(self, status: int | None, tells_of_kill: bool) -> None:
        if status is None:
            self.stop(Outcome.CANCELLED)
        elif tells_of_kill and not self.cgroup and _kills_for_memory() > self._kills_before:
            self.stop(Outcome.EVICTED)
        if not self.cgroup:
            self._build.tree.refresh()
        self.exited(Exit(status))

    def pids(self) -> list[int]:
        if self.cgroup:
            return self.cgroup.pids()
        below = self._build.tree.below(self._launcher_pid)
        return [pid for pid in below if procfs.exists(pid)]

    def stop(self, outcome: Outcome, *, at_once: bool = False) -> None:
        super().stop(outcome)

    def _terminate(self, pids: list[int]) -> None:
        super()._terminate(pids if self.cgroup else freeze(self._fresh_pids))

    def kill(self) -> None:
        if not self.cgroup:
            freeze(self._fresh_pids)
        super().kill()

    def _fresh_pids(self) -> list[int]:
        """A child that is first seen after its parent's death cannot be traced to the step."""
        self._build.tree.refresh()
        return self.pids()

    def set_oom_score(self, score: int) -> None:
        super().set_oom_score(score if score == _FIRST_VICTIM else _LATER_VICTIM)

    def _search_for_runtime(self, used: int) -> None:
        """A step's limit is never lowered, so no heap can be hurt by that."""

    async def release(self, ending: Ending) -> None:
        self._build.launchers.discard(self._launcher_pid)
        ending.tmpfs_bytes = None  # Temporary files, which the next tool in line removes.
        await super().release(ending)


class _AdoptedProcess(Supervised):
    """A process of the tool's, or a pipeline. Only its parent learns how it has ended."""

    def __init__(
        self, worker: Worker, pids: list[int], build: BuildProcesses, exits: Exits
    ) -> None:
        super().__init__(worker, "", 0)
        self._found, self._build, self._exits = pids, build, exits
        self._living: dict[int, OwnMemory] = {}
        self._watched: set[int] = set()
        self._was_told_to_end = False
        self.sampler_enforces = True
        self._watch_new()
        self.began()

    def _watch_new(self) -> None:
        for pid in set(self._found) - self._watched:
            self._watched.add(pid)
            self._living[pid] = OwnMemory(pid)
            self._build.adopted.add(pid)
            self._exits.watch(pid, partial(self._ended, pid))

    def _ended(self, pid: int) -> None:
        del self._living[pid]
        if self.exit.done():
            return
        self._watch_new()
        if self._living:
            if self._size and self.waits_for_children():  # As xargs does, for others to grow in.
                self._size.trim()
            return
        if self._verdict is None and (self._was_told_to_end or self._build.is_ending):
            self._verdict = Outcome.CANCELLED  # Its peak is not what it needs.
        self.exited(Exit(0))

    def pids(self) -> list[int]:
        """A step in the pipeline is a worker of its own."""
        living = () if self.exit.done() else self._living
        return [pid for pid in living if pid not in self._build.launchers]

    def is_told_to_end(self) -> bool:
        is_told = super().is_told_to_end()
        self._was_told_to_end |= is_told
        return is_told

    def stop(self, outcome: Outcome, *, at_once: bool = False) -> None:
        if outcome is not Outcome.CANCELLED:
            super().stop(outcome, at_once=True)
        elif not self.exit.done():
            self._verdict = outcome
            if self._size:
                self._size.close()
            self.exited(Exit(None))

    def kill(self) -> None:
        """make removes a half-written target only if the recipe's own process dies of a signal."""
        for pid in self.pids():
            send(_shells_of_recipe(pid), signal.SIGKILL)
        super().kill()

    def cpu_seconds(self) -> float:
        """It is not idle while a child of its works."""
        return cpu_seconds_of([*self.pids(), *self._children()])

    def waits_for_children(self) -> bool:
        return bool(self._children())

    def _children(self) -> list[int]:
        return [child for pid in self.pids() for child in self._build.tree.below(pid)]

    def unreclaimable(self) -> int:
        """No kernel keeps its peak, so every look counts towards that."""
        self._highest.raise_to(MemoryUse(used := self._sampled_memory()))
        return used

    def _sampled_memory(self) -> int:
        self._watch_new()
        return sum(memory.now() for memory in self._living.values())

    def _search_for_runtime(self, used: int) -> None:
        """It has no limit for a heap to be sized by."""

    async def release(self, ending: Ending) -> None:
        self._build.adopted -= self._watched
        ending.exit_code = None


def _shells_of_recipe(pid: int) -> list[int]:
    """The shells between make and the process, the outermost first, if nothing else is there."""
    shells: list[int] = []
    for ancestor in procfs.ancestors_of(pid):
        if (name := procfs.name_of(ancestor)) not in _SHELLS:
            return shells if name in _MAKES else []
        shells.insert(0, ancestor)
    return []


def _kills_for_memory() -> int:
    """The kernel's count for the whole machine, since it started."""
    return read_counters("/proc/vmstat").get("oom_kill", 0)

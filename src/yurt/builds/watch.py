"""Watches a build as a whole: the memory outside its steps, and what the summary will say."""

from collections import defaultdict, deque

from yurt.base.thinning import Thinned
from yurt.base.units import KIB, MIB
from yurt.builds.supervisor import Supervisor
from yurt.engines.base import Engine, Running
from yurt.model.results import MemorySample
from yurt.policy.sizing import steps
from yurt.sizing.workers import SMALLEST_RESERVATION

TOOL = "the build tool"
TOOL_IDLE_SECONDS = 10.0
MOST_SAMPLES = 600
_KERNEL_BYTES = 96 * KIB  # For each process: its stack, page tables and the like.
_SLACK = 8 * MIB  # By which the kernel's limit on steps lies above the one that yurt keeps.
_NOTICEABLE = 2 * MIB


class Watch:
    def __init__(self, engine: Engine, supervisor: Supervisor, began: float) -> None:
        assert engine.capacity
        self.memory = Thinned(MOST_SAMPLES, _total)
        self.peak = 0
        #: For each number of steps in hand, the seconds in which one more could have run.
        self.spare_seconds: dict[int, float] = defaultdict(float)
        self._engine, self._capacity = engine, engine.capacity.memory
        self._supervisor, self._admission = supervisor, supervisor.admission
        self._began = self._looked = self._tool_worked = began
        self._held = 0
        self._outside = deque[int](maxlen=3)
        self._smallest_step = self._capacity
        self._tool_cpu = 0.0
        self._admission.keep_free(steps.headroom(self._capacity))

    def look(self, tool: Running, now: float) -> None:
        active = self._supervisor.scheduler.active()
        in_steps = sum(each.running.usage() or 0 for each in active if each.running)
        pids, in_tool = tool.own_pids(), tool.usage() or 0
        self._hold(in_tool + _KERNEL_BYTES * len(pids), in_steps)
        self._record(
            MemorySample(
                seconds=round(now - self._began, 2), steps_bytes=in_steps, tool_bytes=in_tool
            )
        )
        self._note_spare_room(now)
        self._supervisor.catcher.look(tool)
        if abs((cpu := tool.cpu_seconds() or 0.0) - self._tool_cpu) > 0.1:
            self._tool_cpu, self._tool_worked = cpu, now
        if active:
            self._tool_worked = now
        is_idle = now - self._tool_worked > TOOL_IDLE_SECONDS
        self._supervisor.look_after_steps(now, is_tool_idle=is_idle)

    def _hold(self, in_tool: int, in_steps: int) -> None:
        """Count the tool; or yurt and all other programs too, if they eat into the capacity."""
        if (available := self._engine.available_memory()) is not None:
            known = in_steps + self._admission.used_by_others()
            self._outside.append(self._capacity - available - known)
        # The least of the last few, since a step that is just starting or ending looks like others.
        size = max(in_tool, min(self._outside, default=0)) + _SLACK
        size = max(0, min(size, self._capacity - SMALLEST_RESERVATION))
        # Not at each small change, since under systemd a new limit takes a call to it.
        slack = max(_NOTICEABLE, self._capacity // 500)
        if not self._held - 2 * slack < size <= self._held:
            self._held = size + slack
            self._admission.hold(TOOL, self._held)

    def _record(self, sample: MemorySample) -> None:
        self.peak = max(self.peak, _total(sample))
        self.memory.add(sample.seconds, sample)

    def _note_spare_room(self, now: float) -> None:
        for grant in self._admission.packer.account.grants.values():
            if grant.claim.step:
                self._smallest_step = min(self._smallest_step, grant.resources.memory)
        free = self._admission.free_resources()
        if free.cpu >= 1 and free.memory >= self._smallest_step:
            self.spare_seconds[len(self._supervisor.steps)] += now - self._looked
        self._looked = now


def _total(sample: MemorySample) -> int:
    return sample.steps_bytes + sample.tool_bytes

"""Measures a build as a whole: the memory outside its steps, and what the summary will say."""

from collections import defaultdict, deque
from collections.abc import Collection

from yurt.base.thinning import Thinned
from yurt.base.units import KIB, MIB
from yurt.engines.parts import Processes
from yurt.machine.governor import MemoryGovernor
from yurt.machine.protocols import Machine
from yurt.model.results import MemorySample
from yurt.policy.sizing.steps import headroom
from yurt.sizing.workers import SMALLEST_RESERVATION

TOOL = "the build tool"
TOOL_IDLE_SECONDS = 10.0
MOST_SAMPLES = 600
_KERNEL_BYTES = 96 * KIB  # One process's stack, page tables and the like.
_SLACK = 8 * MIB  # The gap between yurt's limit on steps and the kernel's, which lies above.
_NOTICEABLE = 2 * MIB


class BuildMonitor:
    def __init__(self, machine: Machine, governor: MemoryGovernor, began: float) -> None:
        self.memory = Thinned(MOST_SAMPLES, _total)
        self.peak = 0
        #: The seconds in which one more step could have run, by the number of steps in hand.
        self.spare_seconds: dict[int, float] = defaultdict(float)
        self._machine, self._governor = machine, governor
        self._capacity = self._smallest_step = machine.capacity.memory
        self._began = self._looked = self._tool_worked = began
        self._counted, self._tool_cpu = 0, 0.0
        self._outside = deque[int](maxlen=3)
        governor.keep_free(headroom(self._capacity))

    @property
    def is_tool_idle(self) -> bool:
        return self._looked - self._tool_worked > TOOL_IDLE_SECONDS

    def look(self, tool: Processes, steps: Collection[Processes], in_hand: int, now: float) -> None:
        """`steps` are those that run, adopted or not. `in_hand` counts those that were caught."""
        in_steps, in_tool = sum(step.usage() or 0 for step in steps), tool.usage() or 0
        self._count_tool(in_tool + _KERNEL_BYTES * len(tool.own_pids()), in_steps)
        seconds = round(now - self._began, 2)
        self.peak = max(self.peak, in_steps + in_tool)
        self.memory.add(
            seconds, MemorySample(seconds=seconds, steps_bytes=in_steps, tool_bytes=in_tool)
        )
        self._smallest_step = min([self._smallest_step, *self._governor.step_sizes()])
        free = self._governor.free_resources()
        if free.cpu >= 1 and free.memory >= self._smallest_step:
            self.spare_seconds[in_hand] += now - self._looked
        self._looked = now
        if abs((cpu := tool.cpu_seconds() or 0.0) - self._tool_cpu) > 0.1:
            self._tool_cpu, self._tool_worked = cpu, now
        if self._governor.step_sizes():
            self._tool_worked = now

    def _count_tool(self, in_tool: int, in_steps: int) -> None:
        """Count the tool; or yurt and all other programs too, if they eat into the capacity."""
        if (available := self._machine.available_memory()) is not None:
            known = in_steps + self._governor.used_by_others()
            self._outside.append(self._capacity - available - known)
        # The least of the last few, since a step that is just starting or ending looks like others.
        size = max(in_tool, min(self._outside, default=0)) + _SLACK
        size = max(0, min(size, self._capacity - SMALLEST_RESERVATION))
        # Ignore small changes, since under systemd each new limit takes a call to it.
        slack = max(_NOTICEABLE, self._capacity // 500)
        if not self._counted - 2 * slack < size <= self._counted:
            self._counted = size + slack
            self._governor.count(TOOL, self._counted)


def _total(sample: MemorySample) -> int:
    return sample.steps_bytes + sample.tool_bytes

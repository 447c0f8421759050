"""Steps that are too small to be worth managing. They start at once, as if they were no steps.

One that turns out larger is cut short, and begins again in the same process as an ordinary step.
"""

import os
import select
import signal
import time
from collections.abc import Callable

from msgspec import Struct
from msgspec.structs import replace

from yurt.base import procfs
from yurt.base.kernel_files import read
from yurt.base.process_tree import ProcessTree
from yurt.builds.catcher import StepRequest
from yurt.builds.step import remove_drafts
from yurt.builds.tools.command import Command
from yurt.machine import sampler, subreaper, sweep
from yurt.policy.sizing import steps


class _Process(Struct, frozen=True):
    request: StepRequest
    pidfd: int
    began: float


class Unmanaged:
    def __init__(self, is_tiny: Callable[[Command], bool], free_memory: Callable[[], int]) -> None:
        self._is_tiny, self._free_memory = is_tiny, free_memory
        self._running: dict[int, _Process] = {}
        self._pids: dict[int, int] = {}  # Keyed by pidfd.
        self._exits = select.poll()
        self._tree = ProcessTree()
        self._has_misjudged = False

    def __contains__(self, pid: int) -> bool:
        self._drop_ended()
        return pid in self._running

    def takes(self, pid: int, request: StepRequest) -> bool:
        program, command = request.program, request.command
        assert command
        if self._has_misjudged or not (command.may_go_unmanaged and _writes_a_file(command)):
            return False
        if not (self._has_room(len(self._running) + 1) and self._is_tiny(command)):
            return False
        pidfd = os.pidfd_open(pid)
        self._exits.register(pidfd, select.POLLIN)
        # Leave the environment unread. If the step has to begin again, /proc has it.
        request = replace(request, program=replace(program, env={}))
        self._running[pid], self._pids[pidfd] = _Process(request, pidfd, time.time()), pid
        return True

    def outgrown(self) -> list[int]:
        """The steps to cut short. One that may have printed is spared while there is room."""
        self._drop_ended()
        found = []
        for pid, running in self._running.items():
            if time.time() - running.began < steps.TINY_SECONDS:
                continue
            pids = [pid, *self._tree.below(pid)]
            memory = sampler.memory_of(pids, exact_above=steps.OUTGROWN_BYTES)
            if steps.has_outgrown(memory, sampler.cpu_seconds_of(pids)):
                self._has_misjudged = True
                if not (any(map(_has_written, pids)) and self._has_room(len(self._running))):
                    found.append(pid)
        return found

    def cut_short(self, pid: int) -> StepRequest:
        """End what the stopped process has started, and return the request with which it began."""
        running = self._drop(pid)
        # If its `execve` failed, it may still share its memory with the build tool.
        if procfs.arguments_of(pid) != list(running.request.program.argv):
            raise ProcessLookupError
        env = procfs.environment_of(pid)
        while children := subreaper.descendants(pid):
            sweep.send(children, signal.SIGKILL)
        request = running.request
        assert request.command
        remove_drafts(request.command.output or "", running.began)
        return replace(request, program=replace(request.program, env=env))

    def _has_room(self, count: int) -> bool:
        return steps.has_room_for_unmanaged(count, self._free_memory())

    def _drop_ended(self) -> None:
        if self._running:
            for pidfd, _ in self._exits.poll(0):
                self._drop(self._pids[pidfd])

    def _drop(self, pid: int) -> _Process:
        running = self._running.pop(pid)
        del self._pids[running.pidfd]
        self._exits.unregister(running.pidfd)
        os.close(running.pidfd)
        return running


def _writes_a_file(command: Command) -> bool:
    """Whether the output is a file. A pipe's reader would get the start of it twice."""
    output = command.output
    return bool(output and (os.path.isfile(output) or not os.path.lexists(output)))


def _has_written(pid: int) -> bool:
    return "\nwchar: 0\n" not in read(f"/proc/{pid}/io")

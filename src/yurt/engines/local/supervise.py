"""The life of a local worker once it has started: watching, stopping and the verdict."""

import asyncio
import logging
import os
import signal
import time
from abc import abstractmethod
from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING

from msgspec import Struct

from yurt.base import procfs
from yurt.base.kernel_files import read
from yurt.base.ticks import call_within
from yurt.base.units import MIB, counted
from yurt.engines.base import Running, read_app_code, signal_behind
from yurt.engines.judge import SMALL_PEAK, Evidence, judge
from yurt.machine import sampler
from yurt.machine.cgroups.base import Cgroup, write
from yurt.machine.cgroups.peak import MemoryUse
from yurt.machine.growing_size import GrowingSize, GrowingSizes
from yurt.machine.sweep import send
from yurt.model.states import Outcome
from yurt.model.worker import Ending, Log, Terminal, Worker

if TYPE_CHECKING:
    from yurt.engines.local.holding import Hold
    from yurt.engines.local.logs import LogPump

log = logging.getLogger(__name__)

LINGER_SECONDS = 2  # For processes that a job leaves behind, to finish by themselves.
BRIEF_SECONDS = 0.005  # A job that ends sooner has its output read once, at its end.
SAMPLE_SECONDS = 0.1
FRESH_SECONDS = 0.02  # A sample this recent is not taken again.
UNKILLABLE_SECONDS = 30  # A process stuck in the kernel must not hang the run.
_SMALLEST_RUNTIME = 8 * MIB  # No JVM or Node runs in less.
_PAUSE_SECONDS = 1.0  # For a command that handles SIGTSTP to put the terminal in order and stop.
NODE = os.uname().nodename


class Exit(Struct, frozen=True):
    """What is known of the command's own process when it ends."""

    code: int | None  # 128 + N for signal N.
    largest_process: int = 0
    file_traffic: int = 0
    cpu_seconds: float | None = None
    signal: int | None = None

    @staticmethod
    def of(wait_status: int, largest: int, traffic: int, cpu_seconds: float) -> "Exit":
        if (code := os.waitstatus_to_exitcode(wait_status)) >= 0:
            return Exit(code, largest, traffic, cpu_seconds)
        return Exit(128 - code, largest, traffic, cpu_seconds, -code)


def freeze(pids: Callable[[], list[int]]) -> list[int]:
    """Stop processes until a fresh listing shows no new one, so that none is left to fork."""
    stopped: set[int] = set()
    while new := set(pids()) - stopped:
        send(sorted(new), signal.SIGSTOP)
        stopped |= new
    return sorted(stopped)


class Supervised(Running):
    """Subclasses start the command, list its processes and call `exited`."""

    def __init__(self, worker: Worker, code_file: str, grace: float) -> None:
        self.worker = worker
        self.cgroup: Cgroup | None = None
        self.sampler_enforces = False
        #: Where its size is entered, if it may grow.
        self.sizes: GrowingSizes | None = None
        self._size: GrowingSize | None = None
        self._hold: Hold | None = None
        self._code_file = code_file
        self.grace = grace
        self._log: LogPump | None = None
        self._loop = asyncio.get_running_loop()
        self.exit: asyncio.Future[Exit] = self._loop.create_future()
        self._began = self._sampled = time.monotonic()
        self._seconds = 0.0
        self._timer: asyncio.TimerHandle | None = None
        self._now: int | None = None
        self._highest = MemoryUse()
        self._reading: MemoryUse | None = None  # The latest for its `GrowingSize`.
        self._read_at = 0.0
        self._verdict: Outcome | None = None
        self._detail: str | None = None
        self._kill_at: float | None = None
        self._paused_at: float | None = None
        self._heap_runtime: str | None = None
        self._searched_at_usage = 0

    @abstractmethod
    def pids(self) -> list[int]:
        """Every live process of the job."""

    @abstractmethod
    async def release(self, ending: Ending) -> None:
        """Remove what held the job, and add to the ending whatever only that can tell."""

    def poll(self) -> None:
        """Call `exited` now if the command has ended, ahead of the event loop."""
        return

    def clear_if_vacant(self) -> bool:
        """Whether no process is left. Read the evidence first, since this may remove it."""
        return False

    def kill(self) -> None:
        send(self.pids(), signal.SIGKILL)

    def open_log(self) -> int | None:
        """The descriptor for the job's output, unless it has the caller's own."""
        if not self._log and isinstance(io := self.worker.io, Log | Terminal):
            from yurt.engines.local.logs import LogPump
            from yurt.engines.masking import masker_for

            masker = masker_for(self.worker.spec)
            if isinstance(io, Log):
                self._log = LogPump(io.path, masker, rotates=io.rotates)
            else:
                self._log = LogPump(io.path, masker, io.keys)
        return self._log.inlet if self._log else None

    def close_log(self) -> str | None:
        """Return what went wrong with the log, if anything."""
        pump, self._log = self._log, None
        if pump:
            pump.close()
        return pump.problem if pump else None

    def began(self, first_look: float = BRIEF_SECONDS) -> None:
        self._began = time.monotonic()
        if self._log or self.worker.growth:
            self._timer = self._loop.call_later(first_look, self._attend)
        else:
            self._timer = self._loop.call_later(SAMPLE_SECONDS, self._tick)

    def stop_watching(self) -> None:
        if self._timer:
            self._timer.cancel()

    def _attend(self) -> None:
        if self._log:
            self._log.follow()
        self._timer = self._loop.call_later(SAMPLE_SECONDS - BRIEF_SECONDS, self._tick)
        is_ending = self.exit.done() or self._verdict
        if (terms := self.worker.growth) and self.sizes and not is_ending:
            self._size = GrowingSize(self.worker, terms, self, self.sizes)
            self._size.start(self._began)

    def exited(self, result: Exit) -> None:
        if not self.exit.done():
            self._seconds = self.elapsed
            self.exit.set_result(result)

    @property
    def processes(self) -> "Supervised":
        return self

    @property
    def elapsed(self) -> float:
        return time.monotonic() - self._began - self.held_seconds

    @property
    def size(self) -> int:
        return self._size.size if self._size else self.worker.memory

    @property
    def held_seconds(self) -> float:
        return self._size.held_seconds if self._size else 0.0

    def usage(self) -> int | None:
        if not self.exit.done() and time.monotonic() - self._sampled > FRESH_SECONDS:
            self._sample()
        return self._now

    def held_by_services(self) -> int:
        return 0

    def unreclaimable(self) -> int:
        if self.cgroup:
            self._reading, self._read_at = self.cgroup.usage(), time.monotonic()
            return self._reading.unreclaimable if self._reading else 0
        return sampler.memory_of(self.own_pids(), exact_above=self.size)

    def has_brake(self) -> bool:
        return bool(self.cgroup and self.cgroup.version == 2 and not self.worker.spec.image)

    def waits_for_children(self) -> bool:
        return False

    def set_memory_limit(self, limit: int, brake: int | None) -> None:
        # cgroup v1 refuses a limit below what is in use.
        with suppress(OSError):
            if self.cgroup:
                self.cgroup.move_memory_limit(limit, brake)

    def freeze(self) -> None:
        from yurt.engines.local.holding import Hold

        self._hold = self._hold or Hold()
        # A process may fork as it is being stopped. What is missed is caught if it takes memory.
        if self._hold.add(self.pids()):
            self._hold.add(self.pids())

    def thaw(self) -> None:
        assert self._hold
        self._hold.release()

    def is_told_to_end(self) -> bool:
        from yurt.engines.local.holding import has_ending_signal

        return has_ending_signal(self.own_pids())

    def can_page_out(self) -> bool:
        return bool(self.cgroup and self.cgroup.can_page_out())

    async def page_out(self) -> None:
        assert self.cgroup
        await asyncio.to_thread(self.cgroup.page_out)

    def own_pids(self) -> list[int]:
        return self.pids()

    def cpu_seconds(self) -> float | None:
        seconds = self.cgroup.cpu_seconds() if self.cgroup else None
        return sampler.cpu_seconds_of(self.own_pids()) if seconds is None else seconds

    def set_oom_score(self, score: int) -> None:
        for pid in self.pids():
            with suppress(OSError):
                write(f"/proc/{pid}/oom_score_adj", score)

    def stop(self, outcome: Outcome, *, at_once: bool = False) -> None:
        if outcome is Outcome.TIMEOUT:
            self.poll()  # After yurt was held up, the timer fires before news of an earlier end.
            if self.exit.done():
                return
        log.debug("%s: stopping it as %s, at once: %s", self.worker.id, outcome, at_once)
        if not self.exit.done() and self._verdict is None:
            self._verdict = self._memory_kill() or outcome
            if self._verdict is Outcome.TIMEOUT:
                self._detail = f"{counted(len(self.pids()), 'process')} killed"
        if at_once:
            self._kill_at = 0.0
            self.kill()
        elif self._kill_at is None:
            self._terminate(self.pids())
        if self._size:
            self._size.close()

    def pass_on(self, number: int, *, to_group: bool) -> None:
        pids = self.pids()
        if (main := procfs.oldest(pids)) is None:
            # A runtime's processes may be out of yurt's sight.
            super().pass_on(number, to_group=to_group)
        elif not to_group:
            send([main], number)
        elif (group := procfs.group_of(main)) != os.getpgrp():
            send([pid for pid in pids if procfs.group_of(pid) == group], number)

    def pause(self, *, to_group: bool) -> bool:
        if self._size:
            self._size.excuse()
        main = procfs.oldest(self.pids())
        if main and procfs.group_of(main) == os.getpgrp():
            self.pass_on(signal.SIGTSTP, to_group=to_group)
            give_up = time.monotonic() + _PAUSE_SECONDS
            while not procfs.is_stopped(main):
                if time.monotonic() > give_up:
                    return False
                time.sleep(0.005)
        else:
            # The kernel drops SIGTSTP for a job that has a session of its own.
            freeze(self.pids)
        self._paused_at = time.monotonic()
        return True

    def resume(self) -> None:
        if self._paused_at is None:
            return
        paused, self._paused_at = time.monotonic() - self._paused_at, None
        self._began += paused
        self._kill_at = self._kill_at and self._kill_at + paused
        # The shell's `fg` has woken those that are in yurt's own group.
        own, pids = os.getpgrp(), self.pids()
        asleep = [pid for pid in pids if procfs.group_of(pid) != own or procfs.is_stopped(pid)]
        send(asleep, signal.SIGCONT)

    def _terminate(self, pids: list[int]) -> None:
        self._kill_at = time.monotonic() + self.grace
        send(pids, signal.SIGTERM)
        send(pids, signal.SIGCONT)  # A stopped process cannot act on TERM.

    def _tick(self) -> None:
        self._timer = call_within(self._loop, SAMPLE_SECONDS, self._tick)
        self.usage()
        if self._log:
            self._log.follow_size()
        if self._kill_at is not None and time.monotonic() >= self._kill_at:
            self.kill()

    def _sample(self) -> None:
        self._sampled = time.monotonic()
        usage = self._measure()
        self._now = usage.needed
        self._highest.raise_to(usage)
        self._search_for_runtime(usage.needed)
        if self._verdict is not None:
            return
        limit = self.worker.growth.cap if self.worker.growth else self.worker.limit
        if self.sampler_enforces and usage.needed > limit:
            self.stop(Outcome.OOM, at_once=True)
        elif killed := self._memory_kill():
            # The kernel may have taken just one child, and the rest must not carry on without it.
            self.stop(killed, at_once=True)

    def _measure(self) -> MemoryUse:
        if self._reading and time.monotonic() - self._read_at < FRESH_SECONDS:
            return self._reading
        return (self.cgroup and self.cgroup.usage()) or MemoryUse(self._sampled_memory())

    def _sampled_memory(self) -> int:
        return sampler.memory_of(self.own_pids(), exact_above=self._highest.needed)

    def _memory_kill(self) -> Outcome | None:
        return self.cgroup.memory_kill() if self.cgroup else None

    def _search_for_runtime(self, used: int) -> None:
        """Search only when memory has moved as for a new runtime, since this reads all maps."""
        has_moved = abs(used - self._searched_at_usage) > max(_SMALLEST_RUNTIME, used // 5)
        if has_moved and not self._heap_runtime:
            self._searched_at_usage = used
            self._heap_runtime = procfs.heap_runtime(self.pids())

    async def wait(self) -> Ending:
        result = await self.exit
        self.stop_watching()
        ending = self._judge(result)
        if not self.clear_if_vacant():
            if self._log:
                self._log.follow()
            if self.worker.is_job and ending.outcome in (Outcome.OK, Outcome.EXIT) and self.pids():
                left = await self._linger()
                ending = self._judge(result)  # What lingered may have run out of memory since.
                ending.left_behind = left or None
            await self._end_stragglers(at_once=ending.outcome in (Outcome.OOM, Outcome.EVICTED))
        if os.access(self._code_file, os.F_OK):
            ending.app_code = read_app_code(read(self._code_file))
            with suppress(OSError):
                os.unlink(self._code_file)
        if self._size:
            self._size.complete(ending)
        await self.release(ending)
        ending.detail = self.close_log() or ending.detail
        return ending

    def _judge(self, result: Exit) -> Ending:
        cgroup = self.cgroup
        memory_kill = None if self._verdict else self._memory_kill()
        kernel_peak = cgroup.peak() if cgroup else None
        is_small = kernel_peak is not None and kernel_peak <= SMALL_PEAK
        last = (cgroup.usage() if cgroup and not is_small else None) or MemoryUse()
        self._highest.raise_to(last)
        seen = Evidence(
            exit_code=result.code,
            stopped_as=self._verdict,
            memory_kill=memory_kill,
            kernel_peak=kernel_peak,
            highest=self._highest,
            largest_process=result.largest_process,
            file_traffic=result.file_traffic,
        )
        ending = judge(seen)
        if ending.outcome is Outcome.EXIT and cgroup and cgroup.refused_a_fork():
            self._detail = "it ran out of processes; raise TasksMax or pids.max"
            if most := self.worker.spec.pids_max:
                self._detail = f"it reached pids_max ({most})"
        cpu_seconds = cgroup.cpu_seconds() if cgroup else None
        ending.cpu_seconds = result.cpu_seconds if cpu_seconds is None else cpu_seconds
        ending.signal = signal_behind(result.code) if self.worker.spec.image else result.signal
        ending.tmpfs_bytes, ending.heap_runtime = last.shared or None, self._heap_runtime
        ending.seconds, ending.node, ending.detail = round(self._seconds, 4), NODE, self._detail
        return ending

    async def _linger(self) -> list[str]:
        """Wait for what the command left running, such as `>(gzip)`. Name those that go on."""
        pause, give_up = 0.001, self.elapsed + LINGER_SECONDS
        while (pids := self.pids()) and self.elapsed < give_up and self._kill_at is None:
            await asyncio.sleep(pause)
            pause = min(2 * pause, 0.05)
        return procfs.names(pids)

    async def _end_stragglers(self, *, at_once: bool) -> None:
        pause, give_up = 0.001, time.monotonic() + self.grace + UNKILLABLE_SECONDS
        while (pids := self.pids()) and time.monotonic() < give_up:
            if at_once or (self._kill_at is not None and time.monotonic() >= self._kill_at):
                self.kill()
            elif self._kill_at is None:
                self._terminate(pids)
            await asyncio.sleep(pause)
            pause = min(2 * pause, 0.05)

"""The life of a local worker once it has started: watching, stopping and the verdict."""

import asyncio
import os
import signal
import time
from abc import abstractmethod
from contextlib import suppress

from msgspec import Struct

from yurt.engines.base import Ending, Running, Worker, read_app_code
from yurt.engines.local import watchdog
from yurt.engines.local.cgroups.base import Cgroup, read, write
from yurt.engines.local.logs import LogPump
from yurt.engines.local.sweep import send
from yurt.engines.peak import Usage, needed_peak
from yurt.spec.states import Outcome
from yurt.spec.units import MIB, counted

BRIEF_SECONDS = 0.005  # A job that ends sooner has its output read once, at its end.
SAMPLE_SECONDS = 0.1
FRESH_SECONDS = 0.02  # A sample this recent is not taken again.
UNKILLABLE_SECONDS = 30  # A process stuck in the kernel must not hang the run.
_SMALL_PEAK = 4 * MIB  # Not worth telling apart from cache.
_NODE = os.uname().nodename


class Exit(Struct, frozen=True):
    """What is known of the command's own process when it ends."""

    code: int | None  # 128 + N for signal N.
    largest_process: int = 0
    file_traffic: int = 0
    cpu_seconds: float | None = None


def exit_code(wait_status: int) -> int:
    code = os.waitstatus_to_exitcode(wait_status)
    return code if code >= 0 else 128 - code


class Supervised(Running):
    """Subclasses start the command, list its processes and call `exited`."""

    def __init__(self, worker: Worker, code_file: str, grace: float) -> None:
        self.worker = worker
        self.cgroup: Cgroup | None = None
        self.watchdog_enforces = False
        self._code_file = code_file
        self._grace = grace
        self._log: LogPump | None = None
        self._loop = asyncio.get_running_loop()
        self._exit: asyncio.Future[Exit] = self._loop.create_future()
        self._began = self._sampled = time.monotonic()
        self._seconds = 0.0
        self._timer: asyncio.TimerHandle | None = None
        self._now: int | None = None
        self._highest = Usage()
        self._verdict: Outcome | None = None
        self._detail: str | None = None
        self._kill_at: float | None = None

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
        """True if no process is left. It may remove the evidence, so read that first."""
        return False

    def kill(self) -> None:
        send(self.pids(), signal.SIGKILL)

    def open_log(self) -> int | None:
        """The descriptor for the job's output; None if it has the caller's own."""
        self._log = LogPump(self.worker.log) if self.worker.log else None
        return self._log.inlet if self._log else None

    def close_log(self) -> str | None:
        """Gives what went wrong with the log, if anything."""
        log, self._log = self._log, None
        if log:
            log.close()
        return log.problem if log else None

    def began(self) -> None:
        self._began = time.monotonic()
        self._timer = self._loop.call_later(BRIEF_SECONDS, self._attend)

    def _attend(self) -> None:
        if self._log:
            self._log.follow()
        self._timer = self._loop.call_later(SAMPLE_SECONDS - BRIEF_SECONDS, self._tick)

    def exited(self, result: Exit) -> None:
        if not self._exit.done():
            self._seconds = self.elapsed
            self._exit.set_result(result)

    @property
    def elapsed(self) -> float:
        return time.monotonic() - self._began

    def usage(self) -> int | None:
        if not self._exit.done() and time.monotonic() - self._sampled > FRESH_SECONDS:
            self._sample()
        return self._now

    def expose(self, score: int) -> None:
        for pid in self.pids():
            with suppress(OSError):
                write(f"/proc/{pid}/oom_score_adj", score)

    def stop(self, outcome: Outcome, *, at_once: bool = False) -> None:
        if not self._exit.done() and self._verdict is None:
            self._verdict = (self.cgroup and self.cgroup.memory_kill()) or outcome
            if self._verdict is Outcome.TIMEOUT:
                self._detail = f"{counted(len(self.pids()), 'process')} killed"
        if at_once:
            self._kill_at = 0.0
            self.kill()
        elif self._kill_at is None:
            self._terminate(self.pids())

    def _terminate(self, pids: list[int]) -> None:
        self._kill_at = time.monotonic() + self._grace
        send(pids, signal.SIGTERM)
        send(pids, signal.SIGCONT)  # A stopped process cannot act on TERM.

    def _tick(self) -> None:
        self._timer = self._loop.call_later(SAMPLE_SECONDS, self._tick)
        self.usage()
        if self._kill_at is not None and time.monotonic() >= self._kill_at:
            self.kill()

    def _sample(self) -> None:
        self._sampled = time.monotonic()
        usage = self.cgroup.usage() if self.cgroup else None
        if usage is None:
            usage = Usage(watchdog.memory_of(self.pids(), exact_above=self._highest.needed))
        self._now = usage.needed
        self._highest.raise_to(usage)
        if self._verdict is not None:
            return
        if self.watchdog_enforces and usage.needed > self.worker.limit:
            self.stop(Outcome.OOM, at_once=True)
        elif self.cgroup and (killed := self.cgroup.memory_kill()):
            # The kernel may have taken just one child, and the rest must not carry on without it.
            self.stop(killed, at_once=True)

    async def wait(self) -> Ending:
        result = await self._exit
        if self._timer:
            self._timer.cancel()
        ending = self._judge(result)
        if not self.clear_if_vacant():
            await self._end_stragglers(at_once=ending.outcome in (Outcome.OOM, Outcome.EVICTED))
        if os.access(self._code_file, os.F_OK):
            ending.app_code = read_app_code(read(self._code_file))
            with suppress(OSError):
                os.unlink(self._code_file)
        await self.release(ending)
        ending.detail = self.close_log() or ending.detail
        return ending

    def _judge(self, result: Exit) -> Ending:
        cgroup = self.cgroup
        outcome = self._verdict or (cgroup and cgroup.memory_kill())
        if not outcome:
            outcome = {0: Outcome.OK, None: Outcome.LOST}.get(result.code, Outcome.EXIT)
        if outcome is Outcome.EXIT and cgroup and cgroup.refused_a_fork():
            self._detail = f"it reached pids_max ({self.worker.spec.pids_max})"
        kernel_peak = cgroup.peak() if cgroup else None
        if kernel_peak is not None and (kernel_peak <= _SMALL_PEAK or outcome is Outcome.OOM):
            peak: int | None = kernel_peak or None
        else:
            self._highest.raise_to((cgroup and cgroup.usage()) or Usage())
            peak = needed_peak(
                self._highest,
                kernel_peak=kernel_peak,
                largest_process=result.largest_process,
                file_traffic=result.file_traffic,
            )
        cpu_seconds = cgroup.cpu_seconds() if cgroup else None
        return Ending(
            outcome=outcome,
            exit_code=result.code,
            peak_bytes=peak,
            cpu_seconds=result.cpu_seconds if cpu_seconds is None else cpu_seconds,
            seconds=round(self._seconds, 4),
            node=_NODE,
            detail=self._detail,
        )

    async def _end_stragglers(self, *, at_once: bool) -> None:
        if self._log:
            self._log.follow()
        pause, give_up = 0.001, time.monotonic() + self._grace + UNKILLABLE_SECONDS
        while (pids := self.pids()) and time.monotonic() < give_up:
            if at_once or (self._kill_at is not None and time.monotonic() >= self._kill_at):
                self.kill()
            elif self._kill_at is None:
                self._terminate(pids)
            await asyncio.sleep(pause)
            pause = min(2 * pause, 0.05)

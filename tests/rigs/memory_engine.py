"""An engine with no processes: it acts out a few kinds of shell statement, on the loop's clock.

As a module, `python -m tests.rigs.memory_engine YURT ARGUMENT...` is yurt with this for its local engine.
"""

import asyncio
import re
import signal
import sys
from pathlib import Path

from yurt.engines.base import Engine, Running
from yurt.machine.growing_size import GrowingSizes
from yurt.model.resources import Resources
from yurt.model.starting import StartFailed
from yurt.model.states import Outcome
from yurt.model.worker import Ending

MIB = 2**20
_STATEMENT = re.compile(
    r"""\s*(?:\[\ \$YURT_ATTEMPT\ =\ (?P<unless_attempt>\d+)\ \]\ \|\|\ )?(?:
        dd\ if=/dev/zero\ of=/dev/null\ bs=(?P<take>\d+)M\ count=1(?:\ \|\|\ true)?
      | (?P<how>sleep|compute)\ (?P<seconds>[\d.]+)(?:\ &\ wait)?
      | exit\ (?P<exit>\d+)
      | kill\ -(?P<kill>\d+)\ \$\$
      | echo\ (?P<code>\d+)\ >"\$YURT_CODE_FILE"
      | echo\ (?P<echo>[\w ]+?)(?:\ >/dev/stderr)?
      | trap\ '(?P<trap>[^']*)'\ TERM
      | \{\ (?P<group>[^}]*);\ \}
      | true
    )\s*(?:;|$)""",
    re.VERBOSE,
)


def _parse(script):
    statements, position = [], 0
    while position < len(script):
        if not (match := _STATEMENT.match(script, position)):
            raise StartFailed(f"the in-memory engine cannot act out {script[position:]!r}")
        statements.append(match)
        position = match.end()
    return statements


class _Ended(Exception):
    pass


class MemoryRunning(Running):
    def __init__(self, worker, grace):
        self.worker, self._grace = worker, grace
        self._loop = asyncio.get_running_loop()
        self._began, self._used, self._cpu_since = self._loop.time(), MIB, None
        self._ending = Ending(outcome=Outcome.OK, exit_code=0, peak_bytes=MIB, cpu_seconds=0)
        self._verdict = self._trap = None
        self._signals = asyncio.Queue()
        self._task = asyncio.create_task(self._live(_parse(worker.command[-1])))

    @property
    def elapsed(self):
        return self._loop.time() - self._began

    def usage(self):
        return self._used

    @property
    def processes(self):
        return self

    def held_by_services(self):
        return 0

    def own_pids(self):
        return []

    def set_oom_score(self, score):
        pass

    def pause(self, *, to_group):
        return True

    def resume(self):
        pass

    def cpu_seconds(self):
        return self._ending.cpu_seconds + (
            self.elapsed - self._cpu_since if self._cpu_since is not None else 0
        )

    async def wait(self):
        await self._task
        ending = self._ending
        ending.outcome = self._verdict or (Outcome.EXIT if ending.exit_code else Outcome.OK)
        ending.seconds = self.elapsed
        return ending

    def stop(self, outcome, *, at_once=False):
        if not self._task.done():
            self._verdict = self._verdict or outcome
            self._signals.put_nowait(signal.SIGTERM)
            self._loop.call_later(0 if at_once else self._grace, self.pass_on, signal.SIGKILL)

    def pass_on(self, number, *, to_group=False):
        self._signals.put_nowait(number)

    async def _live(self, statements):
        Path(self.worker.log).touch()
        try:
            await self._act(statements)
        except _Ended as end:
            (self._ending.exit_code,) = end.args

    async def _act(self, statements):
        for each in statements:
            if each["unless_attempt"] == self.worker.env["YURT_ATTEMPT"]:
                continue
            if each["take"]:
                self._take(int(each["take"]) * MIB)
            elif each["seconds"]:
                await self._pass(float(each["seconds"]), is_busy=each["how"] == "compute")
            elif each["exit"] or each["kill"]:
                raise _Ended(int(each["exit"] or 128 + int(each["kill"])))
            elif each["code"]:
                self._ending.app_code = int(each["code"])
            elif each["echo"]:
                with open(self.worker.log, "a") as log:
                    print(each["echo"], file=log)
            elif each["trap"] is not None:
                self._trap = _parse(each["trap"])
            elif each["group"]:
                await self._act(_parse(each["group"]))

    def _take(self, size):
        """Unlike dd, it keeps the memory until it ends."""
        self._used = min(size, self.worker.limit)
        self._ending.peak_bytes = max(self._ending.peak_bytes, self._used)
        if size >= self.worker.limit:
            self._verdict = Outcome.OOM
            raise _Ended(137)

    async def _pass(self, seconds, *, is_busy):
        self._cpu_since = self.elapsed if is_busy else None
        try:
            async with asyncio.timeout(seconds):
                while (
                    number := await self._signals.get()
                ) == signal.SIGTERM and self._trap is not None:
                    await self._act(self._trap)
                raise _Ended(128 + number)
        except TimeoutError:
            self._ending.cpu_seconds, self._cpu_since = self.cpu_seconds(), None


class MemoryMachine:
    share, limit_group, elastic_limit = "", None, None

    def __init__(self, capacity):
        self.capacity, self.sizes = capacity, GrowingSizes()

    def left_below_limits(self):
        return None

    def overhead(self):
        return 0

    def available_memory(self):
        return None

    def limits_together(self, spec):
        return False

    def limit_groups(self, limits, leftovers, *, may_defer):
        pass


class MemoryEngine(Engine):
    def __init__(self, options, say=print, on_start=lambda worker: None):
        super().__init__(options, say)
        cpu, memory = options.capacity_cpu or 2, options.capacity_memory or 1024 * MIB
        self.machine = MemoryMachine(Resources.of(cpu, memory))
        self._on_start = on_start

    def largest(self, spec):
        return self.machine.capacity

    async def start(self, worker, waiting):
        self._on_start(worker)
        return MemoryRunning(worker, self.options.grace)


if __name__ == "__main__":
    from yurt.cli.main import main
    from yurt.engines.local import engine

    engine.LocalEngine = MemoryEngine
    del sys.argv[0]
    main()

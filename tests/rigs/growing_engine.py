"""An engine whose jobs take memory by a script, on the simulated clock, and can be held.

Statements: `take MIB` (at 100 MiB a second), `rush MIB` (ten times as fast), `compute SECONDS`,
`sleep SECONDS`, `touch NAME`, and `await NAME` or `spin NAME`, which wait for that name, idle or busy.
"""

import asyncio

from tests.rigs.memory_engine import MIB, MemoryEngine
from tests.rigs.simulation import Machine
from yurt.engines.base import Running
from yurt.machine.growing_size import GrowingSize
from yurt.model.states import Outcome
from yurt.model.worker import Ending

STEP, SECONDS_FOR_A_STEP = 5 * MIB, {"take": 0.05, "rush": 0.005}


class Host(Machine):
    """`highest` is the most that all jobs have had in memory together."""

    def __init__(self, folder, mebibytes, *, has_swap=False):
        super().__init__(folder, cores=16, mebibytes=mebibytes)
        self.has_swap, self.running, self.touched, self.highest = has_swap, [], set(), 0

    def engine(self):
        return _Engine(self)

    def jobs(self, *yurts):
        """Each argument is the jobs of one yurt, and they start a second apart."""
        results = self.simulate(*(self.yurt(jobs, at=at) for at, jobs in enumerate(yurts)))
        return {job.name: job for result in results for job in result.jobs}


class _Engine(MemoryEngine):
    def __init__(self, host):
        super().__init__(host.options)
        self._host = host

    async def start(self, worker, waiting):
        return _Scripted(worker, self._host, self.machine.sizes)


class _Scripted(Running):
    def __init__(self, worker, host, sizes):
        self._worker, self._host, self._clock = worker, host, asyncio.get_running_loop().time
        self._began, self._limit, self._verdict = self._clock(), worker.limit, None
        self.used = self._peak = self._cpu = self._swapped = 0
        self._awake = asyncio.Event()
        self._awake.set()
        self._task = asyncio.create_task(self._live())
        self._size = worker.growth and GrowingSize(worker, worker.growth, self, sizes)
        if self._size:
            self._size.start(self._began)
        host.running.append(self)

    async def _live(self):
        for verb, word in map(str.split, self._worker.command[-1].split(";")):
            if verb in SECONDS_FOR_A_STEP:
                while self.used != int(word) * MIB:
                    await self._pass(SECONDS_FOR_A_STEP[verb], is_busy=True)
                    self._use(min(int(word) * MIB, self.used + STEP))
            elif verb in ("compute", "sleep"):
                for _ in range(round(float(word) * 4)):
                    await self._pass(0.25, is_busy=verb == "compute")
            elif verb == "touch":
                self._host.touched.add(word)
            else:
                while word not in self._host.touched:
                    await self._pass(0.25, is_busy=verb == "spin")

    async def _pass(self, seconds, *, is_busy):
        await asyncio.sleep(seconds)
        await self._awake.wait()
        self._cpu += seconds if is_busy else 0

    def _use(self, size):
        self.used, self._peak = size, max(self._peak, size)
        self._host.highest = max(self._host.highest, sum(job.used for job in self._host.running))
        if size > self._limit:
            self.stop(Outcome.OOM)

    async def wait(self):
        await asyncio.wait([self._task])
        self._host.running.remove(self)
        ending = Ending(outcome=self._verdict or Outcome.OK, peak_bytes=self._peak or None)
        if self._size:
            self._size.complete(ending)
        ending.seconds = self.elapsed
        return ending

    def stop(self, outcome, *, at_once=False):
        self._verdict = self._verdict or outcome
        self._task.cancel()

    @property
    def elapsed(self):
        return self._clock() - self._began - (self._size.held_seconds if self._size else 0)

    @property
    def processes(self):
        return self

    def usage(self):
        return self.used

    unreclaimable = usage

    def cpu_seconds(self):
        return self._cpu

    def held_by_services(self):
        return 0

    def has_brake(self):
        return False

    def waits_for_children(self):
        return False

    def set_oom_score(self, score):
        pass

    def set_memory_limit(self, limit, brake):
        self._limit = limit

    def freeze(self):
        self._awake.clear()

    def thaw(self):
        if self._swapped and not self._verdict:
            self._use(self._swapped)
        self._swapped = 0
        self._awake.set()

    def is_told_to_end(self):
        return False

    def can_page_out(self):
        return self._host.has_swap

    async def page_out(self):
        await asyncio.sleep(1)
        self._swapped, self.used = self.used, 0

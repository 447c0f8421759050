"""Schedulers on the in-memory engine and a real store, in a loop whose clock skips every wait."""

import asyncio
import selectors
from contextlib import ExitStack

from tests.rigs.memory_engine import MIB, MemoryEngine
from yurt.config.load import parse_project
from yurt.model.results import Kind
from yurt.model.starting import EngineOptions
from yurt.runs.opening import open_new
from yurt.scheduler.caller import Caller
from yurt.scheduler.scheduler import Scheduler
from yurt.scheduler.state import Observer
from yurt.sizing.learning import Learning
from yurt.store.owners import Owner
from yurt.store.runs import NewRun
from yurt.store.store import Store

LONGEST = 2 * 3600


class _SkippingSelector(selectors.DefaultSelector):
    now = 1.0

    def select(self, timeout=None):
        if not (ready := super().select(0)):
            assert self.now < LONGEST, "it waits for ever"
            self.now += timeout
        return ready


class SimulatedLoop(asyncio.SelectorEventLoop):
    def __init__(self):
        super().__init__(_SkippingSelector())

    def time(self):
        return self._selector.now


class Machine(Observer):
    """One state folder, and the yurt processes that share it."""

    def __init__(self, folder, cores=2, mebibytes=1000):
        self.folder, self.starts, self.notices = folder, {}, []
        self.options = EngineOptions(capacity_cpu=cores, capacity_memory=mebibytes * MIB)
        self.on_start = lambda worker: None

    def notice(self, message):
        self.notices.append(message)

    def simulate(self, *processes):
        async def together():
            return await asyncio.gather(*processes)

        with asyncio.Runner(loop_factory=SimulatedLoop) as runner:
            return runner.run(together())

    async def yurt(self, jobs, *, at=0, later=(), script=None):
        """Runs the jobs of a YAML mapping, those in `later` at their times. Gives the result."""
        await asyncio.sleep(at)
        project = parse_project(f"project: p\njobs: {jobs}", self.folder / "yurt.yaml", {})
        with ExitStack() as stack:
            store = stack.enter_context(Store(self.folder))
            stack.callback((owner := Owner(store.owners)).leave)
            new = NewRun(
                kind=Kind.RUN, project="p", workspace=self.folder, engine="local", file=project.file
            )
            run = open_new(store, new, [], owner.id)
            engine = MemoryEngine(self.options, on_start=self._started)
            scheduler = Scheduler(store, engine, run, Learning(store.sizes, "p"), self, Caller())

            def begin():
                for name, job in project.jobs.items():
                    if name in later:
                        timer = asyncio.create_task(asyncio.sleep(later[name], job))
                        scheduler.after(timer, [], scheduler.enter)
                    else:
                        scheduler.enter(job)
                if script:
                    script(scheduler)

            await scheduler.drive(begin)
            await scheduler.store_end()
            return store.runs.result(run.id)

    def _started(self, worker):
        self.starts.setdefault(worker.name, []).append(
            round(asyncio.get_running_loop().time() - 1, 1)
        )
        self.on_start(worker)

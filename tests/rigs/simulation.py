"""yurts on the in-memory engine and a real store, in a loop whose clock skips every wait."""

import asyncio
import selectors
import shutil
import sqlite3
import time
from contextlib import asynccontextmanager, closing, contextmanager
from types import SimpleNamespace
from unittest.mock import patch

from tests.rigs.memory_engine import MIB, MemoryEngine
from yurt.base import clock
from yurt.config.load import parse_project
from yurt.machine.admission import admission_for
from yurt.model.results import Kind
from yurt.model.starting import EngineOptions
from yurt.runs.file import perform
from yurt.runs.opening import open_new
from yurt.runs.session import owning
from yurt.scheduler.caller import Caller
from yurt.scheduler.judging import RetryRules
from yurt.scheduler.observer import Observer
from yurt.scheduler.scheduler import Scheduler
from yurt.sizing.job_sizer import JobSizer
from yurt.store.runs import NewRun
from yurt.store.store import Store

LONGEST = 2 * 3600


class _SkippingSelector(selectors.DefaultSelector):
    now = 1.0

    def select(self, timeout=None):
        if not (ready := super().select(0)):
            assert timeout is not None, "it waits for ever"
            assert self.now < LONGEST, "it waits for ever"
            self.now += timeout
        return ready


class SimulatedLoop(asyncio.SelectorEventLoop):
    def __init__(self):
        super().__init__(_SkippingSelector())

    def time(self):
        return self._selector.now

    def run_in_executor(self, executor, function, *arguments):
        """Work for a thread is done on the loop, since the clock would not wait for a thread."""

        async def work():
            return function(*arguments)

        return self.create_task(work())


def now():
    """Seconds since the simulation began."""
    return round(asyncio.get_running_loop().time() - 1, 1)


class Machine(Observer):
    """One state folder, and the yurt processes that share it."""

    def __init__(self, folder, cores=2, mebibytes=1000, workspace=None):
        self.folder, self.workspace = folder, workspace or folder
        self.starts, self.notices = {}, []
        self.options = EngineOptions(capacity_cpu=cores, capacity_memory=mebibytes * MIB)
        self.on_start = lambda worker: None

    def notice(self, message):
        self.notices.append(message)

    def simulate(self, *processes):
        async def together():
            return await asyncio.gather(*processes)

        @asynccontextmanager
        async def connected(options, say):
            yield self.engine()

        with asyncio.Runner(loop_factory=SimulatedLoop) as runner:
            loop, began, errors = runner.get_loop(), time.time(), []
            loop.set_exception_handler(lambda _, error: errors.append(error))
            clocks = SimpleNamespace(
                CLOCK_BOOTTIME=None,
                clock_gettime=lambda _: loop.time(),
                time=lambda: began + loop.time() - 1,
            )
            with patch.object(clock, "time", clocks), patch.object(perform, "connected", connected):
                results = runner.run(together())
        assert not errors
        return results

    def engine(self):
        return MemoryEngine(self.options, on_start=self._started)

    @asynccontextmanager
    async def process(self, kind):
        """What a yurt has before its first job: the store, an engine, and an empty run."""
        with Store(self.folder) as store:
            async with owning(store, engine := self.engine()) as owner:
                file = self.workspace / "yurt.yaml"
                new = NewRun(kind=kind, project="p", workspace=self.workspace, engine="local", file=file)  # fmt: skip
                yield store, engine, open_new(store, new, [], owner)

    async def yurt(self, jobs, *, at=0, later=(), script=None, gates=()):
        """Gives the jobs of a YAML mapping to a bare scheduler, those in `later` at their times."""
        await asyncio.sleep(at)
        project = self._project(f"jobs: {jobs}")
        async with self.process(Kind.RUN) as (store, engine, run):
            sizer = JobSizer(store.learned("p"))
            admission = admission_for(store, engine.machine, run)
            caller = Caller(judge=RetryRules(sizer), gates=gates)
            scheduler = Scheduler(store, engine, run, sizer, admission, self, caller)

            async def submit_later(job):
                await asyncio.sleep(later[job.name])
                scheduler.submit_new(job)

            for job in project.jobs.values():
                if job.name not in later:
                    scheduler.submit_new(job)
            if script:
                script(scheduler)
            coming = [submit_later(project.jobs[name]) for name in later]
            await scheduler.run(until=asyncio.gather(*coming) if coming else None)
            await scheduler.store_end()
            return store.runs.result(run.id)

    async def run(self, text, *, at=0, resume=None, script=None, **options):
        """`yurt run` on the text of a file. `resume` is a run's id; `script` gets the scheduler."""

        @contextmanager
        def cancelling(scheduler):
            if script:
                script(scheduler)
            yield

        await asyncio.sleep(at)
        with Store(self.folder) as store:
            request = perform.Request(
                project=self._project(text),
                options=self.options,
                resume=resume and store.runs.header(resume),
                **options,
            )
            signals = SimpleNamespace(cancelling=cancelling)
            return store.runs.result(await perform.run_file(store, request, self, signals))

    def after_a_kill(self, folder):
        """This machine as it would be if all its yurts were killed now, in another state folder."""
        shutil.copytree(self.folder, folder, ignore=shutil.ignore_patterns("yurt.db*", "wake"))
        with (
            closing(sqlite3.connect(self.folder / "yurt.db")) as source,
            closing(sqlite3.connect(folder / "yurt.db")) as copy,
        ):
            source.backup(copy)
        machine = Machine(folder, workspace=self.workspace)
        machine.options = self.options
        return machine

    def _project(self, text):
        return parse_project(f"project: p\n{text}", self.workspace / "yurt.yaml", {})

    def _started(self, worker):
        self.starts.setdefault(worker.name, []).append(now())
        self.on_start(worker)

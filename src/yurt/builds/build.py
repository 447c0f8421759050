"""`yurt build`, from a command to its result."""

import asyncio
import os
import re
from functools import partial
from pathlib import Path

from msgspec import Struct
from msgspec.structs import replace

from yurt.base.errors import InputError, Say, YurtError
from yurt.base.printing import printable
from yurt.base.ticks import call_within
from yurt.base.units import GIB
from yurt.builds.adoption import Finder
from yurt.builds.catcher import Catcher
from yurt.builds.intercept import support
from yurt.builds.intercept.interceptor import Interceptor
from yurt.builds.intercept.unmanaged import Unmanaged
from yurt.builds.shims.shims import Shims
from yurt.builds.supervisor import Supervisor
from yurt.builds.watch import BuildMonitor
from yurt.config.project import Project
from yurt.engines.base import Engine, Running
from yurt.engines.choose import connected
from yurt.machine.growing_size import SHORTEST_PAUSE, pause_for
from yurt.machine.open_files import raise_soft_limit
from yurt.machine.protocols import Machine
from yurt.model.engines import is_remote
from yurt.model.resources import Resources
from yurt.model.results import BuildResult, Kind, RunResult
from yurt.model.specs import WorkerSpec
from yurt.model.starting import EngineOptions, StartFailed
from yurt.model.states import Outcome, Status
from yurt.model.worker import Ending, Inherit, Role, Worker
from yurt.runs import opening
from yurt.runs.session import close_dead_like, owning
from yurt.scheduler.observer import Observer
from yurt.scheduler.signals import Signals
from yurt.sizing.saved_sizes import read_saved
from yurt.sizing.step_sizer import StepSizer
from yurt.sizing.workers import size_variables
from yurt.store.database import explained
from yurt.store.runs import LiveRun, NewRun
from yurt.store.store import Store

LOOK_SECONDS = 0.1
WASTED_SHARE = 0.2  # Advise a higher -j if a core was spare for this part of the build's time.
_AMPLE = GIB  # Between two looks, the programs on all cores may take what is free beyond this.
_SERIAL_BY_DEFAULT = ("make", "gmake", "cmake")
_JOBS_FLAG = re.compile(r"(?:^| )(?:-j|--jobs[= ]|--parallel )\s*([0-9]*)")


class Build(Struct, frozen=True, kw_only=True):
    command: tuple[str, ...]
    project: Project
    options: EngineOptions
    name: str | None = None
    globs: tuple[str, ...] = ()  # The patterns of --step, which make other programs steps.
    intercepts: bool = True

    @property
    def project_name(self) -> str:
        """The key of its learned sizes. A name joins checkouts that have no git remote."""
        if not self.name:
            return self.project.name
        is_only_a_path = self.project.name == str(self.project.workspace)
        return self.name if is_only_a_path else f"{self.project.name} {self.name}"


def perform(
    store: Store, build: Build, observer: Observer, signals: Signals
) -> tuple[RunResult, Ending]:
    """Run the build. Return its result, and how the build tool ended."""
    if is_remote(build.options.engine):
        raise InputError(
            f"a build's steps share this machine's files and pipes, so {build.options.engine} "
            "cannot run them; make the whole build a job of a yurt.yaml, with "
            "'run: yurt build --engine local -- ...'"
        )
    run, ending = asyncio.run(_perform(store, build, observer, signals))
    return store.runs.result(run), ending


async def _perform(
    store: Store, build: Build, observer: Observer, signals: Signals
) -> tuple[int, Ending]:
    say, workspace = observer.notice, build.project.workspace
    new = NewRun(
        kind=Kind.BUILD,
        project=build.project_name,
        workspace=Path.cwd(),
        engine=build.options.engine,
        args=list(map(printable, build.command)),
    )
    obstacle = support.obstacle() if build.intercepts else "--no-intercept is given"
    if obstacle and build.globs:
        raise InputError(
            f"--step needs interception, and {obstacle}; put yurt-step before the program instead"
        )
    async with connected(build.options, say) as engine, owning(store, engine) as owner:
        machine = engine.machine
        assert machine
        await close_dead_like(store, new, say)
        run = opening.open_new(store, new, [], owner)
        saved = read_saved(workspace, say)
        sizer = StepSizer(store.learned(run.project), saved, machine.capacity)
        with explained(store.folder):
            folder = store.owners / owner / "steps"
            supervisor = Supervisor(store, engine, machine, run, sizer, observer, folder)
            catcher = supervisor.catcher = _catcher(store, build, supervisor, obstacle)
            command, env = catcher.tool_command(build.command)
        if obstacle:
            caught = "gcc, rustc" if "RUSTC_WRAPPER" in env else "gcc"
            say(f"only {caught} and yurt-step make steps, and no other compiler, since {obstacle}")
        finder = Finder(
            str(workspace), machine.capacity.memory, catcher.is_unmanaged, sizer.learned_memory
        )
        worker = _worker(run, command, env, machine.capacity)
        tool = _Tool(engine, machine, supervisor, finder, worker)
        with signals.passed_on(supervisor.scheduler, tool.started):
            try:
                ending = await tool.run(say)
            finally:
                catcher.close()
                supervisor.channel.close()
            with explained(store.folder):
                store.runs.put_build(run.id, tool.result(build.command, ending))
            is_cancelled = ending.outcome is not Outcome.OK and (
                supervisor.scheduler.is_cancelled or signals.has_ending
            )
            # A script may have gone on without noticing, as after `x=$(program)`.
            if ending.outcome is Outcome.OK and supervisor.has_lost_a_step:
                ending = replace(ending, outcome=Outcome.OOM)
            status = Status.SUCCEEDED if ending.outcome is Outcome.OK else Status.FAILED
            await supervisor.scheduler.store_end(Status.CANCELLED if is_cancelled else status)
    if ending.outcome is Outcome.START_FAILED:
        raise YurtError(ending.detail or "the command could not start")
    return run.id, ending


def _catcher(store: Store, build: Build, supervisor: Supervisor, obstacle: str | None) -> Catcher:
    workspace = str(build.project.workspace)
    if obstacle:
        return Shims(supervisor.channel, store.folder, workspace)
    supervisor.start_compilers_early()  # Interception and holds both take ptrace.
    return Interceptor(supervisor.channel, Unmanaged(supervisor), workspace, build.globs)


def _worker(
    run: LiveRun, command: tuple[str, ...], env: dict[str, str], capacity: Resources
) -> Worker:
    return Worker(
        spec=WorkerSpec(),
        memory=capacity.memory,
        limit=capacity.memory,
        cpu=capacity.cpu,
        id=run.worker_id(0, 1),
        id_prefix=run.id_prefix,
        name="build",
        project=run.project,
        command=command,
        env=env | size_variables(capacity.memory, capacity.cpu),
        workspace=run.workspace,
        io=Inherit(),
        role=Role.BUILD_TOOL,
    )


class _Tool:
    """The tool runs beside the scheduler, which would admit it as a job and might evict it."""

    def __init__(
        self,
        engine: Engine,
        machine: Machine,
        supervisor: Supervisor,
        finder: Finder,
        worker: Worker,
    ) -> None:
        self._engine, self._machine = engine, machine
        self._supervisor, self._finder, self._worker = supervisor, finder, worker
        self._loop = asyncio.get_running_loop()
        self._monitor = BuildMonitor(machine, supervisor.governor, self._loop.time())
        self._running: Running | None = None
        self._next_look = 0.0

    def started(self) -> list[Running]:
        return [self._running] if self._running else []

    async def run(self, say: Say) -> Ending:
        try:
            self._running = await self._engine.start(self._worker, lambda reason: say(reason.text))
        except StartFailed as failure:
            return failure.ending
        # The tool must be stopped before it sees a step fail, or make keeps a half-written target.
        self._supervisor.on_stop = self._stop
        self._supervisor.catcher.tool_started()
        self._look(self._running)
        # Each waiting step takes a descriptor. Raise the limit only now, so the tool keeps its own.
        raise_soft_limit()
        watching = asyncio.create_task(self._watch_until_end(self._running))
        try:
            await self._supervisor.scheduler.run(until=watching)
            return await watching
        finally:
            watching.cancel()

    def _stop(self) -> None:
        if self._running:
            self._running.stop(Outcome.CANCELLED)

    async def _watch_until_end(self, running: Running) -> Ending:
        self._timer = call_within(self._loop, self._pause(), partial(self._watch, running))
        try:
            return await running.wait()
        finally:
            self._timer.cancel()
            self._running = None
            self._supervisor.abandon()

    def _watch(self, tool: Running) -> None:
        try:
            if self._loop.time() >= self._next_look:
                self._next_look = self._loop.time() + LOOK_SECONDS - SHORTEST_PAUSE
                self._look(tool)
            if self._adopt_programs(tool):
                self._next_look = 0.0  # Their memory is no longer the tool's.
        except Exception as error:
            self._supervisor.scheduler.crash(error)
        else:
            self._timer = call_within(self._loop, self._pause(), partial(self._watch, tool))

    def _pause(self) -> float:
        """The less memory is free, the sooner a program that takes it must be found."""
        free, cores = self._machine.sizes.free, os.cpu_count() or 1
        return pause_for(max(free // 8, (free - _AMPLE) // cores))

    def _adopt_programs(self, tool: Running) -> bool:
        assert tool.processes
        is_stopping = self._supervisor.scheduler.is_stopping
        programs = [] if is_stopping else self._finder.scan(tool.processes)
        for program in programs:
            self._supervisor.adopt(program)
        return bool(programs)

    def _look(self, tool: Running) -> None:
        supervisor, now = self._supervisor, self._loop.time()
        assert tool.processes
        steps = [step.processes for step in supervisor.scheduler.running() if step.processes]
        self._monitor.look(tool.processes, steps, len(supervisor.steps), now)
        supervisor.catcher.look(tool.processes)
        supervisor.look_after_steps(now, is_tool_idle=self._monitor.is_tool_idle)

    def result(self, command: tuple[str, ...], ending: Ending) -> BuildResult:
        monitor, supervisor = self._monitor, self._supervisor
        catcher, cores = supervisor.catcher, os.cpu_count() or 1
        most, seconds = supervisor.most_at_once, ending.seconds or 0.0
        asked = _JOBS_FLAG.findall(" ".join(command))
        if asked:  # With far fewer steps in hand than -j allows, their order held the build back.
            is_bound = asked[-1] != "" and int(asked[-1]) <= 2 * most
        else:
            is_bound = most > 1 or os.path.basename(command[0]) in _SERIAL_BY_DEFAULT
        is_wasteful = monitor.spare_seconds[most] > max(1.0, WASTED_SHARE * seconds)
        return BuildResult(
            command=list(map(printable, command)),
            exit_code=ending.exit_code,
            capacity_bytes=self._worker.limit,
            peak_bytes=max(monitor.peak, supervisor.largest_peak, ending.peak_bytes or 0),
            memory=monitor.memory.samples,
            uncaught=sorted(map(printable, catcher.uncaught)),
            unmanaged=catcher.unmanaged_count,
            remarks=list(map(printable, catcher.remarks())),
            held_to_one_core=bool(self._machine.share) and self._worker.cpu <= 1 < min(most, cores),
            most_at_once=most,
            higher_j_would_help=is_bound
            and is_wasteful
            and len(supervisor.scheduler.jobs) > most + 1 > 1,
        )

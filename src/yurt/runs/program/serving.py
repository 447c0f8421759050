"""The yurt process behind a program: it takes jobs from a socket, and says how they ended."""

import asyncio
import os
import socket
import sys
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from msgspec import Struct
from msgspec.structs import replace

from yurt.base.errors import InputError, YurtError
from yurt.base.printing import printable
from yurt.config.bare import bare_project
from yurt.engines.base import Engine
from yurt.engines.choose import connected
from yurt.machine.admission import MachineAdmission
from yurt.model.jobs import Control, Job
from yurt.model.reasons import causes
from yurt.model.results import AttemptResult, Kind
from yurt.model.rules import RUNS_ONCE
from yurt.model.starting import EngineOptions
from yurt.model.states import Status
from yurt.model.worker import Call, Worker
from yurt.policy.jobs.lifecycle import Concluded
from yurt.policy.sizing.values import SizeKey
from yurt.runs import opening, wording
from yurt.runs.file.gates.max_parallel import MaxParallel
from yurt.runs.program import messages
from yurt.runs.program.channel import Channel
from yurt.runs.program.sizer import RepeatSizer
from yurt.runs.session import close_dead_like, owning
from yurt.scheduler.caller import AttemptIO, Caller
from yurt.scheduler.gates import Gate, TellWait
from yurt.scheduler.judging import RetryRules
from yurt.scheduler.observer import Observer, Progress
from yurt.scheduler.scheduler import Scheduler
from yurt.scheduler.signals import Signals
from yurt.scheduler.state import Attempt, JobState
from yurt.sizing.sizer import Sizer
from yurt.store.runs import LiveRun, NewRun
from yurt.store.store import Store

WARM_SECONDS = 300.0
WARM_SECONDS_IF_OTHERS_WAIT = 1.0
_WORKER = (sys.executable, "-P", "-c", "from yurt.runs.program.worker import main; main()")


class Program(Struct, frozen=True):
    descriptor: int  # Of the socket to it.
    command: Sequence[str]  # To show in the history.
    options: EngineOptions
    max_parallel: int | None = None


def serve(program: Program) -> None:
    asyncio.run(_serve(program))


async def _serve(program: Program) -> None:
    channel = Channel(program.descriptor)
    try:
        with Store() as store:
            await _run(store, program, channel)
    except YurtError as error:
        channel.send(messages.Refused(str(error), isinstance(error, InputError)))
    channel.close()


async def _run(store: Store, program: Program, channel: Channel) -> None:
    project, say = bare_project(None), channel.say
    new = NewRun(
        kind=Kind.PROGRAM,
        project=project.name,
        workspace=Path.cwd(),
        engine=program.options.engine,
        args=list(map(printable, program.command)),
    )
    async with connected(program.options, say) as engine, owning(store, engine) as owner:
        assert engine.machine
        assert engine.warm
        await close_dead_like(store, new, say)
        run = opening.open_new(store, new, [], owner)
        sizer = RepeatSizer.of(store, project, say, elastic=engine.elastic)
        server = _Server(store, engine, run, sizer, channel, program)
        capacity = engine.machine.capacity
        channel.send(messages.Opened(run.id, capacity.cpu, capacity.memory))
        with Signals().cancelling(server.scheduler):
            try:
                await server.run()
            finally:
                await engine.warm.close(
                    0 if server.scheduler.is_stopping else program.options.grace
                )
            await server.scheduler.store_end()


class _Server(AttemptIO, Observer):
    def __init__(
        self,
        store: Store,
        engine: Engine,
        run: LiveRun,
        sizer: Sizer,
        channel: Channel,
        program: Program,
    ) -> None:
        assert engine.machine
        self._engine, self._channel, self._program = engine, channel, os.getppid()
        self._control = Control(max_parallel=program.max_parallel)
        self._at_once: set[str] = set()
        self._closed = asyncio.get_running_loop().create_future()
        self._admission = MachineAdmission.of_run(store, engine.machine, run)
        gates = [_Possible(engine), MaxParallel((), group_of=lambda _: "")]
        caller = Caller(judge=RetryRules(sizer), io=self, gates=gates, on_stop=self._close)
        self.scheduler = Scheduler(store, engine, run, sizer, self._admission, self, caller)

    async def run(self) -> None:
        loop = asyncio.get_running_loop()
        loop.add_reader(self._channel.socket, self._take_requests)
        try:
            await self.scheduler.run(until=self._closed)
        finally:
            loop.remove_reader(self._channel.socket)

    # From the program

    def _take_requests(self) -> None:
        try:
            requests = self._channel.receive()
            self.scheduler.cancel_jobs([it.name for it in requests if type(it) is messages.Cancel])
            for request in requests:
                if isinstance(request, messages.Submit):
                    self._submit(request)
                elif isinstance(request, messages.Close):
                    self.scheduler.cancel() if request.cancels else self._close()
        except (EOFError, ConnectionError):
            self._abandon()
        except Exception as error:
            self.scheduler.crash(error)

    def _submit(self, request: messages.Submit) -> None:
        if request.starts_at_once:
            self._at_once.add(request.name)
        job = Job(
            name=request.name,
            family=request.family,
            command=request.command or _WORKER,
            worker=replace(request.worker, retry=() if request.may_run_again else (RUNS_ONCE,)),
            timeout=request.timeout,
            control=self._control,
        )
        key = SizeKey(name=request.family, worker=job.worker, input_bytes=request.input_bytes)
        self.scheduler.submit_new(
            job, priority=request.priority, key=key, is_adopted=request.starts_at_once
        )

    def _close(self) -> None:
        if not self._closed.done():
            self._closed.set_result(None)

    def _abandon(self) -> None:
        asyncio.get_running_loop().remove_reader(self._channel.socket)
        self.scheduler.stop(causes.PROGRAM_ENDED, at_once=True)

    # From the scheduler

    async def open(self, attempt: Attempt, worker: Worker) -> Worker:
        if (job := attempt.job).name in self._at_once and worker.growth:
            return replace(worker, growth=replace(worker.growth, is_adopted=True))
        if job.command is not _WORKER:
            return worker
        hand_over = partial(self._hand_over, job.name)
        return replace(worker, role=Call(job.family, hand_over, self._retired))

    async def undo(self, attempt: Attempt) -> str | None:
        return "it must not run twice" if attempt.job.worker.retry else None

    def _hand_over(self, name: str, worker: int, channel: socket.socket | None) -> None:
        self._channel.send(messages.Started(name, worker), channel)

    def _retired(self, worker: int) -> None:
        self._channel.send(messages.Retired(worker))

    def notice(self, message: str) -> None:
        self._channel.say(message)

    def attempt_ended(self, state: JobState, attempt: AttemptResult) -> None:
        if state.status is Status.SUCCEEDED:
            self._channel.send(messages.Ended(state.name, state.status))
        elif state.status in (Status.FAILED, Status.CANCELLED):
            failure = wording.ending(attempt)
            self._channel.send(messages.Ended(state.name, state.status, failure, attempt))
        else:
            self.notice(f"{state.name}: {wording.ending(attempt)}")

    def ended_unrun(self, state: JobState) -> None:
        self._channel.send(messages.Ended(state.name, state.status, str(state.reason)))

    def progress(self, progress: Progress) -> None:
        """The ledger does not count an idle worker, so it must go when its memory is wanted."""
        assert self._engine.warm
        if self._admission.governor.allotter.is_anyone_held:
            self._engine.warm.retire()
        elif self._admission.is_anyone_waiting:
            self._engine.warm.retire(WARM_SECONDS_IF_OTHERS_WAIT)
        else:
            self._engine.warm.retire(WARM_SECONDS)
        # A child that the program has forked may keep the socket open.
        if os.getppid() != self._program and not self.scheduler.is_stopping:
            self._abandon()


class _Possible(Gate):
    """Fails a job for which there can never be room."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine

    def enter(self, job: Job, tell: TellWait) -> Concluded | None:
        if why := self._engine.refusal(job.worker):
            return Concluded(Status.FAILED, causes.cannot_start(f"it can never start: {why}"))
        return None

"""The worker in which a job's own scripts run, one after another, beside its services."""

import asyncio
import os
import signal
from contextlib import suppress
from importlib.resources import files

from msgspec.structs import replace

from yurt.base import procfs
from yurt.base.errors import Say, YurtError
from yurt.base.units import MIB, format_size, whole_mib
from yurt.ci.gitlab.calls import Order
from yurt.ci.gitlab.folder import JobFolder, Result
from yurt.engines.base import Running
from yurt.engines.local.engine import LocalEngine
from yurt.engines.local.supervise import FRESH_SECONDS
from yurt.machine.admission import admission_for
from yurt.machine.sweep import send
from yurt.model.engines import LOCAL
from yurt.model.jobs import Job
from yurt.model.reasons import causes
from yurt.model.reasons.reason import Reason, Why
from yurt.model.results import AttemptResult, Kind
from yurt.model.rules import RUNS_ONCE
from yurt.model.specs import Check
from yurt.model.starting import StartFailed
from yurt.model.states import Outcome
from yurt.policy.sizing.growth import next_size
from yurt.runs import opening, wording
from yurt.runs.session import owning
from yurt.scheduler.caller import Caller
from yurt.scheduler.judging import RetryRules
from yurt.scheduler.observer import Observer
from yurt.scheduler.scheduler import Scheduler
from yurt.scheduler.state import JobState
from yurt.sizing.fit import refuse_unschedulable
from yurt.sizing.job_sizer import JobSizer
from yurt.store.runs import NewRun
from yurt.store.store import Store

KILLED, TERMINATED = 128 + signal.SIGKILL, 128 + signal.SIGTERM
_COMMAND = ("/bin/sh", "-c", files(__package__).joinpath("stages.sh").read_text(), "yurt-gitlab")


class ScriptWorker(Observer):
    """A run of one job, which is admitted, grown and learned like any other, and never retried."""

    def __init__(self, store: Store, order: Order, say: Say) -> None:
        self._store, self._order, self._say = store, order, say
        folder = JobFolder(order.path)
        self._requests = folder.open_pipe("requests", os.O_NONBLOCK)
        self._replies = folder.open_pipe("replies", os.O_NONBLOCK)
        for pipe in (self._requests, self._replies):  # An earlier worker may have left a line.
            with suppress(BlockingIOError):
                os.read(pipe, 4096)
        self._told: set[Why] = set()
        self._failure = Result(TERMINATED, message="the job was cancelled")
        self._scheduler: Scheduler | None = None
        self.ended = asyncio.create_task(self._live())

    async def _live(self) -> None:
        try:
            engine = LocalEngine(self._order.options, self._say)
            async with owning(self._store, engine) as owner:
                await self._run(engine, owner, await self._job(engine))
        except (YurtError, StartFailed) as error:
            self._failure = Result.of(error)
        except asyncio.CancelledError:
            return

    async def _job(self, engine: LocalEngine) -> Job:
        """Unless the job names a port, a service is ready when its image's lowest one is open."""
        name, spec, services = self._order.name, self._order.spec, {}
        for key, service in spec.services.items():
            assert service.worker.image
            exposed = await engine.images.ports_of(service.worker.image, lambda _: None)
            ports = service.ports | {str(port): port for port in exposed}
            ready = Check(port=next(iter(ports))) if ports else None
            services[key] = replace(service, ports=ports, ready=ready)
        spec = replace(spec, services=services, retry=(RUNS_ONCE,))
        return Job(name=name, family=name, command=_COMMAND, worker=spec)

    async def _run(self, engine: LocalEngine, owner: str, job: Job) -> None:
        refuse_unschedulable(None, [job], engine)
        store, project = self._store, self._order.project
        new = NewRun(kind=Kind.EXEC, project=project, workspace=self._order.path, engine=LOCAL)
        run = opening.open_new(store, new, [], owner)
        sizer = JobSizer(store.learned(project))
        admission = admission_for(store, engine.machine, run)
        caller = Caller(judge=RetryRules(sizer))
        self._scheduler = scheduler = Scheduler(store, engine, run, sizer, admission, self, caller)
        scheduler.forbid_retries("a GitLab job's script may deploy")
        scheduler.submit_new(job)
        await scheduler.run()
        await scheduler.store_end()

    def _running(self) -> list[Running]:
        return self._scheduler.running() if self._scheduler else []

    async def ping(self) -> Result:
        return await self._ask("ping")

    async def run_script(self) -> Result:
        result = await self._ask("run")
        # The kernel may have killed one process of a script that went on. A fresh sample finds that
        # and kills the worker, which then cannot answer.
        await asyncio.sleep(1.5 * FRESH_SECONDS)
        for running in self._running():
            running.usage()
        answer = await self.ping()
        return answer if answer.status else result

    def terminate(self) -> None:
        """Send TERM to the script's processes, and keep the worker and its services."""
        for running in self._running():
            assert running.processes
            pids = running.processes.own_pids()
            send(set(pids) - {procfs.oldest(pids) or 0}, signal.SIGTERM)

    def kill(self) -> None:
        if self._scheduler:
            self._scheduler.stop(causes.CANCELLED, at_once=True)
        else:
            self.ended.cancel()

    async def close(self, status: int | None) -> None:
        """`status` is the script's, if that ran to its end. Only a success teaches a size."""
        if status is None:
            self.kill()
        else:
            os.write(self._requests, f"exit {status}\n".encode())
        await self.ended

    async def _ask(self, request: str) -> Result:
        loop, answered = asyncio.get_running_loop(), asyncio.Event()
        os.write(self._requests, f"{request}\n".encode())
        loop.add_reader(self._replies, answered.set)
        answer = asyncio.create_task(answered.wait())
        try:
            await asyncio.wait([answer, self.ended], return_when=asyncio.FIRST_COMPLETED)
        finally:
            answer.cancel()
            loop.remove_reader(self._replies)
        if self.ended.done():
            self.ended.result()
            return self._failure
        return Result(int(os.read(self._replies, 16)))

    def notice(self, message: str) -> None:
        self._say(message)

    def held_up(self, state: JobState, reason: Reason) -> None:
        if reason.kind not in self._told:
            self._told.add(reason.kind)
            self._say(f"{state.name} {reason}")

    def attempt_began(self, state: JobState, attempt: AttemptResult) -> None:
        most = format_size(state.sizes.cap(attempt.cpu))
        size = format_size(attempt.memory_bytes)
        self._say(
            f"{state.name} starts with {size} and {attempt.cpu:g} CPU, and may grow to {most}"
        )

    def attempt_ended(self, state: JobState, attempt: AttemptResult) -> None:
        text = wording.ending(replace(attempt, decision=None))
        if attempt.outcome in (Outcome.OOM, Outcome.EVICTED):
            self._failure = Result(KILLED, message=f"{text}; {_advice(state, attempt)}")
        elif attempt.outcome is not Outcome.CANCELLED:
            is_ours = attempt.outcome in (Outcome.START_FAILED, Outcome.LOST)
            self._failure = Result(attempt.exit_code or 1, is_ours, text)


def _advice(state: JobState, attempt: AttemptResult) -> str:
    record, cap = attempt.culprit, state.sizes.cap(attempt.cpu)
    tried = record.limit_bytes
    if record.outcome is Outcome.EVICTED:
        tried = max(record.memory_bytes, record.peak_bytes or 0)
    size = next_size(tried, cap=cap if tried < cap else None)
    whose = "the service's" if attempt.failed_service else "the job's"
    setting = f"YURT_MEMORY: {whole_mib(size) // MIB}MB in {whose} variables"
    if tried >= cap:
        return f"that is the most that this runner gives; on a larger one, set {setting}"
    return f"the next job of this name starts larger; to be sure, set {setting}"

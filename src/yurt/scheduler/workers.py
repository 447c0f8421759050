"""From a job to the worker for one of its attempts."""

import math
from datetime import UTC, datetime
from pathlib import Path

from yurt.capacity.learning import SIZE_VARIABLE, Learning
from yurt.engines.base import Engine, Worker
from yurt.errors import InputError
from yurt.policy.retry import Limits, Settings
from yurt.scheduler.state import JobState
from yurt.spec.faults import place
from yurt.spec.model import Job
from yurt.spec.scripts import argv_of
from yurt.spec.units import MIB
from yurt.store.results import AttemptResult, Kind
from yurt.store.runs import LiveRun

SMALLEST_RESERVATION = 32 * MIB


def limits_for(engine: Engine, job: Job) -> Limits:
    largest = engine.largest(job.worker)
    return Limits(largest.memory, largest.cpu, engine.elastic)


def unschedulable(file: Path | None, jobs: list[Job], engine: Engine) -> list[str]:
    """A line for each job that can never start. Raises InputError for one that is plain wrong."""
    found: dict[tuple[str, str], str] = {}
    # The jobs of a matrix usually share one worker.
    for job in {id(job.worker): job for job in reversed(jobs)}.values():
        where = f"{place(file, job.line)}: " if file else ""
        try:
            reason = engine.refusal(job.worker)
        except InputError as error:
            raise InputError(f"{where}{error}") from None
        if reason:
            found[job.family, reason] = f"{where}{job.name} can never start: {reason}"
    return list(found.values())[::-1]


def refuse_unschedulable(file: Path | None, jobs: list[Job], engine: Engine) -> None:
    if problems := unschedulable(file, jobs, engine):
        raise InputError("\n".join(problems))


def first_memory(job: Job, limits: Limits, learning: Learning, input_bytes: int | None) -> int:
    size = learning.starting_size(job, input_bytes)
    if job.worker.memory is None:
        size = max(size, SMALLEST_RESERVATION)
    if size <= job.worker.memory_cap(job.worker.cpu, limits.memory):
        return size
    return min(size, learning.worker_of(job).memory_cap(job.worker.cpu, limits.memory))


def first_settings(
    job: Job, limits: Limits, learning: Learning, input_bytes: int | None
) -> Settings:
    memory = first_memory(job, limits, learning, input_bytes)
    return Settings(memory=memory, cpu=job.worker.cpu, timeout=job.timeout)


def memory_limit(job: Job, settings: Settings, limits: Limits) -> int:
    if job.worker.memory or not limits.elastic:
        return settings.memory
    return job.worker.memory_cap(settings.cpu, limits.memory)


def size_variables(memory: int, cpu: float) -> dict[str, str]:
    return {SIZE_VARIABLE: str(memory // MIB), "YURT_CPUS": str(math.ceil(cpu))}


def new_attempt(run: LiveRun, state: JobState, now: float) -> AttemptResult:
    assert state.settings
    return AttemptResult(
        number=state.attempts,
        memory_bytes=state.settings.memory,
        limit_bytes=memory_limit(state.job, state.settings, state.limits),
        cpu=state.settings.cpu,
        timeout=state.settings.timeout,
        started=datetime.fromtimestamp(now, UTC),
        log=f"{state.id}.{state.attempts}.log" if run.logs else None,
    )


def make_worker(run: LiveRun, state: JobState, record: AttemptResult) -> Worker:
    job, settings = state.job, state.settings
    assert settings
    env = job.env | job.worker.env | settings.env
    env |= {
        "YURT_RUN": str(run.id),
        "YURT_JOB": job.name,
        "YURT_ATTEMPT": str(record.number),
        **size_variables(settings.memory, settings.cpu),
    }
    return Worker(
        id=run.worker_id(state.id, record.number),
        name=job.name,
        project=run.project,
        spec=job.worker,
        command=argv_of(job.command) if run.kind is Kind.RUN else job.command,
        env=env,
        workspace=run.workspace,
        memory=settings.memory,
        limit=record.limit_bytes,
        cpu=settings.cpu,
        log=record.log and f"{run.logs}/{record.log}",
        inputs=job.inputs,
        outputs=job.outputs,
        run_started=run.started,
        peers=state.peers,
        is_job=True,
    )

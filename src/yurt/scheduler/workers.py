"""From a job to the worker for one of its attempts."""

from datetime import UTC, datetime

from msgspec.structs import replace

from yurt.capacity.admission import claim_for
from yurt.capacity.learning import Learning
from yurt.capacity.workers import Size, learned_memory, memory_limit, new_worker
from yurt.engines.base import Engine, Worker
from yurt.policy.accounts import Claim
from yurt.policy.retry import Limits, Settings
from yurt.scheduler.state import JobState
from yurt.spec.model import Job
from yurt.spec.resources import Resources
from yurt.spec.scripts import argv_of, placed
from yurt.store.results import AttemptResult, Kind
from yurt.store.runs import LiveRun


def limits_for(engine: Engine, job: Job) -> Limits:
    largest = engine.largest(job.worker)
    return Limits(largest.memory, largest.cpu, engine.elastic)


def first_settings(
    job: Job, limits: Limits, learning: Learning, input_bytes: int | None
) -> Settings:
    memory = learned_memory(job, limits.memory, learning, input_bytes)
    return Settings(memory=memory, cpu=job.worker.cpu, timeout=job.timeout)


def claim_of(state: JobState, run: LiveRun, engine: Engine, learning: Learning) -> Claim:
    """For its next attempt. It is worked out again only when more has been learned."""
    spec = state.job.worker
    if not state.settings and state.claim and state.claim[0] == learning.revision:
        return state.claim[1]
    settings = state.settings or first_settings(
        state.job, state.limits, learning, state.input_bytes
    )
    size = Resources.of(settings.cpu, settings.memory)
    claim = claim_for(engine, spec, run.project, size, step=run.kind is Kind.BUILD)
    state.claim = learning.revision, claim
    return claim


def new_attempt(run: LiveRun, state: JobState, now: float) -> AttemptResult:
    settings, limits = state.settings, state.limits
    assert settings
    limit = memory_limit(
        state.job.worker, settings.memory, settings.cpu, limits.memory, elastic=limits.elastic
    )
    return AttemptResult(
        number=state.attempts,
        memory_bytes=settings.memory,
        limit_bytes=limit,
        cpu=settings.cpu,
        timeout=settings.timeout,
        started=datetime.fromtimestamp(now, UTC),
        log=f"{state.id}.{state.attempts}.log" if run.logs else None,
    )


def make_worker(run: LiveRun, state: JobState, record: AttemptResult) -> Worker:
    job, settings = state.job, state.settings
    assert settings
    env = job.env | job.worker.env | settings.env
    env |= {"YURT_RUN": str(run.id), "YURT_JOB": job.name, "YURT_ATTEMPT": str(record.number)}
    worker = new_worker(
        job.worker,
        Size(memory=settings.memory, limit=record.limit_bytes, cpu=settings.cpu),
        id=run.worker_id(state.id, record.number),
        id_prefix=run.id_prefix,
        name=job.name,
        project=run.project,
        command=_argv(job) if run.kind is Kind.RUN else job.command,
        env=env,
        workspace=run.workspace,
        log=record.log and f"{run.logs}/{record.log}",
    )
    return replace(
        worker,
        inputs=job.inputs,
        outputs=job.outputs,
        timeout=settings.timeout,
        run_started=run.started,
        peers=state.peers,
        is_job=True,
    )


def _argv(job: Job) -> tuple[str, ...]:
    return placed(argv_of(job.command, args=job.args or ()), job.dir, job.path)

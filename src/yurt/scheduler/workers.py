"""From a job to the worker for one of its attempts."""

from datetime import UTC, datetime

from msgspec.structs import replace

from yurt.engines.base import Engine
from yurt.machine.ledger.admission import claim_for
from yurt.model.resources import Resources
from yurt.model.results import AttemptResult, Kind, Waits
from yurt.model.specs import Job
from yurt.model.worker import Worker
from yurt.policy.capacity.accounts import Claim
from yurt.policy.jobs.retry import Limits, Settings
from yurt.scheduler.state import JobState
from yurt.sizing.learning import Learning
from yurt.sizing.services import service_sizes, with_services
from yurt.sizing.workers import Size, learned_memory, memory_limit, new_worker
from yurt.store.runs import LiveRun


def limits_for(engine: Engine, job: Job) -> Limits:
    largest = engine.largest(job.worker)
    return Limits(largest.memory, largest.cpu, engine.elastic)


def next_settings(state: JobState, learning: Learning) -> Settings:
    """Those that are planned, or else learned. It also sizes the job's services."""
    job = state.job
    if job.worker.services:
        planned = state.service_sizes if state.settings else None
        state.service_sizes = service_sizes(job, state.limits.memory, learning, planned)
        if state.settings:
            state.resume_with(state.settings)
    if state.settings:
        return state.settings
    memory = learned_memory(job, state.own_limits.memory, learning, state.input_bytes)
    cpu = state.own_limits.cpu if job.worker.takes_all_cpu else job.worker.cpu
    return Settings(memory=memory, cpu=cpu, timeout=job.timeout)


def claim_of(state: JobState, run: LiveRun, engine: Engine, learning: Learning) -> Claim:
    """For its next attempt. It is worked out again only when more has been learned."""
    spec = state.job.worker
    if not state.settings and state.claim and state.claim[0] == learning.revision:
        return state.claim[1]
    settings = next_settings(state, learning)
    cpu = settings.cpu + sum(each.reserved_cpu for each in spec.services.values())
    size = Resources.of(cpu, settings.memory + sum(state.service_sizes.values()))
    claim = claim_for(engine, spec, run.project, size, step=run.kind is Kind.BUILD)
    state.claim = learning.revision, claim
    return claim


def new_attempt(run: LiveRun, state: JobState, now: float) -> AttemptResult:
    settings, limits = state.settings, state.own_limits
    assert settings
    limit = memory_limit(
        state.job.worker, settings.memory, settings.cpu, limits.memory, elastic=limits.elastic
    )
    record = AttemptResult(
        number=state.attempts,
        memory_bytes=settings.memory,
        limit_bytes=limit,
        cpu=settings.cpu,
        timeout=settings.timeout,
        started=datetime.fromtimestamp(now, UTC),
        waits=Waits(room=round(now - state.queued, 3)),
        log=f"{state.id}.{state.attempts}.log" if run.logs else None,
    )
    for name, service in state.job.worker.services.items():
        record.services[name] = AttemptResult(
            number=record.number,
            memory_bytes=state.service_sizes[name],
            limit_bytes=state.service_sizes[name],
            cpu=service.reserved_cpu,
            started=record.started,
            log=record.log and f"{state.id}.{state.attempts}.{name}.log",
        )
    return record


def make_worker(run: LiveRun, state: JobState, record: AttemptResult) -> Worker:
    job, settings = state.job, state.settings
    assert settings
    identity = {"YURT_RUN": str(run.id), "YURT_JOB": job.name, "YURT_ATTEMPT": str(record.number)}
    env = job.env | job.worker.env | settings.env | identity
    worker = new_worker(
        job.worker,
        Size(memory=settings.memory, limit=record.limit_bytes, cpu=settings.cpu),
        id=run.worker_id(state.id, record.number),
        id_prefix=run.id_prefix,
        name=job.name,
        project=run.project,
        command=job.argv() if run.kind is Kind.RUN else job.command,
        env=env,
        workspace=run.workspace,
        log=record.log and f"{run.logs}/{record.log}",
    )
    if services := record.services.items():
        sizes = {name: each.memory_bytes for name, each in services}
        logs = {name: each.log and f"{run.logs}/{each.log}" for name, each in services}
        worker = with_services(worker, sizes, job.env | identity, logs, job.path)
    return replace(
        worker,
        inputs=job.inputs,
        outputs=job.outputs,
        timeout=settings.timeout,
        peers=state.peers,
        is_job=True,
    )

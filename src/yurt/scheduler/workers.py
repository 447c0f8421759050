"""From a job and its sizes to the record and the worker of one attempt."""

from datetime import UTC, datetime

from msgspec.structs import replace

from yurt.engines.base import Engine
from yurt.model.results import AttemptResult, Kind, Waits
from yurt.model.specs import Job
from yurt.model.worker import Files, Inherit, Log, Role, Worker
from yurt.policy.jobs.retry import Limits
from yurt.scheduler.sizes import JobSizes
from yurt.sizing.services import with_services
from yurt.sizing.workers import Size, memory_limit, new_worker
from yurt.store.runs import LiveRun


def limits_for(engine: Engine, job: Job, taken: int = 0) -> Limits:
    """`taken` is memory that the job can never have."""
    largest = engine.largest(job.worker)
    return Limits(largest.memory - taken, largest.cpu, engine.elastic)


def new_record(
    sizes: JobSizes, number: int, log_name: str | None, now: float, queued_at: float
) -> AttemptResult:
    spec, settings, limits = sizes.job.worker, sizes.settings, sizes.own_limits
    assert settings
    limit = memory_limit(spec, settings.memory, settings.cpu, limits.memory, elastic=limits.elastic)
    record = AttemptResult(
        number=number,
        memory_bytes=settings.memory,
        limit_bytes=limit,
        cpu=settings.cpu,
        timeout=settings.timeout,
        started=datetime.fromtimestamp(now, UTC),
        waits=Waits(room=round(now - queued_at, 3)),
        log=log_name and f"{log_name}.log",
    )
    for name, service in spec.services.items():
        record.services[name] = AttemptResult(
            number=number,
            memory_bytes=sizes.services[name],
            limit_bytes=sizes.services[name],
            cpu=service.reserved_cpu,
            started=record.started,
            log=log_name and f"{log_name}.{name}.log",
        )
    return record


def make_worker(run: LiveRun, job_id: int, sizes: JobSizes, record: AttemptResult) -> Worker:
    job, settings = sizes.job, sizes.settings
    assert settings
    identity = {"YURT_RUN": str(run.id), "YURT_JOB": job.name, "YURT_ATTEMPT": str(record.number)}
    worker = new_worker(
        job.worker,
        Size(memory=settings.memory, limit=record.limit_bytes, cpu=settings.cpu),
        id=run.worker_id(job_id, record.number),
        id_prefix=run.id_prefix,
        name=job.name,
        project=run.project,
        command=job.argv() if run.kind is Kind.RUN else job.command,
        env=job.env | job.worker.env | settings.env | identity,
        workspace=run.workspace,
        io=Log(f"{run.logs}/{record.log}") if record.log else Inherit(),
        role=Role.JOB,
    )
    if services := record.services.items():
        memory = {name: service.memory_bytes for name, service in services}
        logs = {name: service.log and f"{run.logs}/{service.log}" for name, service in services}
        worker = with_services(worker, memory, job.env | identity, logs, job.path)
    files = Files(inputs=job.inputs, outputs=job.outputs)
    return replace(worker, files=files, timeout=settings.timeout)

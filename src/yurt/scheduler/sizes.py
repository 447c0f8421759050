"""The size of a job's next attempt, and the record and worker that are made from it."""

import dataclasses
from datetime import UTC, datetime

from msgspec import Struct, msgpack
from msgspec.structs import replace

from yurt.engines.base import Engine
from yurt.model.jobs import Job
from yurt.model.resources import Resources
from yurt.model.results import AttemptResult, Kind, Waits
from yurt.model.specs import WorkerSpec
from yurt.model.worker import Files, Inherit, Log, Role, Worker
from yurt.policy.jobs.decision import Limits, Settings
from yurt.policy.sizing.values import SizeKey
from yurt.sizing.sizer import Sizer
from yurt.sizing.workers import growth_terms, memory_limit, size_variables, with_services
from yurt.store.runs import LiveRun


class PlannedRetry(Struct):
    """A job's next attempt, stored so that it survives a restart."""

    settings: Settings
    not_before: float  # Wall-clock time.
    wait: float  # Bounds the rest of the wait, should the clock have been set back.
    service_sizes: dict[str, int] = {}

    @staticmethod
    def decode(blob: bytes) -> "PlannedRetry":
        return msgpack.decode(blob, type=PlannedRetry)


class JobSizes(Struct, eq=False):
    job: Job
    key: SizeKey
    limits: Limits  # For the job and its services together.
    settings: Settings | None = None  # Of the latest attempt, or of the planned one.
    services: dict[str, int] = {}
    is_guess: bool = False
    former_cap: int = 0
    needs_whole_card: bool = False  # Its part of one was too little.
    _needed: tuple[int, Resources] | None = None  # With the revision of the sizer that gave it.

    @property
    def spec(self) -> WorkerSpec:
        """What the next attempt asks room for."""
        return replace(self.job.worker, gpu=1.0) if self.needs_whole_card else self.job.worker

    @property
    def own_limits(self) -> Limits:
        """What is left for the job itself, beside its services."""
        if not self.job.worker.services:
            return self.limits
        return replace(
            self.limits,
            memory=self.limits.memory - sum(self.services.values()),
            cpu=self.limits.cpu - self._services_cpu,
        )

    @property
    def _services_cpu(self) -> float:
        return sum(service.reserved_cpu for service in self.job.worker.services.values())

    def next_settings(self, sizer: Sizer) -> Settings:
        """The planned ones, within limits that may have shrunk since; or else learned ones."""
        planned, spec = self.settings, self.job.worker
        if not planned:
            first = sizer.first(self.key, self.limits.memory, None)
            self.services, self.is_guess = first.services, first.is_guess
            self.former_cap = first.former_cap
            cpu = self.own_limits.cpu if spec.takes_all_cpu else spec.cpu
            return Settings(memory=first.memory, cpu=cpu, timeout=self.job.timeout)
        self.is_guess = False
        if spec.services:
            self.services = sizer.first(self.key, self.limits.memory, self.services).services
        limits = self.own_limits
        memory, cpu = min(planned.memory, limits.memory), min(planned.cpu, limits.cpu)
        return Settings(memory=memory, cpu=cpu, timeout=planned.timeout, env=planned.env)

    def revised_settings(self, sizer: Sizer, admitted_with: int) -> Settings:
        """For a first attempt that has yet to start. A rough guess is no reason to risk a kill."""
        assert self.settings
        first = sizer.first(self.key, self.limits.memory, None)
        if first.services:
            kept = {name: max(size, self.services[name]) for name, size in first.services.items()}
            first = sizer.first(self.key, self.limits.memory, kept)
        self.services = first.services
        least = min(admitted_with, self.own_limits.memory) if first.is_rough else 0
        return dataclasses.replace(self.settings, memory=max(first.memory, least))

    def needed(self, sizer: Sizer) -> Resources:
        """What must be free for the next attempt. It changes as the job's siblings end."""
        if self.settings or not self._needed or self._needed[0] != sizer.revision:
            settings = self.next_settings(sizer)
            memory = settings.memory + sum(self.services.values())
            self._needed = sizer.revision, Resources.of(settings.cpu + self._services_cpu, memory)
        return self._needed[1]

    def cap(self, cpu: float) -> int:
        spec, largest = self.job.worker, self.own_limits.memory
        former = 0 if spec.memory_max else min(self.former_cap, largest)
        return max(spec.memory_cap(cpu, largest), former)

    def note_growth(self, record: AttemptResult) -> None:
        """Whatever follows the attempt goes on from its last sizes."""
        if record.growth and self.settings:
            self.settings = dataclasses.replace(self.settings, memory=record.memory_bytes)
        for name, service in record.services.items():
            self.services = self.services | {name: service.memory_bytes}

    def take_over(self, record: AttemptResult) -> None:
        """Use the sizes of an attempt that a dead yurt started."""
        env = self.settings.env if self.settings else {}
        self.settings = Settings(
            memory=record.memory_bytes, cpu=record.cpu, timeout=record.timeout, env=env
        )
        self.services = {name: service.memory_bytes for name, service in record.services.items()}


def limits_for(engine: Engine, job: Job, taken: int = 0) -> Limits:
    """`taken` is memory that the job can never have."""
    largest = engine.largest(job.worker)
    return Limits(largest.memory - taken, largest.cpu, engine.starts_at_cap(job.worker))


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
    env = job.env | job.worker.env | settings.env | identity
    worker = Worker(
        spec=job.worker,
        memory=settings.memory,
        limit=record.limit_bytes,
        growth=growth_terms(
            job.worker, job.name, settings.memory, sizes.cap(settings.cpu), is_guess=sizes.is_guess
        ),
        cpu=settings.cpu,
        id=run.worker_id(job_id, record.number),
        id_prefix=run.id_prefix,
        name=job.name,
        project=run.project,
        command=job.argv() if run.kind is Kind.RUN else job.command,
        env=env | size_variables(settings.memory, settings.cpu),
        workspace=run.workspace,
        io=Log(f"{run.logs}/{record.log}") if record.log else Inherit(),
        role=Role.JOB,
        files=Files(
            inputs=job.inputs,
            outputs=job.outputs,
            excluded_inputs=job.excluded_inputs,
            excluded_outputs=job.excluded_outputs,
        ),
        inherits_env=not job.control.cache,
        timeout=settings.timeout,
    ).with_cards(record.gpus)
    if services := record.services.items():
        memory = {name: service.memory_bytes for name, service in services}
        logs = {name: service.log and f"{run.logs}/{service.log}" for name, service in services}
        worker = with_services(
            worker,
            memory,
            job.env | identity,
            logs,
            sizes.limits.memory - settings.memory,
            job.path,
        )
    return worker

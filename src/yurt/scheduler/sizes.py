"""The size of one job's next attempt, and of its services."""

from msgspec import Struct, msgpack
from msgspec.structs import replace

from yurt.model.resources import Resources
from yurt.model.results import AttemptResult
from yurt.model.specs import Job
from yurt.policy.jobs.retry import Limits, Settings
from yurt.policy.sizing.values import SizeKey
from yurt.sizing.sizer import Sizer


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
    _needed: tuple[int, Resources] | None = None  # With the revision of the sizer that gave it.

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
            self.services = first.services
            cpu = self.own_limits.cpu if spec.takes_all_cpu else spec.cpu
            return Settings(memory=first.memory, cpu=cpu, timeout=self.job.timeout)
        if spec.services:
            self.services = sizer.first(self.key, self.limits.memory, self.services).services
        limits = self.own_limits
        memory, cpu = min(planned.memory, limits.memory), min(planned.cpu, limits.cpu)
        return Settings(memory=memory, cpu=cpu, timeout=planned.timeout, env=planned.env)

    def needed(self, sizer: Sizer) -> Resources:
        """What must be free for the next attempt. It changes as the job's siblings end."""
        if self.settings or not self._needed or self._needed[0] != sizer.revision:
            settings = self.next_settings(sizer)
            memory = settings.memory + sum(self.services.values())
            self._needed = sizer.revision, Resources.of(settings.cpu + self._services_cpu, memory)
        return self._needed[1]

    def take_over(self, record: AttemptResult) -> None:
        """Use the sizes of an attempt that a dead yurt started."""
        env = self.settings.env if self.settings else {}
        self.settings = Settings(
            memory=record.memory_bytes, cpu=record.cpu, timeout=record.timeout, env=env
        )
        self.services = {name: service.memory_bytes for name, service in record.services.items()}

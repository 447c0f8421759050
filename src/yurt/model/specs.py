"""The workers, jobs and pools of a yurt.yaml, once it is known to be valid."""

import hashlib
from collections.abc import Iterable, Sequence
from enum import StrEnum
from typing import Any

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from yurt.model.constraints import Constraint
from yurt.model.rules import Rule
from yurt.model.scaling import ScalingPolicy
from yurt.model.scripts import argv_of, placed

DEFAULT_GROWTH = 4  # memory_max, in multiples of a declared size


class Memory(Struct, frozen=True):
    """A size that may be given for each core."""

    size: int
    per_cpu: bool = False

    def total(self, cpu: float) -> int:
        return round(self.size * cpu) if self.per_cpu else self.size


class Site(Struct, frozen=True):
    """Where a value stands in the file's text."""

    line: int
    start: int
    end: int


class Check(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """A health check: a command, or else a port, asked by HTTP if there is a path."""

    command: tuple[str, ...] = ()
    port: str | None = None
    path: str | None = None

    def executable(self) -> "Check":
        """A copy whose command obeys the script's #! line."""
        return replace(self, command=argv_of(self.command, "check"))


class ReadOnlyFolder(Struct, frozen=True, kw_only=True):
    """The ways to give a worker a read-only folder. An engine takes the first that it can."""

    volume: str | None = None  # A host volume of Nomad's.
    url: str | None = None  # An archive, which Nomad fetches.
    sha256: str | None = None
    path: str | None = None  # A folder on the machine that runs the worker.


class Service(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """What runs beside each attempt of a job."""

    command: tuple[str, ...]  # Empty for its image's own entry point.
    args: tuple[str, ...] = ()  # Arguments for the image's entry point, in place of its own.
    worker: "WorkerSpec"
    ports: dict[str, int] = {}  # The numbers inside its image; 0 where yurt chooses.
    ready: Check | None = None
    timeout: float = 120.0
    reserves_cpu: bool = False  # False: the service shares its job's cores.
    memory_site: Site | None = None

    @property
    def has_own_network(self) -> bool:
        """Whether it needs a network of its own, since yurt cannot choose its ports."""
        return not self.command or any(self.ports.values())

    @property
    def reserved_cpu(self) -> float:
        return self.worker.cpu if self.reserves_cpu else 0.0

    def work(self) -> "Service":
        """A copy without its size, readiness check, timeout and place in the file."""
        return Service(
            command=self.command, args=self.args, worker=self.worker.work(), ports=self.ports
        )


class WorkerSpec(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """The worker that a job asks for, with `extends` and the job's own keys applied."""

    memory: Memory | None = None  # No size means `auto`.
    memory_max: Memory | None = None
    cpu: float = 1.0
    takes_all_cpu: bool = False  # `cpu: all`. Each attempt gets the capacity, in place of `cpu`.
    cpu_max: float | None = None
    pids_max: int | None = None
    image: str | None = None
    env: dict[str, str] = {}
    pass_env: tuple[str, ...] = ()
    constraints: tuple[Constraint, ...] = ()
    one_per_node: str | None = None  # The job or named worker whose workers keep apart.
    cgroup_v1_override: dict[str, str] = {}
    cgroup_v2_override: str | None = None
    nomad: dict[str, Any] = {}
    transfer: bool = True
    retry: tuple[Rule, ...] = ()
    reuse: bool | None = None  # Unset: reuse under raw_exec only, and not with `TaskGroups`.
    git: bool | None = None  # False also says that the job does without git's metadata.
    services: dict[str, Service] = {}
    masked: tuple[str, ...] = ()  # The secrets of the run. Only an attempt's worker has them.

    @property
    def declared(self) -> int | None:
        """The declared size in bytes, or None for `auto`."""
        return self.memory.total(self.cpu) if self.memory else None

    @property
    def has_override(self) -> bool:
        return bool(self.cgroup_v1_override or self.cgroup_v2_override)

    def masking(self, secrets: Iterable[str]) -> "WorkerSpec":
        return replace(self, masked=tuple(secrets))

    def with_cpu(self, cpu: float | str) -> "WorkerSpec":
        """`cpu` is a number of cores, or `all`."""
        if isinstance(cpu, str):
            return replace(self, cpu=1.0, takes_all_cpu=True)
        return replace(self, cpu=cpu, takes_all_cpu=False)

    def work(self) -> "WorkerSpec":
        """A copy without its sizes and retries."""
        services = {name: service.work() for name, service in self.services.items()}
        return replace(self, services=services, **_SIZE_AND_RETRY_DEFAULTS)

    def exclusion_key(self, project: str) -> str | None:
        """No two workers with the same key share a node."""
        return self.one_per_node and f"{project} {self.one_per_node}"

    def memory_cap(self, cpu: float, largest: int) -> int:
        """The most that an attempt on `cpu` cores may get, where no machine exceeds `largest`."""
        if self.memory_max:
            return min(self.memory_max.total(cpu), largest)
        if self.memory:
            return min(DEFAULT_GROWTH * self.memory.total(cpu), largest)
        return largest


_SIZES = ("memory", "memory_max", "cpu", "takes_all_cpu", "cpu_max", "pids_max")
_SIZE_AND_RETRY_DEFAULTS = {key: getattr(WorkerSpec(), key) for key in (*_SIZES, "retry", "reuse")}


class When(StrEnum):
    SUCCESS = "success"
    FAILURE = "failure"
    ALWAYS = "always"
    MANUAL = "manual"


class EnvFile(Struct, frozen=True):
    path: str
    required: bool = True


class Control(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """Whether and when a job runs, as opposed to what it does."""

    after: tuple[str, ...] = ()
    when: When = When.SUCCESS
    allow_failure: bool = False
    max_parallel: int | None = None
    lock: tuple[str, ...] = ()
    cache: bool = False

    @property
    def outlasts_failure(self) -> bool:
        return self.when in (When.ALWAYS, When.FAILURE)


NO_CONTROL = Control()


class Job(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """One job. A matrix gives one for each combination, all of one family."""

    name: str
    family: str
    command: tuple[str, ...]  # Empty if it only gathers its needs.
    worker: WorkerSpec
    env: dict[str, str] = {}  # VAR_X and MATRIX_X
    needs: tuple[str, ...] = ()  # Jobs, or whole families.
    pools: tuple[str, ...] = ()  # The pools under `needs`.
    timeout: float | None = None
    inputs: tuple[str, ...] | None = None
    outputs: tuple[str, ...] = ()
    optional: tuple[str, ...] = ()  # The inputs and outputs that may match nothing.
    keep_outputs: bool = False  # A retry sees what the failed attempt made.
    args: tuple[str, ...] | None = None  # A job without the key takes no arguments.
    has_other_args: bool = False  # The command line has replaced the file's arguments.
    dir: str | None = None
    path: tuple[str, ...] = ()
    env_files: tuple[EnvFile, ...] = ()
    control: Control = NO_CONTROL
    stands_for: str | None = None  # The late matrix for whose jobs this is a placeholder.
    is_service: bool = False  # See `service_jobs`.
    description: str | None = None
    line: int = 0
    memory_site: Site | None = None
    memory_max_site: Site | None = None

    @property
    def waits_for(self) -> tuple[str, ...]:
        return self.needs + self.control.after

    def argv(self, odd_names: Sequence[str] = ()) -> tuple[str, ...]:
        argv = argv_of(self.command, args=self.args or (), odd_names=odd_names)
        return placed(argv, self.dir, self.path)

    def fingerprint(self) -> str:
        """A digest of the job's definition, less its place in the file."""
        worker = self.worker
        if worker.services:
            services = worker.services.items()
            unplaced = {name: replace(service, memory_site=None) for name, service in services}
            worker = replace(worker, services=unplaced)
        job = replace(self, worker=worker, description=None, optional=())
        return _digest(replace(job, line=0, memory_site=None, memory_max_site=None))

    def work_fingerprint(self) -> str:
        """A digest of what the job does, less its size, timeout, retries or `Control`."""
        work = replace(self, worker=self.worker.work(), timeout=None, keep_outputs=False)
        return replace(work, control=NO_CONTROL).fingerprint()

    def service_jobs(self) -> dict[str, "Job"]:
        """The job's services, each as a job that has a size to learn."""
        return {
            name: Job(
                name=f"{self.name}/{name}",
                family=f"{self.family}/{name}",
                command=service.command,
                worker=service.worker,
                has_other_args=self.has_other_args,
                is_service=True,
                line=self.line,
                memory_site=service.memory_site,
            )
            for name, service in self.worker.services.items()
        }


class Liveness(Struct, frozen=True, kw_only=True, omit_defaults=True):
    check: Check
    grace: float = 30.0  # How long the check may fail.


class DeployedFiles(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """Names the archive of a workspace from which members start."""

    digest: str
    prefix: str = ""  # The workspace's place in the archive, if git's metadata is there too.


class MemberSpec(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """The part of a pool that cannot change without replacing its members."""

    command: tuple[str, ...]
    worker: WorkerSpec
    service: str
    env: dict[str, str] = {}
    ports: dict[str, int] = {}  # 0 where yurt chooses.
    ready: Check | None = None
    jenkins_label: str | None = None
    live: Liveness | None = None
    inputs: tuple[str, ...] | None = None
    files: DeployedFiles | None = None  # Set at deployment.

    def revision(self) -> str:
        return _digest(self)

    def definition(self) -> str:
        """Like the revision, but only of what the file says."""
        return _digest(replace(self, files=None))

    @property
    def fixed_ports(self) -> set[int]:
        return set(filter(None, self.ports.values()))

    @property
    def is_one_per_node(self) -> bool:
        return bool(self.worker.one_per_node or self.fixed_ports)

    def argv(self) -> tuple[str, ...]:
        # An agent's script, of four words, comes after a wrapper that changes its folder.
        start = -4 if self.jenkins_label else 0
        return self.command[:start] + argv_of(self.command[start:])


class Pool(Struct, frozen=True, kw_only=True, omit_defaults=True):
    name: str
    member: MemberSpec
    count: int = 1
    per_node: bool = False
    scale: ScalingPolicy | None = None
    quorum: int | None = None
    timeout: float = 300.0
    hold: float = 0.0
    drain: float = 600.0
    needs: tuple[str, ...] = ()
    line: int = 0


def _digest(value: Struct) -> str:
    try:
        # Digests are stored, and a struct's own encoding changes when it gets a 16th field.
        encoded = msgspec.msgpack.encode(msgspec.to_builtins(value, order="deterministic"))
    except UnicodeEncodeError:  # An argument of `exec` may be any bytes.
        encoded = ascii(value).encode()
    return hashlib.blake2b(encoded, digest_size=12).hexdigest()


def is_in_order(jobs: Iterable[Job]) -> bool:
    """Whether each job comes after all that it waits for, as in most files."""
    seen: set[str] = set()
    for job in jobs:
        if job.family in (earlier := job.waits_for) or not seen.issuperset(earlier):
            return False
        seen.update((job.name, job.family))
    return True

"""What a yurt.yaml says, once it is known to be valid."""

import hashlib
from collections.abc import Container, Iterable, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct

from yurt.errors import InputError, suggest
from yurt.spec.agents import Jenkins
from yurt.spec.constraints import Constraint
from yurt.spec.faults import Note, place, printable
from yurt.spec.rules import Rule
from yurt.spec.scaling import ScalingPolicy
from yurt.spec.scripts import DEFAULT_SHELL as DEFAULT_SHELL
from yurt.spec.scripts import argv_of

DEFAULT_GROWTH = 4  # memory_max, in multiples of a declared size


class Memory(Struct, frozen=True):
    """A size that may be given for each core."""

    size: int
    per_cpu: bool = False

    def total(self, cpu: float) -> int:
        return round(self.size * cpu) if self.per_cpu else self.size


class WorkerSpec(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """The worker that a job asks for, with `extends` and the job's own keys applied."""

    memory: Memory | None = None  # None is `auto`.
    memory_max: Memory | None = None
    cpu: float = 1.0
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

    @property
    def declared(self) -> int | None:
        """The declared size in bytes, or None for `auto`."""
        return self.memory.total(self.cpu) if self.memory else None

    @property
    def has_override(self) -> bool:
        return bool(self.cgroup_v1_override or self.cgroup_v2_override)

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


_SIZE_AND_RETRY_DEFAULTS = {
    key: getattr(WorkerSpec(), key)
    for key in ("memory", "memory_max", "cpu", "cpu_max", "pids_max", "retry")
}


class Site(Struct, frozen=True):
    """Where a value stands in the file's text."""

    line: int
    start: int
    end: int


class Job(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """One job. A matrix gives one for each combination, all of one family."""

    name: str
    family: str
    command: tuple[str, ...]
    worker: WorkerSpec
    env: dict[str, str] = {}  # VAR_X and MATRIX_X
    needs: tuple[str, ...] = ()  # Jobs, or whole families.
    pools: tuple[str, ...] = ()  # Needed too.
    timeout: float | None = None
    inputs: tuple[str, ...] | None = None
    outputs: tuple[str, ...] = ()
    keep_outputs: bool = False  # A retry sees what the failed attempt made.
    line: int = 0
    memory_site: Site | None = None
    memory_max_site: Site | None = None

    def fingerprint(self) -> str:
        """Changes with the job's definition, but not with its place in the file."""
        return _digest(self._unplaced())

    def work_fingerprint(self) -> str:
        """Changes with what the job does, but not with its size, timeout or retries."""
        worker = msgspec.structs.replace(self.worker, **_SIZE_AND_RETRY_DEFAULTS)
        return _digest(self._unplaced(worker=worker, timeout=None, keep_outputs=False))

    def _unplaced(self, **changes: Any) -> "Job":
        return msgspec.structs.replace(
            self, line=0, memory_site=None, memory_max_site=None, **changes
        )


class Check(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """A command, or else a port: by HTTP if there is a path."""

    command: tuple[str, ...] = ()
    port: str | None = None
    path: str | None = None

    def executable(self) -> "Check":
        """With its script's #! line acted on."""
        return msgspec.structs.replace(self, command=argv_of(self.command, "check"))


class MemberSpec(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """The part of a pool that cannot change without replacing its members."""

    command: tuple[str, ...]
    worker: WorkerSpec
    service: str
    env: dict[str, str] = {}
    ports: dict[str, int] = {}  # 0 where yurt chooses.
    ready: Check | None = None
    jenkins_label: str | None = None

    def revision(self) -> str:
        return _digest(self)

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
    hold: float = 600.0
    drain: float = 600.0
    needs: tuple[str, ...] = ()
    line: int = 0


def _digest(value: Struct) -> str:
    try:
        encoded = msgspec.msgpack.encode(value, order="deterministic")
    except UnicodeEncodeError:  # An argument of `exec` may be any bytes.
        encoded = ascii(value).encode()
    return hashlib.blake2b(encoded, digest_size=12).hexdigest()


class Project(Struct, frozen=True, kw_only=True, dict=True):
    """A loaded yurt.yaml."""

    name: str
    workspace: Path
    file: Path | None = None
    overrides: dict[str, str] = {}  # Vars that were given by the caller.
    workers: dict[str, WorkerSpec] = {}
    jobs: dict[str, Job] = {}
    pools: dict[str, Pool] = {}
    jenkins: Jenkins | None = None
    text: str = ""  # As it was read, to be read again with other vars.
    warnings: dict[str, list[Note]] = {}  # By family or pool; under "", those of the whole file.
    empty_globs: dict[str, Note] = {}  # The families that have no jobs, and why.

    @cached_property
    def members(self) -> dict[str, list[Job]]:
        """The jobs that each name stands for."""
        return members_by_name(self.jobs.values()) | {name: [] for name in self.empty_globs}

    @cached_property
    def _outputs_through(self) -> dict[str, tuple[str, ...]]:
        return {}

    def outputs_before(self, job: Job) -> tuple[str, ...]:
        """The outputs of all that the job needs, however indirectly."""
        known = self._outputs_through
        unvisited = [need for need in job.needs if need not in known]
        while unvisited:
            members = self.members[unvisited[-1]]
            needs = dict.fromkeys(need for member in members for need in member.needs)
            if missing := [need for need in needs if need not in known]:
                unvisited += missing
                continue
            paths = [path for need in needs for path in known[need]]
            paths += [path for member in members for path in member.outputs]
            known[unvisited.pop()] = tuple(dict.fromkeys(paths))
        return tuple(dict.fromkeys(path for need in job.needs for path in known[need]))

    def select(self, names: Sequence[str]) -> list[Job]:
        """The named jobs and all that they need, in the file's order; with no names, every job."""
        if not names:
            if self.empty_globs:
                raise InputError(f"{self.empty_glob_errors()}; the other jobs run if you name them")
            return list(self.jobs.values())
        for name in names:
            if name not in self.members and not family_among(self.empty_globs, name):
                shown = printable(name)
                raise InputError(f"unknown job '{shown}'; {suggest(shown, self.members)}")
        chosen: set[str] = set()
        seen, unvisited = set(names), list(names)
        while unvisited:
            if not (members := self.members.get(name := unvisited.pop())):
                error = self.empty_glob_errors([family_among(self.empty_globs, name) or name])
                raise InputError(error if name in names else f"{error}; a selected job needs it")
            for job in members:
                chosen.add(job.name)
                unvisited += [need for need in job.needs if need not in seen]
                seen.update(job.needs)
        return [job for job in self.jobs.values() if job.name in chosen]

    def empty_glob_errors(self, families: Iterable[str] = ()) -> str:
        """A line for each of those families; by default, for all that have no jobs."""
        return "\n".join(self._located(self.empty_globs[f] for f in families or self.empty_globs))

    def warnings_for(self, jobs: Iterable[Job], pools: Iterable[str] = ()) -> list[str]:
        """Lines about what will run, but perhaps not as it was meant. Looks at the workspace."""
        jobs, found = list(jobs), []
        if self.warnings:
            names = {"", *pools, *(name for job in jobs for name in (job.family, *job.pools))}
            found = [note for name in names for note in self.warnings.get(name, ())]
        if self.file and (readers := [job for job in jobs if job.inputs]):
            from yurt.spec.inputs import InputChecker

            found += InputChecker(self.workspace, self.jobs.values()).check(readers)
        return self._located(found)

    def _located(self, notes: Iterable[Note]) -> list[str]:
        return [f"{place(self.file or '', line)}: {text}" for line, text in sorted(set(notes))]


def family_among(families: Iterable[str], name: str) -> str | None:
    """The one of them that `name` is, or would be a job of."""
    return next((each for each in families if name == each or name.startswith(f"{each}[")), None)


def job_name(known: Container[str], given: str) -> str:
    """A job's name, which may be given with a file's name as it is, without escapes."""
    return given if given in known else printable(given)


def members_by_name(jobs: Iterable[Job]) -> dict[str, list[Job]]:
    members: dict[str, list[Job]] = {}
    for job in jobs:
        members.setdefault(job.family, []).append(job)
        if job.name != job.family:
            members[job.name] = [job]
    return members


def is_in_order(jobs: Iterable[Job]) -> bool:
    """Whether each job comes after all that it needs, as in most files."""
    seen: set[str] = set()
    for job in jobs:
        if job.family in job.needs or not seen.issuperset(job.needs):
            return False
        seen.update((job.name, job.family))
    return True

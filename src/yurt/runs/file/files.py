"""A job's files, from when it is ready until its end: env files, inputs, outputs and cache."""

import asyncio
from collections.abc import Iterable, Mapping
from contextlib import AbstractContextManager, suppress
from functools import partial
from typing import TYPE_CHECKING, Any

from msgspec import Struct
from msgspec.structs import replace

from yurt.base.errors import InputError, Say
from yurt.base.printing import printable
from yurt.config.project import Project
from yurt.engines.base import Engine
from yurt.files.scanner import Scanner
from yurt.model.odd_variables import odd_names, under_plain_names
from yurt.model.specs import Job
from yurt.model.starting import StartFailed
from yurt.model.states import Outcome
from yurt.model.worker import Worker
from yurt.runs.file.secrets import RunSecrets
from yurt.runs.opening import Opened
from yurt.runs.resume.attempts import Attempts, Fault
from yurt.store.store import Store

if TYPE_CHECKING:
    from yurt.runs.cache.caching import Lookup, RunCache

LOCK_POLL_SECONDS = 0.1

Jobs = Mapping[int, Job]  # By their ids in the store.


class Prepared(Struct):
    problem: str | None = None  # Why the job cannot start.
    input_bytes: int | None = None
    cache_hit: str | None = None  # The key of the entry that stands for the job.
    cache_miss: str | None = None  # Why a cached job must run.


class JobFiles:
    """The calls are in the order in which a run makes them. A job is known by its row's id."""

    def __init__(
        self, opened: Opened, store: Store, engine: Engine, say: Say, *, use_cache: bool
    ) -> None:
        self._opened, self._project, self._engine, self._say = opened, opened.project, engine, say
        self._is_remote = not engine.capabilities.is_single_node
        self._loop = asyncio.get_running_loop()
        self._recovered = set(opened.recoverable)
        self._secrets = RunSecrets(opened.project, opened.jobs)
        self._envs: dict[int, dict[str, str]] = {}
        self._lookups: dict[int, Lookup] = {}
        self._cache: RunCache | None = None
        if any(job.control.cache for job in opened.jobs):
            from yurt.runs.cache import caching  # Other runs are spared this import.

            self._cache = caching.RunCache(
                store.folder, opened.project, store.runs.folder_of(opened.run.id), may_hit=use_cache
            )
        scanner = self._cache.scanner if self._cache else Scanner(opened.project.workspace)
        self._attempts = Attempts(opened.run, store, scanner, say, is_remote=self._is_remote)

    async def start(self) -> None:
        """Undo the attempts that a resumed run repeats, and begin to pack a remote workspace."""
        await self._attempts.undo_earlier(
            self._opened.stored, self._project.jobs, self._opened.done, self._recovered
        )
        left = (job for job in self._opened.jobs if job.name not in self._opened.done)
        self._engine.take_snapshot(self._project.workspace, left)

    def use(self, project: Project) -> None:
        """Take the project as it is now that a late matrix has been matched."""
        self._project = project
        if self._cache:
            self._cache.use(project)

    def must_prepare(self, job: Job) -> bool:
        has_files = job.inputs or job.env_files or job.control.cache
        return bool(job.command and has_files) or job.name in self._attempts.obstacles

    async def prepare(self, jobs: Jobs) -> dict[int, Prepared]:
        """Read the files of jobs that hold their locks. Those of one call share their scans."""
        found = {job_id: Prepared() for job_id in jobs}
        for job_id, job in jobs.items():
            if obstacle := self._attempts.obstacles.get(job.name):
                found[job_id].problem = f"not resumed: {obstacle}"
        jobs = {job_id: job for job_id, job in jobs.items() if not found[job_id].problem}
        if self._cache and any(job.control.lock for job in jobs.values()):
            self._cache.keys.forget_scans()
        # What a recovered attempt read is not known, so it is neither looked up nor stored.
        cached = {
            job_id: job
            for job_id, job in jobs.items()
            if job.control.cache and job.name not in self._recovered
        }
        images: dict[str | None, str | None] = {None: None}
        for name in {image or "" for job in cached.values() for image in _images(job)} - {""}:
            with suppress(StartFailed):  # Its attempt will say why.
                images[name] = await self._engine.image_id(name)
        for job_id, job in list(cached.items()):
            if not images.keys() >= {*_images(job)}:
                del cached[job_id]
            elif change := await self._unseen_change(job):
                del cached[job_id]
                self._say(f"{job.name} is not cached: {change}")
        with self._attempts.restoring({key: job for key, job in cached.items() if job.outputs}):
            self._secrets.add(await asyncio.to_thread(self._read, jobs, cached, images, found))
        known: dict[object, str | None] = {}
        for job_id, job in jobs.items():
            if job.inputs:
                if (key := (job.inputs, job.waits_for, job.worker.transfer)) not in known:
                    known[key] = await self._changed_since_packing(job)
                if path := known[key]:
                    self._attempts.outdated[job_id] = path
        return found

    async def before_attempt(self, job_id: int, job: Job, worker: Worker) -> Worker:
        """Note the job's outputs. Gives the worker with its env files, masks and needed files."""
        worker = self._secrets.masked_in(worker)
        if env := self._envs.get(job_id):
            values = under_plain_names(env) | worker.env
            worker = replace(worker, command=job.argv(odd_names(env)), env=values)
        lookup = self._lookups.get(job_id)
        if self._cache and lookup and lookup.key:
            while not self._cache.try_lock(job):
                await asyncio.sleep(LOCK_POLL_SECONDS)
            if lookup.outputs_before is None:
                await asyncio.to_thread(self._cache.note_outputs, job, lookup)
        if job.inputs or job.outputs or job.env_files:
            await self._attempts.begin(job_id, job)
        if needed := self._made_before(job):
            follows_failure = job.control.outlasts_failure
            return replace(worker, needed_outputs=needed, follows_failure=follows_failure)
        return worker

    async def check_success(self, job_id: int) -> Fault | None:
        """Check the outputs of an attempt that exited with 0."""
        return await self._attempts.check_success(job_id)

    async def undo(self, job_id: int, job: Job, number: int, outcome: Outcome | None) -> str | None:
        """Put back what a failed attempt did, for a retry. Gives why that cannot be done."""
        if obstacle := await self._attempts.undo(job_id, number, outcome):
            return obstacle
        if self._cache and (lookup := self._lookups.get(job_id)):
            # It must not hold the lock while it waits for room that the other run's job has.
            self._cache.unlock(job)
            lookup.outputs_before = None
        return None

    async def finish(
        self, job_id: int, job: Job, number: int, outcome: Outcome | None
    ) -> str | None:
        """Record the job's last attempt, and cache a success. Gives its final `cache_miss`."""
        self._envs.pop(job_id, None)
        lookup = self._lookups.pop(job_id, None)
        if self._cache and lookup:
            try:
                if outcome is Outcome.EXIT:
                    self._cache.discard(lookup)
                elif outcome is Outcome.OK and (
                    problem := await self._unseen_change(job)
                    or await asyncio.to_thread(
                        self._cache.store, job, lookup, self._attempts.neighbours_of(job_id)
                    )
                ):
                    if lookup.key:
                        lookup.miss = f"{lookup.miss}; not stored: {problem}"
                    self._say(f"{job.name} is not cached: {problem}")
            finally:
                self._cache.unlock(job)
        if self._cache:
            self._cache.keys.forget_scans()
        await self._attempts.finish(job_id, number, outcome)
        return lookup.miss if lookup else None

    def close(self, *, succeeded: bool) -> None:
        """`succeeded` means that no job is left for `--resume`."""
        self._attempts.close(succeeded=succeeded)
        if self._cache:
            self._cache.close()

    def _read(
        self,
        jobs: Jobs,
        cached: Jobs,
        images: dict[str | None, str | None],
        found: dict[int, Prepared],
    ) -> set[str]:
        secrets = set[str]()
        if readers := {job_id: job for job_id, job in jobs.items() if job.env_files}:
            from yurt.config.env_files import EnvFileReader

            def say_once(text: str) -> None:
                self._loop.call_soon_threadsafe(self._engine.say_once, text)

            reader = EnvFileReader(self._project.workspace, say_once)
            for job_id, job in readers.items():
                try:
                    env = reader.env_of(job)
                    self._envs[job_id] = env.values
                    secrets |= env.secrets
                except InputError as error:
                    found[job_id].problem = f"env_file: {error}"
        cached = {job_id: job for job_id, job in cached.items() if not found[job_id].problem}
        if self._cache and cached:
            lookups = self._cache.look_up(
                {
                    job.name: (job, self._envs.get(job_id, {}), [images[x] for x in _images(job)])
                    for job_id, job in cached.items()
                }
            )
            for job_id, job in cached.items():
                if (lookup := lookups[job.name]).key and not lookup.miss:
                    found[job_id].cache_hit = lookup.key.text
                else:
                    self._lookups[job_id], found[job_id].cache_miss = lookup, lookup.miss
        read = {key: job for key, job in jobs.items() if job.env_files or not found[key].cache_hit}
        for job_id, size in self._attempts.read_inputs(read).items():
            found[job_id].input_bytes = size
        for job_id in read:
            if found[job_id].cache_hit:
                self._attempts.record_hit(job_id)
        return secrets

    def _made_before(self, job: Job) -> tuple[str, ...]:
        if job.control.after:
            job = replace(job, needs=job.waits_for)
        return self._project.outputs_before(job) if job.needs else ()

    async def _unseen_change(self, job: Job) -> str | None:
        """The key is of the files as they are now, and so would not be of what the job read."""
        path = await self._changed_since_packing(job)
        return path and f"{printable(path)} has changed since the run began"

    async def _changed_since_packing(self, job: Job) -> str | None:
        if not self._is_remote:
            return None
        made = (*self._made_before(job), *job.outputs)
        return await self._engine.changed_input(self._project.workspace, job, made)


def _images(job: Job) -> list[str | None]:
    """Its own, and then those of its services."""
    return [job.worker.image, *(each.worker.image for each in job.worker.services.values())]


class RunFiles:
    """The calls that preparing.py makes, until it is gone."""

    def __init__(self, opened: Opened, store: Store, say: Say, *, is_remote: bool) -> None:
        self._attempts = Attempts(
            opened.run, store, Scanner(opened.run.workspace), say, is_remote=is_remote
        )
        self.undo_earlier_attempts = partial(
            self._attempts.undo_earlier,
            opened.stored,
            opened.project.jobs,
            opened.done,
            set(opened.recoverable),
        )
        self.close = self._attempts.close
        self.outdated: dict[Any, str] = {}

    @property
    def obstacles(self) -> dict[str, str]:
        return self._attempts.obstacles

    def read_inputs(self, states: list[Any]) -> None:
        sizes = self._attempts.read_inputs({state.id: state.job for state in states})
        for state in states:
            state.input_bytes = sizes.get(state.id)

    def record_hit(self, state: Any) -> None:
        self._attempts.record_hit(state.id)

    def restoring(self, states: Iterable[Any]) -> AbstractContextManager[None]:
        return self._attempts.restoring({state.id: state.job for state in states})

    def neighbours_of(self, state: Any) -> set[str]:
        return self._attempts.neighbours_of(state.id)

    async def begin(self, state: Any) -> None:
        if state in self.outdated:
            self._attempts.outdated[state.id] = self.outdated[state]
        await self._attempts.begin(state.id, state.job)

    async def fault_of_success(self, state: Any) -> str | None:
        fault = await self._attempts.check_success(state.id)
        return fault.text if fault else None

    def has_added_to_leftovers(self, state: Any) -> bool:
        return bool((attempt := self._attempts._attempts.get(state.id)) and attempt.has_added)

    async def undo(self, state: Any, outcome: Outcome | None) -> str | None:
        return await self._attempts.undo(state.id, state.attempts, outcome)

    async def finish(self, state: Any, outcome: Outcome | None) -> None:
        await self._attempts.finish(state.id, state.attempts, outcome)

"""A job's files, from when it is ready until its end: env files, inputs, outputs and cache."""

import asyncio
from collections.abc import Mapping
from contextlib import suppress
from functools import cached_property
from typing import TYPE_CHECKING

from msgspec import Struct
from msgspec.structs import replace

from yurt.base.errors import InputError, Say
from yurt.base.printing import printable
from yurt.config.project import Project
from yurt.engines.base import Engine
from yurt.model.jobs import Job
from yurt.model.odd_variables import odd_names, under_plain_names
from yurt.model.starting import StartFailed
from yurt.model.states import Outcome, Status
from yurt.model.worker import Worker
from yurt.runs.file.needed_outputs import NeededOutputs
from yurt.runs.file.secrets import RunSecrets
from yurt.runs.opening import Opened
from yurt.store.store import Store

if TYPE_CHECKING:
    from yurt.files.scanner import Scanner
    from yurt.runs.cache.caching import RunCache
    from yurt.runs.resume.attempts import AttemptRecorder, Fault

MOST_REMEMBERED = 32
Jobs = Mapping[int, Job]  # By the ids of their rows in the store.


class Prepared(Struct):
    problem: str | None = None  # Why the job cannot start.
    input_bytes: int | None = None
    cache_hit: str | None = None  # The key of the entry that stands for the job.
    cache_miss: str | None = None  # Why a cached job must run.
    has_rival: bool = False  # Another run has the same miss, so look again once that has ended.


class JobFiles:
    """The public methods are in the order in which a run calls them."""

    def __init__(
        self, opened: Opened, store: Store, engine: Engine, say: Say, *, use_cache: bool
    ) -> None:
        self._opened, self._project, self._engine, self._say = opened, opened.project, engine, say
        self._loop, self._recovered = asyncio.get_running_loop(), set(opened.recoverable)
        self._secrets = RunSecrets(opened.project, opened.jobs)
        self._envs: dict[str, dict[str, str]] = {}  # The values of each job's env files.
        self._images: dict[str, str | None] = {}  # The id of each image.
        self._needed: dict[tuple[str, ...], NeededOutputs] = {}  # By what a job waits for.
        self._cache: RunCache | None = None
        self._scanner: Scanner | None = None
        self._store, self._say_later = store, self._from_thread(say)
        is_resumed = any(job.attempts for job in opened.stored.values())
        # A run in which no job names a file is spared the recorder, which is slow to import.
        self._has_records = is_resumed or any(map(_names_files, opened.jobs))
        if any(job.control.cache for job in opened.jobs):
            from yurt.runs.cache import caching, lookups  # Other runs are spared these imports.

            folder, names = store.runs.folder_of(opened.run.id), {job.name for job in opened.jobs}
            cluster = engine.connection.name if engine.connection else None
            finder = lookups.Lookups(store.folder, self._project, names, cluster, self._images)
            finder.expect(opened.jobs)
            self._cache = caching.RunCache(
                finder, self._project, folder, self._say_later, may_hit=use_cache
            )
            self._scanner = finder.workspace.scanner

    @cached_property
    def _attempts(self) -> "AttemptRecorder":
        from yurt.files.scanner import Scanner
        from yurt.runs.resume.attempts import AttemptRecorder

        scanner = self._scanner or Scanner(self._project.workspace)
        run, is_remote = self._opened.run, self._engine.files is not None
        recorder = AttemptRecorder(run, self._store, scanner, self._say_later, is_remote=is_remote)
        recorder.expect(self._opened.jobs)
        return recorder

    async def start(self) -> None:
        """Undo the attempts that a resumed run repeats, and begin to pack a remote workspace."""
        opened, project = self._opened, self._project
        again = [
            name
            for name, job in opened.stored.items()
            if job.attempts and job.status is not Status.SUCCEEDED
            if name not in opened.done and name not in self._recovered
        ]
        if again or self._recovered:
            await self._attempts.undo_earlier(opened.stored, project.jobs, again, self._recovered)
        if self._engine.files:
            left = (job for job in opened.jobs if job.name not in opened.done)
            self._engine.files.take_snapshot(project.workspace, left)

    def use(self, project: Project) -> None:
        """Take the project as it is now that a late matrix has been matched."""
        self._project, self._has_records = project, True
        self._needed.clear()
        self._attempts.expect(project.jobs.values())
        if self._cache:
            self._cache.use(project)

    def must_prepare(self, job: Job) -> bool:
        if job.command and (job.inputs or job.env_files or job.control.cache):
            return True
        return self._has_records and job.name in self._attempts.obstacles

    async def prepare(self, jobs: Jobs) -> dict[int, Prepared]:
        """Read the files of jobs that hold their locks. The jobs of one call share their scans."""
        found = {job_id: Prepared() for job_id in jobs}
        for job_id, job in jobs.items():
            if obstacle := self._attempts.obstacles.get(job.name):
                found[job_id].problem = f"not resumed: {obstacle}"
        jobs = {job_id: job for job_id, job in jobs.items() if not found[job_id].problem}
        if self._cache:
            self._cache.note_start(jobs.values())
        cached = await self._to_look_up(jobs)
        with self._attempts.restoring(cached):
            self._secrets.add(await asyncio.to_thread(self._read, jobs, cached, found))
        for job_id, job in cached.items():
            found[job_id].has_rival = bool(found[job_id].cache_miss) and not self.try_claim(job)
        await self._note_outdated(jobs)
        return found

    def try_claim(self, job: Job) -> bool:
        return not self._cache or self._cache.try_claim(job)

    async def before_attempt(self, job_id: int, job: Job, worker: Worker) -> Worker:
        """Note the job's outputs. Gives the worker with its env files, masks and needed files."""
        worker = self._secrets.masked_in(worker)
        if env := self._envs.get(job.name):
            values = under_plain_names(env) | worker.env
            worker = replace(worker, command=job.argv(odd_names(env)), env=values)
        if self._cache:
            await self._cache.before_attempt(job)
        if job.inputs or job.outputs or job.env_files:
            await self._attempts.begin(job_id, job, is_recovered=job.name in self._recovered)
        self._recovered.discard(job.name)
        if self._engine.files:
            return self._with_needed_files(job, worker)
        if self._cache:
            await self._cache.watch_old_files(job)
        return worker

    async def check_success(self, job_id: int) -> "Fault | None":
        """Call this for an attempt that exited with 0."""
        return await self._attempts.check_success(job_id) if self._has_records else None

    async def undo(self, job_id: int, job: Job, number: int, outcome: Outcome | None) -> str | None:
        """Put back what a failed attempt did, for a retry. Gives why that cannot be done."""
        obstacle = await self._attempts.undo(job_id, number, outcome) if self._has_records else None
        if self._cache and not obstacle:
            self._cache.before_retry(job)
        return obstacle

    async def finish(
        self, job_id: int, job: Job, number: int, outcome: Outcome | None, log: str | None
    ) -> str | None:
        """Record the job's last attempt, and cache a success. Gives its final `cache_miss`."""
        self._envs.pop(job.name, None)
        miss = await self._finish_in_cache(job_id, job, outcome, log)
        if self._has_records:
            await self._attempts.finish(job_id, number, outcome)
        return miss

    def note_end(self, job: Job) -> None:
        """Call this for every job, also one that has not run."""
        if self._cache:
            self._cache.note_end(job)

    def close(self, *, succeeded: bool) -> None:
        """`succeeded` means that no job is left for `--resume`."""
        if self._has_records:
            self._attempts.close(succeeded=succeeded)
        if self._cache:
            self._cache.close()

    async def _to_look_up(self, jobs: Jobs) -> Jobs:
        # What a recovered attempt read is not known, so it is neither looked up nor stored.
        cached = {
            job_id: job
            for job_id, job in jobs.items()
            if job.control.cache and job.name not in self._recovered
        }
        named = {job_id: job.worker.images for job_id, job in cached.items()}
        for name in set[str]().union(*named.values()) - self._images.keys():
            images = self._engine.images
            with suppress(StartFailed):  # The job's attempt will say why.
                self._images[name] = await images.id_of(name) if images else None
        for job_id, job in list(cached.items()):
            if not named[job_id] <= self._images.keys():
                del cached[job_id]
            elif self._engine.files and (change := await self._unseen_change(job)):
                del cached[job_id]
                self._say(f"{job.name} is not cached: {change}")
        return cached

    def _read(self, jobs: Jobs, cached: Jobs, found: dict[int, Prepared]) -> set[str]:
        """Fill in `found`, in a thread. Gives the secrets in the env files."""
        secrets = self._read_env_files(jobs, found)
        cached = {job_id: job for job_id, job in cached.items() if not found[job_id].problem}
        if self._cache and cached:
            lookups = self._cache.look_up(cached, self._envs)
            for job_id, job in cached.items():
                found[job_id].cache_hit = lookups[job.name].hit
                found[job_id].cache_miss = lookups[job.name].miss
        for_resume = {
            job_id: job
            for job_id, job in jobs.items()
            if job.env_files or not found[job_id].cache_hit
        }
        sizes = self._attempts.read_inputs(for_resume)
        for job_id, job in for_resume.items():
            found[job_id].input_bytes = sizes[job_id] if job.inputs else None
            if found[job_id].cache_hit:
                self._attempts.record_hit(job_id)
        return secrets

    def _read_env_files(self, jobs: Jobs, found: dict[int, Prepared]) -> set[str]:
        if not (readers := {job_id: job for job_id, job in jobs.items() if job.env_files}):
            return set()
        from yurt.config.env_files import EnvFileReader

        say_once = self._from_thread(self._engine.say_once)
        reader, secrets = EnvFileReader(self._project.workspace, say_once), set[str]()
        for job_id, job in readers.items():
            try:
                env = reader.env_of(job)
                self._envs[job.name] = env.values
                secrets |= env.secrets
            except InputError as error:
                found[job_id].problem = f"env_file: {error}"
        return secrets

    async def _finish_in_cache(
        self, job_id: int, job: Job, outcome: Outcome | None, log: str | None
    ) -> str | None:
        if not (cache := self._cache):
            return None
        problem = None
        try:
            if outcome is Outcome.OK and cache.can_store(job):
                problem = await self._unseen_change(job) or await asyncio.to_thread(
                    cache.store, job, self._attempts.neighbours_of(job_id), log
                )
            if cache.must_note_outputs(job):
                await asyncio.to_thread(cache.note_outputs, job)
        finally:
            miss = cache.finish(job, problem, has_failed=outcome is Outcome.EXIT)
        if problem:
            self._say(f"{job.name} is not cached: {problem}")
        return miss

    def _from_thread(self, say: Say) -> Say:
        def say_on_the_loop(text: str) -> None:
            self._loop.call_soon_threadsafe(say, text)

        return say_on_the_loop

    def _with_needed_files(self, job: Job, worker: Worker) -> Worker:
        if job.waits_for not in self._needed:
            if len(self._needed) > MOST_REMEMBERED:  # A long chain would take quadratic memory.
                self._needed.clear()
            self._needed[job.waits_for] = NeededOutputs(self.jobs_before(job), self.jobs_before)
        if not (needed := self._needed[job.waits_for]).all:
            return worker
        return worker.with_files(needed_outputs=needed.of(job), excluded_needed=needed.excluded)

    def jobs_before(self, job: Job) -> list[Job]:
        return self._project.needed_by(replace(job, needs=job.waits_for)) if job.waits_for else []

    # A remote job gets its inputs as they were packed, but keys and manifests are of the present.

    async def _note_outdated(self, jobs: Jobs) -> None:
        known: dict[object, str | None] = {}
        for job_id, job in jobs.items():
            if job.inputs and self._engine.files:
                key = job.inputs, job.excluded_inputs, job.waits_for, job.worker.transfer
                if key not in known:
                    known[key] = await self._changed_since_packing(job)
                self._attempts.note_outdated(job_id, known[key])

    async def _unseen_change(self, job: Job) -> str | None:
        path = await self._changed_since_packing(job)
        return path and f"{printable(path)} has changed since the run began"

    async def _changed_since_packing(self, job: Job) -> str | None:
        if not self._engine.files:
            return None
        made = [path for maker in (*self.jobs_before(job), job) for path in maker.outputs]
        return await self._engine.files.changed_input(self._project.workspace, job, made)


def _names_files(job: Job) -> bool:
    return bool(job.inputs or job.outputs or job.env_files or job.control.cache)

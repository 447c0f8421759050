"""A job's files, from when it is ready until its end: env files, inputs, outputs and cache."""

import asyncio
from contextlib import suppress
from typing import TYPE_CHECKING

from msgspec import Struct
from msgspec.structs import replace

from yurt.base.errors import InputError, Say
from yurt.base.printing import printable
from yurt.config.project import Project
from yurt.engines.base import Engine
from yurt.model.odd_variables import odd_names, under_plain_names
from yurt.model.specs import Job
from yurt.model.starting import StartFailed
from yurt.model.states import Outcome
from yurt.model.worker import Worker
from yurt.runs.file.concurrency import POLL_SECONDS
from yurt.runs.file.files import RunFiles
from yurt.runs.file.secrets import RunSecrets
from yurt.runs.opening import Opened
from yurt.scheduler.state import JobState
from yurt.store.store import Store

if TYPE_CHECKING:
    from yurt.runs.cache.caching import Lookup, RunCache


class Prepared(Struct):
    problem: str | None = None  # Why it cannot start.
    env: dict[str, str] = {}
    secrets: set[str] = set()  # Among those values.
    lookup: "Lookup | None" = None

    @property
    def cache_hit(self) -> str | None:
        lookup = self.lookup
        return lookup.key.text if lookup and lookup.key and not lookup.miss else None


class Preparer:
    def __init__(
        self, opened: Opened, store: Store, engine: Engine, say: Say, *, use_cache: bool
    ) -> None:
        self._project, self._engine, self._say = opened.project, engine, say
        is_remote = not engine.capabilities.is_single_node
        self.files = RunFiles(opened, store, say, is_remote=is_remote)
        self._loop = asyncio.get_running_loop()
        self._recovered = set(opened.recoverable)
        self._secrets = RunSecrets(opened.project, opened.jobs)
        self._cache: RunCache | None = None
        if any(job.control.cache for job in opened.jobs):
            from yurt.runs.cache import caching  # Other runs are spared this import.

            self._cache = caching.RunCache(
                store.folder, opened.project, store.runs.folder_of(opened.run.id), may_hit=use_cache
            )
        self.prepared: dict[JobState, Prepared] = {}

    def use(self, project: Project) -> None:
        self._project = project
        if self._cache:
            self._cache.use(project)

    def files_may_have_changed(self) -> None:
        if self._cache:
            self._cache.keys.forget_scans()

    def close(self, *, succeeded: bool) -> None:
        self.files.close(succeeded=succeeded)
        if self._cache:
            self._cache.close()

    @staticmethod
    def has_work(state: JobState) -> bool:
        return bool(state.job.inputs or state.job.env_files or state.job.control.cache)

    async def prepare(self, states: list[JobState]) -> None:
        # What a recovered attempt read is not known, so it is neither looked up nor stored.
        cached = [
            each for each in states if each.job.control.cache and each.name not in self._recovered
        ]
        images: dict[str | None, str | None] = {None: None}
        for name in {image or "" for state in cached for image in _images(state.job)} - {""}:
            with suppress(StartFailed):  # Its attempt will say why.
                images[name] = await self._engine.image_id(name)
        cached = [state for state in cached if images.keys() >= {*_images(state.job)}]
        for state in list(cached):
            if change := await self._unseen_change(state.job):
                cached.remove(state)
                self._say(f"{state.name} is not cached: {change}")
        with self.files.restoring(state for state in cached if state.job.outputs):
            found = await asyncio.to_thread(self._read, states, cached, images)
            self.prepared |= found
        self._secrets.add({value for each in found.values() for value in each.secrets})
        await self._note_outdated([state for state in states if state.job.inputs])

    async def _note_outdated(self, states: list[JobState]) -> None:
        """Their manifests are of the files as they are now, but they get those that were packed."""
        known: dict[object, str | None] = {}
        for state in states:
            job = state.job
            if (key := (job.inputs, job.waits_for, job.worker.transfer)) not in known:
                known[key] = await self._changed_since_packing(job)
            if path := known[key]:
                self.files.outdated[state] = path

    def _read(
        self, states: list[JobState], cached: list[JobState], images: dict[str | None, str | None]
    ) -> dict[JobState, Prepared]:
        found = {state: Prepared() for state in states}
        if readers := [state for state in states if state.job.env_files]:
            found |= self._read_env(readers)
        if self._cache and (cached := [state for state in cached if not found[state].problem]):
            lookups = self._cache.look_up(
                {
                    each.name: (each.job, found[each].env, [images[x] for x in _images(each.job)])
                    for each in cached
                }
            )
            for state in cached:
                found[state].lookup = lookups[state.name]
        read = [state for state in states if state.job.env_files or not found[state].cache_hit]
        self.files.read_inputs(read)
        for state in read:
            if found[state].cache_hit:
                self.files.record_hit(state)
        return found

    def _read_env(self, states: list[JobState]) -> dict[JobState, Prepared]:
        from yurt.config.env_files import EnvFileReader

        def say_once(text: str) -> None:
            self._loop.call_soon_threadsafe(self._engine.say_once, text)

        reader, found = EnvFileReader(self._project.workspace, say_once), {}
        for state in states:
            try:
                env = reader.env_of(state.job)
                found[state] = Prepared(env=env.values, secrets=env.secrets)
            except InputError as error:
                found[state] = Prepared(problem=f"env_file: {error}")
        return found

    # Around each attempt

    async def before_attempt(self, state: JobState, worker: Worker) -> Worker:
        worker, prepared = self._secrets.masked_in(worker), self.prepared.get(state)
        if prepared and prepared.env:
            worker = _with_env(worker, state.job, prepared)
        if self._cache and prepared and (lookup := prepared.lookup) and lookup.key:
            while not self._cache.try_lock(state.job):
                await asyncio.sleep(POLL_SECONDS)
            if lookup.outputs_before is None:
                await asyncio.to_thread(self._cache.note_outputs, state.job, lookup)
        if state.job.inputs or state.job.outputs or state.job.env_files:
            await self.files.begin(state)
        needed = self._made_before(state.job)
        if not needed:
            return worker
        follows_failure = state.job.control.outlasts_failure
        return replace(worker, needed_outputs=needed, follows_failure=follows_failure)

    def _made_before(self, job: Job) -> tuple[str, ...]:
        if job.control.after:
            job = replace(job, needs=job.waits_for)
        return self._project.outputs_before(job) if job.needs else ()

    async def _unseen_change(self, job: Job) -> str | None:
        """The key is of the files as they are now, and so would not be of what the job read."""
        path = await self._changed_since_packing(job)
        return path and f"{printable(path)} has changed since the run began"

    async def _changed_since_packing(self, job: Job) -> str | None:
        if self._engine.capabilities.is_single_node:
            return None
        made = (*self._made_before(job), *job.outputs)
        return await self._engine.changed_input(self._project.workspace, job, made)

    async def before_retry(self, state: JobState, outcome: Outcome | None) -> str | None:
        if obstacle := await self.files.undo(state, outcome):
            return obstacle
        if self._cache and (prepared := self.prepared.get(state)) and prepared.lookup:
            # It must not hold the lock while it waits for room that the other run's job has.
            self._cache.unlock(state.job)
            prepared.lookup.outputs_before = None
        return None

    async def after_last_attempt(self, state: JobState, outcome: Outcome | None) -> None:
        job, prepared = state.job, self.prepared.get(state)
        if self._cache and prepared and (lookup := prepared.lookup):
            try:
                if outcome is Outcome.EXIT:
                    self._cache.discard(lookup)
                elif outcome is Outcome.OK and (
                    problem := await self._unseen_change(job)
                    or await asyncio.to_thread(
                        self._cache.store, job, lookup, self.files.neighbours_of(state)
                    )
                ):
                    if lookup.key:
                        lookup.miss = f"{lookup.miss}; not stored: {problem}"
                    self._say(f"{state.name} is not cached: {problem}")
            finally:
                self._cache.unlock(job)
        self.files_may_have_changed()
        await self.files.finish(state, outcome)


def _with_env(worker: Worker, job: Job, prepared: Prepared) -> Worker:
    env = under_plain_names(prepared.env) | worker.env
    return replace(worker, command=job.argv(odd_names(prepared.env)), env=env)


def _images(job: Job) -> list[str | None]:
    """Its own, and then those of its services."""
    return [job.worker.image, *(each.worker.image for each in job.worker.services.values())]

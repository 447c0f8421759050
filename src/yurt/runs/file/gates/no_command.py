"""Jobs that end at a gate, since they have no command to run."""

import asyncio
from collections.abc import Callable

from yurt.base.errors import InputError, Say
from yurt.config.names import named
from yurt.config.project import Project
from yurt.model.jobs import Job
from yurt.model.reasons import causes, waits
from yurt.model.states import Status
from yurt.policy.jobs.lifecycle import Concluded
from yurt.scheduler.gates import Answer, Gate, Hold, TellWait
from yurt.store.store import Store


class Gathering(Gate):
    """A job that only gathers its needs succeeds once it has passed all the other gates."""

    def enter(self, job: Job, tell: TellWait) -> Answer:
        return None if job.command else Concluded(Status.SUCCEEDED)


class LateMatrices(Gate):
    """The placeholder of a late matrix succeeds once the jobs that it stands for are known."""

    def __init__(
        self,
        project: Project,
        store: Store,
        run: int,
        accept: Callable[[Project, list[Job]], None],
        say: Say,
    ) -> None:
        """`accept` gets the project with its new jobs, and raises InputError if they cannot run."""
        self.matched: dict[str, list[Job]] = {}  # By the name of their placeholder.
        self._project, self._store, self._run = project, store, run
        self._accept, self._say = accept, say

    def enter(self, job: Job, tell: TellWait) -> Hold | None:
        return Hold(waits.FILES, self._match(job, job.stands_for)) if job.stands_for else None

    async def _match(self, placeholder: Job, family: str) -> Answer:
        from yurt.runs.resume.late_files import match_current

        stored = self._store.runs.jobs(self._run)
        try:
            found, why_none = await asyncio.to_thread(
                match_current, self._project, family, self._store, self._run, stored
            )
            project = self._project.with_matched(family, found)
            jobs = named(project.members, placeholder.family)
            if not jobs and placeholder.family != family:
                raise InputError(f"{family} has no such job, now that it is matched")
            self._accept(project, jobs)
        except InputError as error:
            return Concluded(Status.FAILED, causes.cannot_start(str(error)))
        if not jobs:
            self._say(f"{placeholder.name} makes no jobs: {why_none}")
        self._project, self.matched[placeholder.name] = project, jobs
        return Concluded(Status.SUCCEEDED)

"""How much of an earlier run stands, for `--resume`."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cache
from typing import TYPE_CHECKING

from msgspec.structs import replace

from yurt.base.errors import InputError
from yurt.config.names import named
from yurt.config.project import Project
from yurt.files.globs import matches
from yurt.model.engines import is_remote
from yurt.model.jobs import Job
from yurt.model.results import RunResult
from yurt.model.scripts import shell_in
from yurt.model.states import Status
from yurt.policy.jobs.graph import still_done
from yurt.runs.resume.inputs import FileChanges
from yurt.runs.resume.late_files import match_current
from yurt.runs.resume.records import Records
from yurt.runs.run_plan import RunPlan
from yurt.store.cache.records import KeptEntries
from yurt.store.runs import StoredJob
from yurt.store.store import Store

if TYPE_CHECKING:
    from yurt.runs.cache.lookups import Lookups

_log = logging.getLogger(__name__)


def plan_resume(
    store: Store, run: int, project: Project, selection: Sequence[str], *, only: bool
) -> RunPlan:
    before = store.runs.jobs(run)
    while True:
        jobs = project.select(selection, only=only, defer=True)
        plan = _plan(store, run, project, jobs, before)
        undone = {
            name for job in jobs if job.name not in plan.done for name in (job.name, job.family)
        }
        for job in jobs:
            if (family := job.stands_for) and undone.isdisjoint(job.waits_for):
                with suppress(InputError):  # The run will meet the same error, and report it.
                    found, _ = match_current(project, family, store, run, before)
                    matched = project.with_matched(family, found)
                    if named(matched.members, job.family) or job.family == family:
                        project = matched
        if project is plan.project:
            return plan


def _plan(
    store: Store, run: int, project: Project, jobs: list[Job], before: dict[str, StoredJob]
) -> RunPlan:
    @cache
    def lookups() -> "Lookups":
        from yurt.runs.cache.lookups import Lookups

        cluster = header.engine if is_remote(header.engine) else None
        return Lookups(store.folder, project, before, cluster, {})

    def changed_files(job: Job, stored: StoredJob) -> str | None:
        if stored.cache_hit:
            from yurt.runs.cache import forecast

            if entry := hits.get(stored.cache_hit):
                reason = forecast.reason_to_repeat(lookups(), job, entry)
                if reason or not job.env_files:
                    return reason
            # With no entry that can be read, only the times of its inputs can tell.
            elif job.inputs is None or not all(
                matches(project.workspace, [o]) for o in job.outputs
            ):
                return "its cache entry is gone"
        elif job.control.cache:
            from yurt.runs.cache import forecast
            from yurt.store.cache.records import kept_inputs

            inputs = kept_inputs(records.folder, stored.id)
            if inputs and (reason := forecast.changed_input(lookups(), job, inputs)):
                return reason
        if not (job.inputs or job.env_files or job.outputs):
            return None
        return changes.reason_to_repeat(job, records.ended(stored.id), stored.ready)

    records, header = Records(store.runs.folder_of(run)), store.runs.header(run)
    hits = KeptEntries(records.folder)
    going_on = set[str]()
    if is_remote(header.engine) and not header.ended:
        going_on = {attempt.job for attempt in store.runs.open_attempts(run)}
    changes = FileChanges(project, records, store.folder, _stopped(header, records))
    succeeded, allowed, reasons, outdated = [], [], {}, {}
    shrunk = {before[name].family: name for name in left_a_matrix(project, before)}
    for job in jobs:
        if not (stored := before.get(job.name)) or job.stands_for:
            continue
        if stored.status is Status.FAILED and job.control.allow_failure:
            if does_the_same(job, stored):
                allowed.append(job)
        elif job.name in going_on:
            if reason := changes.reason_to_repeat(job, records.begun(stored.id), stored.ready):
                outdated[job.name] = reason
        elif stored.status is Status.SUCCEEDED:
            succeeded.append(job.name)
            if not does_the_same(job, stored):
                reasons[job.name] = "its definition changed"
            elif lost := next((shrunk[need] for need in job.needs if need in shrunk), None):
                reasons[job.name] = f"{lost}, which it needed, has left the matrix"
            elif reason := changed_files(job, stored):
                reasons[job.name] = reason
    # An allowed failure is tried again, unless that would repeat a success.
    unchanged = {name for name in succeeded if name not in reasons}
    needed = {need for job in jobs if job.name in unchanged and job.command for need in job.needs}
    unchanged |= {job.name for job in allowed if job.name in needed or job.family in needed}
    done = still_done(jobs, unchanged)
    _log.debug("run %d: %d jobs stand; these do not: %s", run, len(done), reasons | outdated)
    return RunPlan(project, jobs, done, reasons, set(succeeded) - done - reasons.keys(), outdated)


def _stopped(run: RunResult, records: Records) -> int | None:
    """The file time after which no job of the run wrote, if that is known."""
    if run.killed and not is_remote(run.engine):
        return records.death() or None
    return int(run.ended.timestamp() * 10**9) if run.ended else None


def left_a_matrix(project: Project, before: dict[str, StoredJob]) -> set[str]:
    """The successes that the file no longer has, of a matrix that it still has."""
    return {
        name
        for name in before.keys() - project.jobs.keys()
        if before[name].status is Status.SUCCEEDED and before[name].family in project.members
    }


def does_the_same(job: Job, stored: StoredJob) -> bool:
    return any(
        stored.work == version.work_fingerprint() or stored.fingerprint == version.fingerprint()
        for version in _same_work(job)
    )


def _same_work(job: Job) -> Iterator[Job]:
    """The job, and the job without a shell's -e, which changes only when a script fails."""

    def lenient(command: tuple[str, ...]) -> tuple[str, ...]:
        shell = command[:-2]
        if command[-2:-1] != ("-c",) or not shell_in(shell):
            return command
        return (*(word for word in shell if word != "-e"), *command[-2:])

    yield job
    services = {
        name: replace(service, command=lenient(service.command))
        for name, service in job.worker.services.items()
    }
    for worker in (job.worker, replace(job.worker, services=services)):
        for command in (job.command, lenient(job.command)):
            if (worker, command) != (job.worker, job.command):
                yield replace(job, command=command, worker=worker)

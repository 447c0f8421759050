import sys
import time

import click

from yurt.base.errors import InputError, suggest
from yurt.base.printing import first_few
from yurt.cli import options, terminal
from yurt.config.names import job_name
from yurt.model.results import AttemptResult, JobResult, RunResult
from yurt.runs.choosing import chosen_run
from yurt.store import logs
from yurt.store.run_query import RunQuery
from yurt.store.store import Store

POLL_SECONDS = 0.1


@click.command("logs")
@click.argument("job", required=False, shell_complete=options.completing("jobs"))
@click.option("--run", help="Which run. Default: this workspace's latest that has the job.")
@click.option("--attempt", type=click.IntRange(1), help="Which attempt. Default: the last.")
@click.option("--follow", is_flag=True, help="Keep printing until the job ends, over its retries.")
@click.option("--service", metavar="NAME", help="Print the output of one of its services instead.")
@options.file
def command(
    job: str | None,
    run: str | None,
    attempt: int | None,
    follow: bool,
    service: str | None,
    file: str | None,
) -> None:
    """Print a job's output. JOB may be left out if the run has only one.

    \b
    Examples:
      yurt logs build --follow
      yurt logs 'test[node=22]' --run 1 --attempt 1
    """
    with Store() as store:
        name = job if job and job.isprintable() else None
        with_job = RunQuery(with_logs=True, job=name)
        chosen = chosen_run(store, run, file, with_job, RunQuery(with_logs=True))
        if not chosen.kind.has_logs:
            raise InputError(
                f"run {chosen.run} was 'yurt {chosen.kind}', whose output is not stored; try --run"
            )
        job = job or _only_job(store, chosen)
        if not job.isprintable():
            job = job_name(store.runs.job_names(int(chosen.run)), job)
        state = _job(store, chosen, job)
        number, position = attempt or max(1, len(state.attempts)), 0
        while True:
            # Asked before reading, so that nothing written before the end is missed.
            chosen = store.runs.header(chosen.run)
            state = _job(store, chosen, job)
            is_live = follow and chosen.may_run(state)
            if state.cached and not (attempt or service):
                terminal.notice(f"{job} was taken from the cache; this is from when it ran")
                logs.copy(state.cached_log, 0, sys.stdout.buffer)
                return
            if number <= len(state.attempts):
                current = state.attempts[number - 1]
                position = logs.copy(_log_of(job, current, service), position, sys.stdout.buffer)
                if current.failed_service and not (service or position):
                    terminal.notice(f"its service failed; add --service {current.failed_service}")
                if not follow or (current.outcome and attempt):
                    return
                if number < len(state.attempts):
                    number, position = number + 1, 0
                    terminal.notice(f"attempt {number}")
                    continue
                if not is_live:
                    return
            elif not is_live:
                why = state.reason or "it only gathers other jobs"
                tries = f"has no attempt {number}; its last is {len(state.attempts)}"
                raise InputError(f"{job} {tries if state.attempts else f'has not run: {why}'}")
            time.sleep(POLL_SECONDS)


def _only_job(store: Store, run: RunResult) -> str:
    if len(names := store.runs.job_names(int(run.run))) != 1:
        raise InputError(f"name one of the jobs of run {run.run}: {first_few(sorted(names))}")
    return names[0]


def _log_of(job: str, attempt: AttemptResult, service: str | None) -> str | None:
    if service and service not in attempt.services:
        hint = f"; {suggest(service, attempt.services)}" if attempt.services else ""
        raise InputError(f"{job} had no service '{service}'{hint}")
    return attempt.services[service].log if service else attempt.log


def _job(store: Store, run: RunResult, name: str) -> JobResult:
    if found := store.search.jobs_named(run, [name]):
        return found[0]
    jobs = store.runs.jobs(int(run.run))
    if members := [member for member, stored in jobs.items() if stored.family == name]:
        raise InputError(f"{name} is a matrix; name one of its jobs, such as '{min(members)}'")
    hint = f"for that run, write --run {name}" if name.isdecimal() else suggest(name, list(jobs))
    raise InputError(f"run {run.run} has no job '{name}'; {hint}")

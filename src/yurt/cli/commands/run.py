import asyncio
import shlex
import signal
import sys
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

import click

from yurt.api import reload_for
from yurt.cli import debug, exiting, options, reports, terminal
from yurt.cli.progress import Lines
from yurt.cli.statuses import FAILED, INTERRUPTED
from yurt.cli.summary import summary
from yurt.errors import InputError, YurtError
from yurt.runs.choosing import run_to_resume
from yurt.runs.perform import Request, perform
from yurt.runs.preview import preview
from yurt.scheduler.signals import Signals
from yurt.spec.load import load
from yurt.spec.model import job_name
from yurt.spec.states import Status
from yurt.spec.units import format_duration, format_size
from yurt.store.store import Store


@click.command("run")
@click.argument("jobs", nargs=-1, metavar="[JOB]...", shell_complete=options.completing("members"))
@options.file
@options.var
@click.option("--resume", is_flag=True, help="Continue this workspace's latest run.")
@click.option("--run", metavar="RUN", help="With --resume: continue this one instead.")
@click.option("--fail-fast", is_flag=True, help="Stop everything at the first failure.")
@click.option("--dry-run", is_flag=True, help="Show each job's worker, and start nothing.")
@options.as_json
@reports.flags
@options.engine_flags
def command(
    jobs: tuple[str, ...],
    file: str | None,
    overrides: tuple[tuple[str, str], ...],
    resume: bool,
    run: str | None,
    fail_fast: bool,
    dry_run: bool,
    as_json: bool,
    junit: Path | None,
    report: Path | None,
    **engine: Any,
) -> int:
    """Run jobs and what they need.

    With no JOB, runs them all. A failure skips only the jobs that need it.

    \b
    Examples:
      yurt run
      yurt run test --var tag=15
      yurt run 'test[node=22]'
      yurt run --resume
      yurt run --resume --run 1 --dry-run
    """
    if run and not resume:
        raise InputError("--run names the run to continue, so it needs --resume")
    project = None if resume else load(file, vars=dict(overrides))
    view, signals = _view(), Signals()
    with _offering_resume(view, file), Store() as store:
        previous = None
        if project is None:
            previous = run_to_resume(store, run, file)
            project = reload_for(previous, dict(overrides))
        request = Request(
            project=project,
            options=options.engine_options(default=previous.engine if previous else None, **engine),
            selection=[job_name(project.members, each) for each in jobs],
            resume=previous,
            fail_fast=fail_fast,
        )
        if dry_run:
            _print_preview(asyncio.run(preview(store, request, Lines())), as_json)
            return 0
        reports.prepare(junit, report)
        with closing(view):
            result = perform(store, request, view, signals)
    (terminal.tell if as_json else terminal.say)(summary(result, project))
    reports.write(result, junit, report)
    if as_json:
        terminal.print_json(result)
    if signals.received.get(signal.SIGINT) and exiting.shares_session_with_parent():
        return -signal.SIGINT
    return {Status.SUCCEEDED: 0, Status.CANCELLED: INTERRUPTED}.get(result.status, FAILED)


@contextmanager
def _offering_resume(view: Lines, file: str | None) -> Iterator[None]:
    try:
        yield
    except YurtError as error:
        if view.run is None:
            raise
        flag = f" -f {shlex.quote(file)}" if file else ""
        hint = f"run {view.run} is kept so far; resume with: yurt run --resume{flag}"
        raise YurtError(f"{error}\n{hint}") from error


def _view() -> Lines:
    if debug.is_on() or not terminal.is_terminal(sys.stderr):
        return Lines()
    from yurt.cli.live import LiveView

    return LiveView()


def _print_preview(jobs: list[dict[str, Any]], as_json: bool) -> None:
    if as_json:
        terminal.print_json({"jobs": jobs})
        return
    for job in jobs:
        memory = format_size(job["memory_bytes"])
        if job["auto"]:
            memory = f"auto, reserving {memory}"
        elif job["memory_bytes"] != job["declared_bytes"]:
            memory += f" (learned; {format_size(job['declared_bytes'])} is declared)"
        facts = {
            "again": job["runs_again_because"],
            "memory": f"{memory}, at most {format_size(job['memory_max_bytes'])}",
            "cpu": f"{job['cpu']:g}" + (f", at most {job['cpu_max']:g}" if job["cpu_max"] else ""),
            "timeout": job["timeout"] and format_duration(job["timeout"]),
            "env": shlex.join(f"{name}={value}" for name, value in job["env"].items()),
            "cgroup_v1_override": ", ".join(map("=".join, job["cgroup_v1_override"].items())),
            **{key: job[key] for key in ("image", "pids_max", "cgroup_v2_override", "retry_rules")},
            **{key: ", ".join(job[key]) for key in ("needs", "pass_env", "constraints")},
            "one_per_node": job["one_per_node"] and "true",
            "run": shlex.join(job["command"]).replace("\n", "\n      "),
        }
        terminal.say(job["name"])
        terminal.say(
            terminal.columns([["", key, str(value)] for key, value in facts.items() if value])
        )
        if job["rendered"]:
            terminal.print_json(job["rendered"])

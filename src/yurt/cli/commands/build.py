import os
import signal
from pathlib import Path
from typing import Any

import click

from yurt.base.printing import first_few
from yurt.base.units import counted, format_duration, format_size
from yurt.builds.build import Build, perform
from yurt.builds.intercept.interceptor import join_outer_build
from yurt.builds.shims.shims import is_in_build
from yurt.cli import options, reports, terminal
from yurt.cli.exiting import status_of_command
from yurt.config.bare import bare_project
from yurt.model.reasons.reason import Reason, Why
from yurt.model.results import JobResult, RunResult
from yurt.model.states import Outcome, Status
from yurt.runs import wording
from yurt.scheduler.observer import Observer
from yurt.scheduler.signals import Signals
from yurt.scheduler.state import JobState
from yurt.store.store import Store


@click.command("build", context_settings={"allow_interspersed_args": False})
@click.argument("argv", nargs=-1, required=True, metavar="-- COMMAND...")
@click.option("--name", help="Learn its sizes under this name, apart from other builds'.")
@click.option(
    "--step",
    "globs",
    multiple=True,
    metavar="GLOB",
    help="Programs with such a name are steps too, and so may be killed and run again.",
)
@click.option(
    "--no-intercept", is_flag=True, help="Let the build use sudo. Only gcc and cargo are caught."
)
@click.option("--quiet", is_flag=True, help="Leave out the closing summary.")
@reports.report_flag
@options.engine_flags
def command(
    argv: tuple[str, ...],
    name: str | None,
    globs: tuple[str, ...],
    no_intercept: bool,
    quiet: bool,
    report: Path | None,
    **engine: Any,
) -> int:
    """Run a build with any -j, in the memory that there is.

    Each compiler and linker becomes a step with a learned size. Steps start when they fit, and one
    that is killed for memory runs again, unseen by the build tool. Any other program that takes
    much memory is held while memory is short, and never runs twice. --step, or `yurt-step COMMAND`
    in a recipe, says that a program is as safe to run again as a compiler.

    Exits with the command's status, or 125 for bad usage or yurt's own failure. If a step failed
    for lack of memory and the command still exits with 0, yurt exits with 137.

    \b
    Examples:
      yurt build -- make -j32
      yurt build --step 'protoc*' -- make -j32
      yurt build --capacity-memory 8GB --report build.html -- ninja -C out
    """
    if join_outer_build(globs) or is_in_build():
        _become(argv)
    build = Build(
        command=argv,
        project=bare_project(None),
        options=options.engine_options(**engine),
        name=name,
        globs=globs,
        intercepts=not no_intercept,
    )
    reports.prepare(report)
    signals = Signals()
    with Store() as store:
        result, ending = perform(store, build, _Remarks(), signals)
    reports.write(result, None, report)
    if ending.left_behind:
        terminal.notice(f"{argv[0]}: {wording.leftovers(ending.left_behind)}")
    summary = [] if quiet else _summary(result)
    for line in summary + _warnings(result):
        terminal.notice(line)
    return status_of_command(ending.outcome, ending.exit_code, ending.signal, signals.received)


def _become(argv: tuple[str, ...]) -> None:
    """A recipe of a build has called `yurt build`, and its steps belong to that outer build."""
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores them.
        signal.signal(number, signal.SIG_DFL)
    os.execvp(argv[0], argv)


class _Remarks(Observer):
    _has_waited = False

    def notice(self, message: str) -> None:
        terminal.notice(message)

    def held_up(self, state: JobState, reason: Reason) -> None:
        if reason.kind is Why.ROOM_HELD_BY_OTHERS and not self._has_waited:
            self._has_waited = True
            self.notice(f"{state.name} {reason}")


def _summary(result: RunResult) -> list[str]:
    """What the steps did, and what the user could do better."""
    if not (build := result.build) or not result.jobs:
        return []
    again = [job.name for job in result.jobs if len(job.attempts) > 1]
    took = format_duration(result.seconds)
    count = len(result.jobs) + build.unmanaged
    lines = [f"{counted(count, 'step')} in {took}, {len(again) or 'none'} run again"]
    if again:
        lines[0] += f": {first_few(again)}"
    if interrupted := sum(job.status is Status.CANCELLED for job in result.jobs):
        lines[0] += f"; {interrupted} interrupted"
    memory = f"peak {format_size(build.peak_bytes)} of {format_size(build.capacity_bytes)}"
    if (largest := max(result.jobs, key=lambda job: job.peak_bytes)).peak_bytes:
        memory += f"; largest step {format_size(largest.peak_bytes)}: {largest.name}"
    lines += [memory, *wording.cost_of_shortage(result.jobs, "step")]
    if build.held_to_one_core:
        lines.append("steps ran one at a time, since this job has one core; give it 'cpu: all'")
    if build.higher_j_would_help:
        lines.append(
            "a higher -j would have helped: a core and memory stood free, with no more than "
            f"{counted(build.most_at_once, 'step')} to choose from"
        )
    return lines


def _warnings(result: RunResult) -> list[str]:
    """What is said even with --quiet. A build tool may have hidden a step's own message."""
    killed = [job for job in result.jobs if _failed_for_memory(job)]
    lines = [f"{job.name} {job.reason}" for job in killed]
    if result.status is Status.FAILED and result.build and result.build.exit_code == 0:
        lines.append("the command exited with 0 all the same, so its outputs may be incomplete")
    if any(job.reason_kind is Why.CAPACITY for job in killed):
        lines.append(
            "if that fits the capacity by itself, build again, now that yurt knows it, or lower "
            "-j; if not, raise --capacity-memory, or split the step"
        )
    for job in result.jobs:
        if job.attempts and (left := job.attempts[-1].left_behind):
            lines.append(f"{job.name}: {wording.leftovers(left)}")
    return lines + (result.build.remarks if result.build else [])


def _failed_for_memory(job: JobResult) -> bool:
    outcome = job.attempts[-1].outcome if job.attempts else None
    return job.status is Status.FAILED and outcome in (Outcome.OOM, Outcome.EVICTED)

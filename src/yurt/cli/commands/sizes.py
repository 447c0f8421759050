from collections.abc import Container
from contextlib import nullcontext
from pathlib import Path

import click

from yurt.base.errors import InputError, suggest
from yurt.base.faults import place
from yurt.base.units import GIB, counted, format_size, spell_size
from yurt.cli import options, terminal
from yurt.config.bare import bare_project
from yurt.config.load import load
from yurt.config.locate import current_folder, nearest_file
from yurt.config.project import Project
from yurt.policy.sizing import jobs as sizing
from yurt.sizing import saved_sizes
from yurt.sizing.advice import Advice, advise, advise_unlisted, sizes_to_save
from yurt.sizing.learning import Learning
from yurt.sizing.rewrite import write_sizes
from yurt.sizing.traces.trace import read_trace
from yurt.store.store import Store

MOST_STEPS = 30
_BARS = "▁▂▃▄▅▆▇█"


@click.group("sizes", invoke_without_command=True)
@options.file
@options.var
@options.as_json
@click.option("--write", is_flag=True, help="Put the advised memory into the file.")
@click.option("--save", is_flag=True, help="Write the learned sizes to yurt.sizes, to commit.")
@click.option("--forget", metavar="JOB", multiple=True, help="Clear what was learned of a job.")
@click.pass_context
def command(
    context: click.Context,
    file: str | None,
    overrides: tuple[tuple[str, str], ...],
    as_json: bool,
    write: bool,
    save: bool,
    forget: tuple[str, ...],
) -> None:
    """Show declared, used and advised sizes.

    \b
    Examples:
      yurt sizes
      yurt sizes --write
      yurt sizes --save
      yurt sizes --forget build
    """
    if context.invoked_subcommand:
        return
    if file or write or nearest_file():
        project = load(file, vars=dict(overrides))
    else:
        project = bare_project(None)
    say = terminal.tell if as_json else terminal.say
    with Store() as store:
        learning = Learning(store.sizes, project.name)
        built = store.runs.projects_built_in({project.workspace, current_folder()})
        named_builds = [Learning(store.sizes, name) for name in sorted(built - {project.name})]
        saved = saved_sizes.read_saved(project.workspace, terminal.notice) if save else {}
        with store.transaction() if forget else nullcontext():
            for name in forget:
                _forget(name, project, [learning, *named_builds], saved)
        advice = advise(project, learning)
        advice += [each for other in named_builds for each in advise_unlisted(other)]
        if save:
            say(_save(project, saved, advice, has_forgotten=bool(forget)))
        if write:
            for line in _write(project, advice):
                say(line)
            written = load(file, vars=dict(overrides))
            with store.transaction():
                learning.carry_over(project, written)
            for line in [*_reasons(advice), *_lowered_caps(project, written)]:
                terminal.notice(line)
    for name in forget:
        say(f"forgot {name}")
    if as_json:
        hours = sum(each.saved_gib_hours for each in advice)
        terminal.print_json({"project": project.name, "jobs": advice, "saved_gib_hours": hours})
    elif not (write or save or forget):
        _print_table(advice, project.with_services())


def _forget(name: str, project: Project, learned: list[Learning], saved: dict[str, int]) -> None:
    lines = [each for each in saved if each == name or each.startswith(f"{name}[")]
    for each in lines:
        del saved[each]
    if not (sum(each.forget(name) for each in learned) or lines or name in project.members):
        known = [*project.members, *saved, *(name for each in learned for name in each.names())]
        raise InputError(f"unknown job '{name}'; {suggest(name, known)}")


def _save(
    project: Project, saved: dict[str, int], advice: list[Advice], *, has_forgotten: bool
) -> str:
    file = place(project.workspace / saved_sizes.FILE_NAME)
    if not (sizes := saved_sizes.updated(saved, sizes_to_save(advice))) and not has_forgotten:
        raise InputError(f"nothing has been learned in {project.workspace}; run or build first")
    if not saved_sizes.write_saved(project.workspace, sizes):
        return f"{file} is up to date"
    changed = sum(size != saved.get(name) for name, size in sizes.items())
    return f"wrote {file}: {counted(len(sizes), 'size')}, {changed} new or changed"


def _write(project: Project, advice: list[Advice]) -> list[str]:
    rewrite = write_sizes(
        project, {each.name: each.advised_bytes for each in advice if each.advised_bytes}
    )
    lines = []
    for change in rewrite.changes:
        jobs = _listed(change.jobs)
        lines.append(
            f"{place(project.file or '', change.line)}: {change.old} -> {change.new} ({jobs})"
        )
    return [*lines, *rewrite.left_alone] or [
        "nothing to change; only declared sizes of jobs that have run are written"
    ]


def _reasons(advice: list[Advice]) -> list[str]:
    by_reason: dict[str, list[str]] = {}
    for each in advice:
        if each.reason:
            by_reason.setdefault(each.reason, []).append(each.name)
    return [f"{_listed(jobs)}: no less is advised, as {why}" for why, jobs in by_reason.items()]


def _lowered_caps(before: Project, after: Project) -> list[str]:
    """For jobs that could no longer grow to their old size where nothing has been learned."""
    by_size: dict[int, list[str]] = {}
    for name, job in before.jobs.items():
        old, new = job.worker.declared, after.jobs.get(name, job).worker
        if old and new.memory_cap(new.cpu, old) < old:
            by_size.setdefault(old, []).append(name)
    return [
        f"{_listed(jobs)}: can still grow to the old size here; for other machines, add "
        f"memory_max: {spell_size(size)}, since the default is 4 times memory"
        for size, jobs in by_size.items()
    ]


def _listed(jobs: list[str]) -> str:
    return ", ".join(jobs) if len(jobs) <= 4 else counted(len(jobs), "job")


def _print_table(advice: list[Advice], in_file: Container[str]) -> None:
    def size(value: int | None) -> str:
        return "-" if value is None else format_size(value)

    def cores(value: float | None) -> str:
        return "-" if value is None else f"{value:g}"

    rows = [["JOB", "RUNS", "MEMORY", "USED", "ADVISED", "CPU", "USED", "ADVISED", "RECENT PEAKS"]]
    steps = sorted(
        (each for each in advice if each.step), key=lambda each: -(each.advised_bytes or 0)
    )
    for each in [*(each for each in advice if not each.step), *steps[:MOST_STEPS]]:
        top = max(each.recent_peaks, default=1)
        rows.append(
            [
                each.name,
                str(each.runs),
                size(each.declared_bytes) if each.declared_bytes else "auto",
                f"over {size(each.too_small_bytes)}"
                if each.too_small_bytes
                else size(each.used_bytes),
                size(each.advised_bytes),
                *map(cores, (each.declared_cpu, each.used_cpu, each.advised_cpu)),
                "".join(_BARS[round(peak / top * (len(_BARS) - 1))] for peak in each.recent_peaks),
            ]
        )
    if not any(each.advised_bytes for each in advice):
        terminal.say("nothing has been learned yet; run the jobs first")
        return
    terminal.say("\n".join([terminal.columns(rows), *_reasons(advice)]))
    if steps[MOST_STEPS:]:
        terminal.say(f"and {counted(len(steps) - MOST_STEPS, 'smaller step')}; --json has them all")
    if saved := sum(each.saved_gib_hours for each in advice):
        amount = f"{saved:.2f}" if saved >= 0.01 else "under 0.01"
        terminal.say(f"the advised sizes would have saved {amount} GiB-hours in recent runs")
    if any(
        each.declared_bytes and each.advised_bytes not in (None, each.declared_bytes)
        for each in advice
        if each.name in in_file
    ):
        terminal.say("apply them with: yurt sizes --write")


@command.command("replay")
@click.argument("trace", type=click.Path(path_type=Path))
@options.as_json
@click.pass_context
def replay(context: click.Context, trace: Path, as_json: bool) -> None:
    """Score the sizing policy on recorded runs.

    TRACE is CSV, in the order in which the jobs ran, with the columns
    job,input_bytes,requested_bytes,peak_bytes,seconds; or Nextflow's trace.txt.

    \b
    Examples:
      yurt sizes replay trace.csv
      yurt sizes replay trace.txt
    """
    rows = read_trace(trace, terminal.notice)
    attempts = list(sizing.replay(rows))
    wasted = as_requested = 0.0
    for row, sizes in zip(rows, attempts, strict=True):
        hours = (row.seconds or 0) / 3600
        wasted += (sum(sizes) - row.peak_bytes) / GIB * hours
        as_requested += (
            max(0, (row.requested_bytes or sizing.TRACE_GUESS) - row.peak_bytes) / GIB * hours
        )
    ran_out = sum(len(sizes) > 1 for sizes in attempts)
    unrequested = sum(not row.requested_bytes for row in rows)
    if unrequested:
        terminal.notice(
            f"no request for {unrequested} of {counted(len(rows), 'task')}, so "
            f"{format_size(sizing.TRACE_GUESS)} stands in; "
            "give requested_bytes, or memory in Nextflow's trace.fields"
        )
    if untimed := sum(row.seconds is None for row in rows):
        terminal.notice(f"no time for {counted(untimed, 'task')}, whose waste is not counted")
    if as_json or (context.parent and context.parent.params["as_json"]):
        terminal.print_json(
            {
                "tasks": len(rows),
                "out_of_memory": ran_out,
                "wasted_gib_hours": wasted,
                "requested_wasted_gib_hours": as_requested,
                "tasks_without_request": unrequested,
                "attempts": attempts,
            }
        )
        return
    terminal.say(
        f"{counted(len(rows), 'task')} of {counted(len({row.job for row in rows}), 'job')}"
    )
    terminal.say(f"out of memory: {ran_out} ({ran_out / max(1, len(rows)):.1%})")
    against = f", against {as_requested:.1f} as requested"
    if unrequested == len(rows):
        against = "; the trace has no requests to compare with"
    elif unrequested:
        against += f" or, for {counted(unrequested, 'task')}, guessed"
    terminal.say(f"wasted: {wasted:.1f} GiB-hours{against}")

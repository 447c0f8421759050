import click

from yurt.base.units import format_duration
from yurt.cli import options, terminal
from yurt.model.states import Status
from yurt.runs.choosing import workspaces_of
from yurt.store.store import Store


@click.command("runs")
@options.file
@click.option("--all", "everywhere", is_flag=True, help="List the runs of every workspace.")
@click.option(
    "-n",
    "--limit",
    type=click.IntRange(1, 10**9),
    default=20,
    help="How many runs to list. Default: 20.",
)
@options.as_json
def command(file: str | None, everywhere: bool, limit: int, as_json: bool) -> None:
    """List this workspace's runs, the newest first.

    \b
    Examples:
      yurt runs
      yurt runs --all -n 100 --json
    """
    with Store() as store:
        runs = store.runs.recent(None if everywhere else workspaces_of(file), limit)
        counts = [store.runs.status_counts(int(run.run)) for run in runs]
    if as_json:
        fields = ("run", "status", "project", "workspace", "file", "engine", "started", "ended")
        terminal.print_json(
            [
                {name: getattr(run, name) for name in fields} | {"counts": count}
                for run, count in zip(runs, counts, strict=True)
            ]
        )
        return
    rows = [["RUN", "STATUS", "STARTED", "TOOK", "JOBS", "WORKSPACE" if everywhere else ""]]
    for run, count in zip(runs, counts, strict=True):
        took = format_duration((run.ended - run.started).total_seconds()) if run.ended else "-"
        jobs = f"{count.get(Status.SUCCEEDED, 0)} of {sum(count.values())} succeeded"
        rows.append(
            [
                run.run,
                terminal.tinted(run.status, run.status),
                run.started.astimezone().strftime("%Y-%m-%d %H:%M:%S"),
                took,
                jobs
                + (f" ({run.kind})" if run.file is None else "")
                + (", then yurt died" if run.killed else ""),
                run.workspace if everywhere else "",
            ]
        )
    terminal.say(terminal.columns(rows) if runs else "no runs yet")

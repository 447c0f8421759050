import asyncio

import click

from yurt.base.printing import first_few
from yurt.cli import options, terminal
from yurt.model.results import RunResult
from yurt.runs.choosing import chosen_run
from yurt.runs.housekeeping import cancel
from yurt.runs.queue.following import cancel_jobs
from yurt.store.run_query import RunQuery
from yurt.store.store import Store


@click.command("cancel")
@click.argument("runs", nargs=-1, metavar="[RUN]...")
@click.option("--job", "jobs", metavar="NAME", multiple=True, help="Only this job or matrix.")
@options.file
def command(runs: tuple[str, ...], jobs: tuple[str, ...], file: str | None) -> None:
    """Stop a run, and wait until nothing of it is left.

    RUN defaults to this workspace's latest that has not ended. With --job the run goes on, less
    that job and those that need it.

    \b
    Examples:
      yurt cancel
      yurt cancel 1
      yurt cancel 1 --job slow
    """
    with Store() as store:
        chosen = [
            chosen_run(store, run, file, RunQuery(unfinished=True)) for run in runs or ["last"]
        ]
        if not jobs:  # Or the next would start in the room that the first has left.
            with store.transaction():
                for run in chosen[1:]:
                    if not run.ended:
                        store.runs.request_cancel(int(run.run))
        for run in chosen:
            terminal.say(_cancel(store, run, jobs))


def _cancel(store: Store, run: RunResult, jobs: tuple[str, ...]) -> str:
    if run.ended:
        return f"run {run.run} has already ended: {run.status}"
    if jobs:
        cancelled = cancel_jobs(store, run, jobs)
        what = f"cancelled {first_few(cancelled)}" if cancelled else "that has already ended"
        return f"run {run.run}: {what}"
    asyncio.run(cancel(store, int(run.run), terminal.notice))
    return f"run {run.run} {store.runs.header(run.run).status}"

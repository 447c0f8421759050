import asyncio

import click

from yurt.base.printing import first_few
from yurt.cli import options, terminal
from yurt.runs.choosing import chosen_run
from yurt.runs.housekeeping import cancel
from yurt.runs.queue.following import cancel_jobs
from yurt.store.run_query import RunQuery
from yurt.store.store import Store


@click.command("cancel")
@click.argument("run", required=False)
@click.option("--job", "jobs", metavar="NAME", multiple=True, help="Only this job or matrix.")
@options.file
def command(run: str | None, jobs: tuple[str, ...], file: str | None) -> None:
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
        chosen = chosen_run(store, run, file, RunQuery(unfinished=True))
        if chosen.ended:
            terminal.say(f"run {chosen.run} has already ended: {chosen.status}")
            return
        if jobs:
            cancelled = cancel_jobs(store, chosen, jobs)
            what = f"cancelled {first_few(cancelled)}" if cancelled else "that has already ended"
            terminal.say(f"run {chosen.run}: {what}")
            return
        asyncio.run(cancel(store, int(chosen.run), terminal.notice))
        terminal.say(f"run {chosen.run} {store.runs.header(chosen.run).status}")

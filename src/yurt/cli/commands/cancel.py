import asyncio

import click

from yurt.cli import options, terminal
from yurt.runs.choosing import chosen_run
from yurt.runs.housekeeping import cancel
from yurt.store.run_query import RunQuery
from yurt.store.store import Store


@click.command("cancel")
@click.argument("run", required=False)
@options.file
def command(run: str | None, file: str | None) -> None:
    """Stop a run, and wait until nothing of it is left.

    RUN defaults to this workspace's latest that has not ended.

    \b
    Examples:
      yurt cancel
      yurt cancel 1
    """
    with Store() as store:
        chosen = chosen_run(store, run, file, RunQuery(unfinished=True))
        if chosen.ended:
            terminal.say(f"run {chosen.run} has already ended: {chosen.status}")
            return
        asyncio.run(cancel(store, int(chosen.run), terminal.notice))
        terminal.say(f"run {chosen.run} {store.runs.header(chosen.run).status}")

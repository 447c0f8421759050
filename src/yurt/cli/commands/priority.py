import click

from yurt.cli import queue_flags, terminal
from yurt.runs.choosing import chosen_run
from yurt.runs.queue.following import set_priority
from yurt.store.store import Store


@click.command("priority", context_settings={"ignore_unknown_options": True})
@click.argument("run")
@click.argument("priority", type=queue_flags.PRIORITY, metavar="N")
def command(run: str, priority: int) -> None:
    """Give a run that waits or runs another priority. Higher goes first, and the default is 0.

    Jobs that are running go on.

    \b
    Examples:
      yurt priority 1 10
      yurt priority 1 -5
    """
    with Store() as store:
        set_priority(store, chosen := chosen_run(store, run, None), priority)
    terminal.say(f"run {chosen.run} has the priority {priority}")

import asyncio
from typing import Any

import click

from yurt.cli import one_command, options, queue_flags, terminal
from yurt.runs.queue.submitting import submit_command
from yurt.store.store import Store


@click.command("submit", context_settings={"allow_interspersed_args": False})
@one_command.flags
@queue_flags.of_any_run
@queue_flags.of_detached_run
@options.engine_flags
def command(**flags: Any) -> None:
    """Queue one command, print its run's id, and return.

    It runs in this folder with these variables, also after you log out, and its output is stored.
    Follow it with `yurt attach`, `yurt wait` or `yurt top`.

    \b
    Examples:
      yurt submit --name report --memory 2GB -- make report
      yurt submit --priority 5 --notify 'tee ended.json' -- make urgent
    """
    terms = queue_flags.take_terms(flags)
    request = one_command.request_from(**flags)
    with Store() as store:
        terminal.say(str(asyncio.run(submit_command(store, request, terms, terminal.notice))))

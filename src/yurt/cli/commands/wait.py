import click

from yurt.cli import endings, options, terminal
from yurt.runs.choosing import chosen_run, workspaces_of
from yurt.runs.queue.following import to_wait_for, until_over
from yurt.store.store import Store


@click.command("wait")
@click.argument("runs", nargs=-1, metavar="[RUN]...")
@options.file
@options.as_json
def command(runs: tuple[str, ...], file: str | None, as_json: bool) -> int:
    """Wait for runs to end, and exit as `yurt run` would.

    The default is all of this workspace's runs that are under way, and the detached ones in or
    below it that you have not yet waited for. Ctrl-C ends only the waiting.

    \b
    Examples:
      yurt wait
      yurt wait 1 --json
    """
    results = []
    with Store() as store:
        named = [int(chosen_run(store, run, file).run) for run in runs]
        numbers = list(dict.fromkeys(named)) or to_wait_for(store, workspaces_of(file))
        for number in numbers:
            store.runs.pins.add(number)
        for number in numbers:
            for _ in until_over(store, number):
                pass
            results.append(result := store.runs.result(number))
            endings.tell_of(store, result, terminal.tell if as_json else terminal.say)
        endings.note_reported(store, numbers)
    if as_json:
        terminal.print_json({"runs": results})
    elif not results:
        terminal.notice("there is nothing to wait for here; 'yurt top' shows all folders")
    return endings.status_of(results)

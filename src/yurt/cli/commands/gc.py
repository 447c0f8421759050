import click

from yurt.cli import options, terminal
from yurt.runs.housekeeping import collectable, remove
from yurt.spec.units import counted, format_size
from yurt.store.store import Store


@click.command("gc")
@click.option(
    "--keep",
    type=click.IntRange(0),
    default=20,
    help="Newest runs to keep for each workspace. Default: 20.",
)
@click.option(
    "--older-than",
    type=options.DURATION,
    default="0s",
    help="Remove only runs older than this, such as 30d.",
)
@click.option("--dry-run", is_flag=True, help="Only count them.")
def command(keep: int, older_than: float, dry_run: bool) -> None:
    """Remove old runs and their logs.

    Learned sizes stay, and so does every run that is running or can be resumed.

    \b
    Examples:
      yurt gc --dry-run
      yurt gc --keep 5 --older-than 30d
    """
    with Store() as store:
        runs = collectable(store, keep=keep, older_than=older_than)
        if dry_run:
            terminal.say(f"would remove {counted(len(runs), 'run')}")
        else:
            freed = remove(store, runs)
            terminal.say(f"removed {counted(len(runs), 'run')} and {format_size(freed)} of logs")

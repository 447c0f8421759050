import click

from yurt.cli import options, terminal
from yurt.runs.housekeeping import collect
from yurt.store.tally import parse_limit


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
@click.option(
    "--cache-size",
    type=options.Parsed("size", parse_limit),
    default="5GB",
    envvar="YURT_CACHE_SIZE",
    help="The most that the cache keeps, or 0. Default: 5GB.",
)
@click.option("--dry-run", is_flag=True, help="Count what would be removed, and remove nothing.")
def command(keep: int, older_than: float, cache_size: int, dry_run: bool) -> None:
    """Remove old runs, their logs, and the cache entries that were used longest ago.

    Learned sizes stay, and so does every run that is running or can be resumed.

    \b
    Examples:
      yurt gc --dry-run
      yurt gc --keep 5 --older-than 30d
    """
    collect(terminal.say, keep=keep, older_than=older_than, cache_size=cache_size, dry_run=dry_run)

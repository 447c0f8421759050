from datetime import datetime

import click

from yurt.cli import options, terminal
from yurt.cli.client import with_client
from yurt.scaling.groups.sherpa_client import SherpaClient
from yurt.store.logs import harmless


def _parse_meta(text: str) -> dict[str, str]:
    pairs = [part.partition("=") for part in text.split(":")]
    if not all(key and equals for key, equals, _ in pairs):
        raise ValueError(f"'{text}' is not like key=value:other=value")
    return {key: value for key, _, value in pairs}


@click.group("scale")
def command() -> None:
    """Scale Nomad's job groups by hand, as Sherpa's command does.

    For a pool, see 'yurt pool scale'.

    \b
    Examples:
      yurt scale out shop --group-name web --count 2
      yurt scale status --latest
    """


def _add(direction: str, summary: str) -> None:
    @command.command(direction, help=summary)
    @click.argument("job")
    @click.option("--group-name", "group", required=True, metavar="GROUP")
    @click.option(
        "--count",
        type=click.IntRange(0),
        default=0,
        help="By how many. Default: the policy's step.",
    )
    @click.option(
        "--meta", type=options.Parsed("K=V:K=V", _parse_meta), help="Stored with the event."
    )
    @with_client
    def scale(
        client: SherpaClient, job: str, group: str, count: int, meta: dict[str, str] | None
    ) -> None:
        reply = client.scale(direction, job, group, count, meta)
        terminal.say(terminal.columns([["ID", reply["ID"]], ["EvalID", reply["EvaluationID"]]]))


_add("in", "Lower a group's count.")
_add("out", "Raise a group's count.")


@command.command()
@click.argument("event", required=False, metavar="[ID]")
@click.option("--latest", is_flag=True, help="Only each group's latest.")
@options.as_json
@with_client
def status(client: SherpaClient, event: str | None, latest: bool, as_json: bool) -> None:
    """List scaling events, or show one."""
    found = client.events(event, latest=latest)
    if as_json:
        terminal.print_json(found)
        return
    events = [pair for groups in ([found] if event else found.values()) for pair in groups.items()]
    rows = [
        [
            scaling["ID"],
            harmless(group),
            f"{scaling['Details']['Direction']} by {scaling['Details']['Count']}",
            scaling["Status"],
            scaling["Source"],
            f"{datetime.fromtimestamp(scaling['Time'] / 1e9):%Y-%m-%d %H:%M:%S}",
            harmless(" ".join(map("=".join, (scaling["Meta"] or {}).items()))),
        ]
        for group, scaling in sorted(events, key=lambda pair: -pair[1]["Time"])
    ]
    heads = ["ID", "Job:Group", "Change", "Status", "Source", "Time", "Meta"]
    terminal.say(terminal.columns([heads, *rows]) if rows else "no events")

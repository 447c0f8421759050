import re
from typing import Any

import click

from yurt.cli import options, terminal
from yurt.cli.client import with_client
from yurt.scaling.groups.sherpa_client import SherpaClient
from yurt.store.logs import harmless


@click.group("system")
def command() -> None:
    """Ask a server about itself, as Sherpa's command does.

    \b
    Examples:
      yurt system health
      yurt system leader --json
    """


def _add(name: str, summary: str) -> None:
    @command.command(name, help=summary)
    @options.as_json
    @with_client
    def show(client: SherpaClient, as_json: bool) -> None:
        found = client.system(name)
        if as_json:
            terminal.print_json(found)
            return
        rows = _metrics(found) if name == "metrics" else _fields(found)
        terminal.say(terminal.columns([list(map(harmless, row)) for row in rows]))


def _fields(found: dict[str, object]) -> list[list[str]]:
    return [
        [
            re.sub(r"(?<=[a-zA])(?=[A-Z][a-z])", " ", key),
            str(value).lower() if isinstance(value, bool) else str(value),
        ]
        for key, value in found.items()
    ]


def _metrics(found: dict[str, Any]) -> list[list[str]]:
    rows = [["Name", "Type", "Value", "Labels"]]
    for kind, key in (("Gauge", "Value"), ("Counter", "Sum"), ("Sample", "Mean")):
        for metric in found.get(f"{kind}s") or ():
            labels = " ".join(map("=".join, (metric.get("Labels") or {}).items()))
            rows.append([metric["Name"], kind, f"{metric[key]:.12g}", labels])
    return rows


_add("health", "Whether it answers.")
_add("info", "How it is set up.")
_add("leader", "Which server leads.")
_add("metrics", "Its metrics.")

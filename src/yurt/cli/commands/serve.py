import asyncio
from pathlib import Path
from typing import Any

import click

from yurt.cli import options, terminal
from yurt.server.serve import ServerOptions, parse_listen, serve
from yurt.spec.load import load
from yurt.spec.locate import nearest_file
from yurt.spec.model import Project
from yurt.store.store import Store


@click.command("serve")
@click.option(
    "--listen",
    type=options.Parsed("HOST:PORT", parse_listen),
    default="127.0.0.1:8000",
    help="Default: 127.0.0.1:8000.",
)
@options.file
@options.var
@options.consul
@options.engine_flags
def command(
    listen: tuple[str, int],
    file: str | None,
    overrides: tuple[tuple[str, str], ...],
    consul: str | None,
    **engine: Any,
) -> None:
    """Keep the file's pools running.

    Follows edits to the file. Stopping it stops no member.
    """
    chosen = options.engine_options(**engine)
    if file or nearest_file() or chosen.engine == "local":
        project = load(file, vars=dict(overrides))
    else:
        project = Project(name="", workspace=Path.cwd())
    with Store() as store:
        asyncio.run(
            serve(
                store,
                project,
                ServerOptions(listen=listen, engine=chosen, consul=consul),
                terminal.log,
            )
        )

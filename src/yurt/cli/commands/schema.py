import click

from yurt.cli import terminal
from yurt.config.load import json_schema


@click.command("schema")
def command() -> None:
    """Print the JSON Schema of yurt.yaml.

    \b
    For an editor, save it beside the file, and begin the file with:
      # yaml-language-server: $schema=yurt.schema.json

    \b
    Examples:
      yurt schema > yurt.schema.json
    """
    terminal.print_json(json_schema())

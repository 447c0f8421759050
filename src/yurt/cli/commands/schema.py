import click

from yurt.cli import terminal
from yurt.spec.load import json_schema


@click.command("schema")
def command() -> None:
    """Print the JSON Schema of yurt.yaml."""
    terminal.print_json(json_schema())

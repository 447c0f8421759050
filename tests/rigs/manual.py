"""What the docs and `--help` tell people to type."""

import re
import textwrap
from importlib import import_module


def blocks(page, language):
    found = re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL)
    return [textwrap.dedent(block) for block in found]


def commands_in_help(name):
    """Of a command, and of those below it."""
    command = import_module(f"yurt.cli.commands.{name}").command
    helps = [each.help for each in (command, *getattr(command, "commands", {}).values())]
    lines = [line for text in helps for line in text.partition("Examples:")[2].splitlines()]
    return [line.strip() for line in lines if line.strip()]

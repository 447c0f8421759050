"""`--debug`: each decision and each call to the system, on stderr."""

import logging
import os
import re

import click

_SECRET_NAME = "TOKEN|SECRET|PASSWORD|PASSWD|AUTH$|_KEY$|CREDENTIAL"
_logger = logging.getLogger("yurt")


class _Formatter(logging.Formatter):
    """Masks a secret that comes back inside a server's own message. yurt itself logs none."""

    def format(self, record: logging.LogRecord) -> str:
        text = super().format(record)
        for name, value in os.environ.items():
            if len(value) >= 6 and re.search(_SECRET_NAME, name.upper()):
                text = text.replace(value, "***")
        return text


def is_on() -> bool:
    return _logger.level == logging.DEBUG


def turn_on() -> None:
    if not is_on():
        handler = logging.StreamHandler()
        layout = "%(asctime)s.%(msecs)03d yurt[%(process)d] %(name)s: %(message)s"
        handler.setFormatter(_Formatter(layout, "%H:%M:%S"))
        _logger.addHandler(handler)
        _logger.setLevel(logging.DEBUG)


def add_flag(command: click.Command) -> None:
    """Give --debug to the command and all below it, so that the flag may stand anywhere."""
    if not any(param.name == "debug" for param in command.params):
        flag = click.Option(
            ["--debug"],
            is_flag=True,
            expose_value=False,
            callback=lambda _context, _option, value: turn_on() if value else None,
            help="Log each decision and system call. Default: $YURT_DEBUG.",
        )
        command.params.append(flag)
    if isinstance(command, click.Group):
        for subcommand in command.commands.values():
            add_flag(subcommand)

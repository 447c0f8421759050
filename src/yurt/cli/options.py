"""Flags that several commands share."""

import os
from collections.abc import Callable
from typing import Any, TypeVar

import click

from yurt.base import units
from yurt.base.errors import InputError
from yurt.config.worker_values import parse_image
from yurt.model.engines import ENGINES
from yurt.model.starting import EngineOptions

F = TypeVar("F", bound=Callable[..., Any])


class Parsed(click.ParamType[Any]):
    """A value with the same spelling, and the same errors, as in the file."""

    def __init__(self, name: str, parse: Callable[[str], Any]) -> None:
        self.name = name
        self._parse = parse

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        try:
            return self._parse(value) if isinstance(value, str) else value
        except ValueError as error:
            self.fail(str(error), param, ctx)


def _parse_var(text: str) -> tuple[str, str]:
    name, equals, value = text.partition("=")
    if not equals or not name:
        raise ValueError(f"'{text}' is not NAME=VALUE")
    return name, value.encode(errors="strict").decode()


MEMORY = Parsed("size", units.parse_memory)
CORES = Parsed("cores", units.parse_cpu)
IMAGE = Parsed("image", parse_image)
DURATION = Parsed("duration", units.parse_duration)

file = click.option(
    "-f", "--file", metavar="FILE", help="Default: the nearest yurt.yaml, here or above."
)
var = click.option(
    "--var",
    "overrides",
    type=Parsed("K=V", _parse_var),
    multiple=True,
    callback=lambda _context, _option, pairs: dict(pairs),
    help="Override one of the file's vars.",
)
as_json = click.option("--json", "as_json", is_flag=True, help="Print one JSON value on stdout.")
consul = click.option(
    "--consul",
    metavar="ADDRESS",
    envvar="CONSUL_HTTP_ADDR",
    help="Register members in this Consul.",
)
ENGINE_FLAGS = EngineOptions.__struct_fields__


def completing(kind: str) -> Callable[[click.Context, click.Parameter, str], list[str]]:
    """Complete the names in one of the Project's tables."""

    def complete(context: click.Context, _: click.Parameter, begun: str) -> list[str]:
        from yurt.config.load import load

        try:
            names = getattr(load(context.params.get("file")), kind)
        except InputError:
            return []
        return [name for name in names if name.startswith(begun)]

    return complete


def together(*flags: Callable[[Any], Any]) -> Callable[[F], F]:
    """One decorator that adds several flags, in their order."""

    def add(command: F) -> F:
        for flag in reversed(flags):
            command = flag(command)
        return command

    return add


capacity_flags = together(
    click.option(
        "--capacity-cpu",
        type=CORES,
        envvar="YURT_CAPACITY_CPU",
        help="Cores that the local engine hands out.",
    ),
    click.option(
        "--capacity-memory",
        type=MEMORY,
        envvar="YURT_CAPACITY_MEMORY",
        help="Memory that the local engine hands out.",
    ),
)
engine_name = click.option(
    "--engine", type=click.Choice(tuple(ENGINES)), help="Default: $YURT_ENGINE, or local."
)
#: The flags that `engine_options` takes.
engine_flags = together(
    engine_name,
    capacity_flags,
    click.option(
        "--require-cgroups",
        is_flag=True,
        help="Fail if the kernel cannot enforce limits, rather than sample.",
    ),
    click.option(
        "--runtime",
        type=click.Choice(["podman", "docker"]),
        envvar="YURT_RUNTIME",
        help="What runs images on this machine. Default: whichever works.",
    ),
    click.option(
        "--grace",
        type=DURATION,
        default="5s",
        envvar="YURT_GRACE",
        help="How long a job has between TERM and KILL. Default: 5s.",
    ),
)


def engine_options(engine: str | None, default: str | None = None, **flags: Any) -> EngineOptions:
    before_command = click.get_current_context().find_root().params.get("engine")
    name = engine or before_command or default or os.environ.get("YURT_ENGINE") or "local"
    return EngineOptions(engine=name, **flags)

"""A Jenkins label that asks for a worker: yurt,image=js:14,memory=4GB.

Such a label is one atom of Jenkins' label grammar. What an atom cannot hold is written with %XX.
A matrix axis cannot hold a comma, so a label may have + in place of each.
"""

import re
from fnmatch import fnmatchcase
from typing import Any
from urllib.parse import unquote

from msgspec import Struct

from yurt.base import units
from yurt.base.errors import suggest
from yurt.config.worker_values import parse_image
from yurt.model.agents import Jenkins
from yurt.model.constraints import Constraint, parse_constraint

PREFIX = "yurt"
LONGEST = 2000
_PARSERS: dict[str, Any] = {
    "worker": str,
    "image": parse_image,
    "memory": units.parse_memory,
    "memory_max": units.parse_memory,
    "cpu": units.parse_cpu,
    "one_per_node": units.parse_flag,
    "id": str,
}
_OTHER_KEYS = ("constraint", "service", "var.NAME")


class Request(Struct, frozen=True, kw_only=True):
    worker: str | None = None
    image: str | None = None
    memory: int | None = None
    memory_max: int | None = None
    cpu: float | None = None
    one_per_node: bool = False
    constraints: tuple[Constraint, ...] = ()
    vars: dict[str, str] = {}
    services: tuple[str, ...] = ()


def is_ours(label: str) -> bool:
    return re.match(rf"{PREFIX}($|[,+&| ])", label) is not None


def without_id(label: str) -> str:
    """The label as it is for every build that asks for the same."""
    return _separator(label).join(part for part in _parts(label) if not part.startswith("id="))


def _separator(label: str) -> str:
    return "+" if label.startswith(f"{PREFIX}+") else ","


def _parts(label: str) -> list[str]:
    return label.split(_separator(label))


def parse_label(label: str) -> Request:
    """Raises ValueError."""
    if len(label) > LONGEST or re.search(r"""[\s&|!<>()"'\\]""", label):
        raise ValueError(
            f"a label is one word of up to {LONGEST} characters, like {PREFIX},image=js:14"
        )
    values: dict[str, Any] = {}
    constraints, services, variables = [], [], {}
    for key, equals, written in (part.partition("=") for part in _parts(label)[1:]):
        text = unquote(written)
        if not equals or not text.isprintable():
            raise ValueError(f"'{key}' needs = and a value that can be printed")
        if key in values or key in variables:
            raise ValueError(f"'{key}' is given twice")
        if key == "constraint":
            constraints.append(parse_constraint(text, check_value=False))
        elif key == "service":
            services.append(text)
        elif key.startswith("var."):
            variables[key] = text
        elif key in _PARSERS:
            values[key] = _PARSERS[key](text)
        else:
            raise ValueError(
                f"a label cannot set '{key}'; {suggest(key, [*_PARSERS, *_OTHER_KEYS])}"
            )
    values.pop("id", None)
    named = {key.removeprefix("var."): text for key, text in variables.items()}
    return Request(constraints=tuple(constraints), vars=named, services=tuple(services), **values)


def check_allowed(request: Request, jenkins: Jenkins) -> None:
    """Raises ValueError for whatever the administrator has not listed."""

    def require(what: str, value: str, patterns: tuple[str, ...]) -> None:
        if not any(fnmatchcase(value, pattern) for pattern in patterns):
            raise ValueError(
                f"{what} '{value}' is not allowed; allowed: {', '.join(patterns) or 'none'}"
            )

    if request.worker is not None and request.worker not in jenkins.workers:
        hint = suggest(request.worker, jenkins.workers)
        raise ValueError(f"the worker '{request.worker}' is not allowed; {hint}")
    for name in request.services:
        if name not in jenkins.services:
            listed = ", ".join(jenkins.services) or "none"
            raise ValueError(f"the service '{name}' is not allowed; allowed: {listed}")
    if request.image:
        require("the image", request.image, () if ".." in request.image else jenkins.images)
    for name, value in request.vars.items():
        require(f"var.{name}", value, jenkins.vars.get(name, ()))
    for constraint in request.constraints:
        require("the constraint", str(constraint), jenkins.constraints)
        # Only now, since compiling a stranger's regular expression is a risk of its own.
        parse_constraint(str(constraint))

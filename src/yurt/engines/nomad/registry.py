"""The passwords with which Nomad's docker driver pulls from a private registry."""

import copy
import os
import re
from collections.abc import Iterator
from typing import Any

from yurt.spec.model import WorkerSpec

_VARIABLE = re.compile(r"\$\{(\w+)\}")
HIDDEN = "********"


def verbatim(text: str) -> str:
    """Nomad reads a driver's strings as templates."""
    return text.replace("${", "$${").replace("%{", "%%{")


def with_passed_values(job: dict[str, Any], spec: WorkerSpec) -> dict[str, Any]:
    """Only for submitting. A ${NAME} that is not under `pass_env` is left to Nomad."""

    def value(match: re.Match[str]) -> str:
        return verbatim(os.environ.get(match[1], "")) if match[1] in spec.pass_env else match[0]

    for login in _logins(job := copy.deepcopy(job) if spec.nomad else job):
        login |= {
            key: _VARIABLE.sub(value, text) for key, text in login.items() if isinstance(text, str)
        }
    return job


def with_passwords_hidden(job: dict[str, Any]) -> dict[str, Any]:
    for login in _logins(job := copy.deepcopy(job)):
        if _is_written_out(login):
            login["password"] = HIDDEN
    return job


def unset_variable(spec: WorkerSpec) -> str | None:
    return next((x for x in _variables(spec) if x in spec.pass_env and x not in os.environ), None)


def unpassed_variable(spec: WorkerSpec) -> str | None:
    """One that the caller has, and so probably meant. A template may set others."""
    return next((x for x in _variables(spec) if x not in spec.pass_env and x in os.environ), None)


def _variables(spec: WorkerSpec) -> Iterator[str]:
    return (name for login in _logins(spec.nomad) for name in _VARIABLE.findall(str(login)))


def has_written_password(spec: WorkerSpec) -> bool:
    return any(map(_is_written_out, _logins(spec.nomad)))


def _is_written_out(login: dict[str, Any]) -> bool:
    return bool(password := login.get("password")) and not _VARIABLE.fullmatch(str(password))


def _logins(value: object, key: str = "") -> Iterator[dict[str, Any]]:
    if isinstance(value, list):
        for item in value:
            yield from _logins(item, key)
    elif isinstance(value, dict) and key == "auth":
        yield value
    elif isinstance(value, dict):
        for name, item in value.items():
            yield from _logins(item, name)

"""Secrets that Nomad itself needs: a registry's password, and an entry point's `pass_env`.

Anyone with read-job can read a job. So they go into a Nomad variable named after the job, which
Nomad lets that job's tasks read, and a template sets them in the environment of each task.
"""

import copy
import os
import re
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from typing import Any

from yurt.base.errors import YurtError
from yurt.engines.remote.protocol import PASSWORD_VARIABLE
from yurt.model.specs import WorkerSpec
from yurt.net.nomad.api import Api, NomadError

_VARIABLE = re.compile(r"\$\{(\w+)\}")
_INTERPOLATION = re.compile(r"(?<!\$)\$\{")
_JOBS = "nomad/jobs/"
#: The first task's variable for a password that the file has written out.


def verbatim(text: str) -> str:
    """Nomad reads a driver's strings as templates."""
    return text.replace("${", "$${").replace("%{", "%%{")


def without_secrets(
    job: dict[str, Any], spec: WorkerSpec, passed: Mapping[str, Collection[str]]
) -> tuple[dict[str, Any], dict[str, str]]:
    """The job, and the items of its variable. `passed` names more variables for each task.

    A ${NAME} in a login that is not under `pass_env` is left to Nomad.
    """
    if not (spec.nomad or passed):
        return job, {}
    job, secrets = copy.deepcopy(job), dict[str, str]()
    group = job["TaskGroups"][0]
    group["Tasks"] = list(map(copy.deepcopy, group["Tasks"]))  # Two tasks may share one login.
    for number, task in enumerate(group["Tasks"]):
        logins = list(_logins(task))
        names = [name for name in _VARIABLE.findall(str(logins)) if name in spec.pass_env]
        own = {name: os.environ.get(name, "") for name in (*names, *passed.get(task["Name"], ()))}
        for login in logins:
            password = str(login.get("password") or "")
            if password and not _INTERPOLATION.search(password):
                name = f"{PASSWORD_VARIABLE}_{number}" if number else PASSWORD_VARIABLE
                own[name] = password.replace("$${", "${").replace("%%{", "%{")
                login["password"] = f"${{{name}}}"
        if own:
            task["Templates"] = [*(task.get("Templates") or ()), _template(job["ID"], own)]
        secrets |= own
    return job, secrets


def _template(job_id: str, names: Collection[str]) -> dict[str, Any]:
    lines = "".join(f'{name}={{{{ (index . "{name}").Value | toJSON }}}}\n' for name in names)
    return {
        "DestPath": "secrets/yurt.env",
        "Envvars": True,
        "ChangeMode": "noop",
        "Perms": "0600",
        "EmbeddedTmpl": f'{{{{ with nomadVar "{_JOBS}{job_id}" }}}}{lines}{{{{ end }}}}',
    }


async def store_secrets(api: Api, job_id: str, secrets: Mapping[str, str]) -> None:
    """Raises YurtError."""
    try:
        await api.send("PUT", f"/v1/var/{_JOBS}{job_id}", {"Items": secrets})
    except NomadError as error:
        fix = f"the token needs write, list and destroy on the variables {_JOBS}yurt-*"
        raise YurtError(
            f"cannot keep {', '.join(secrets)} in a Nomad variable of '{api.namespace}': "
            f"{fix if error.status == 403 else error.text}"
        ) from None


async def delete_secrets(api: Api, job_id: str) -> None:
    with suppress(NomadError):  # A token that is for jobs without secrets may not ask.
        await api.send("DELETE", f"/v1/var/{_JOBS}{job_id}")


async def delete_all_secrets(api: Api, id_prefix: str, keep: Collection[str]) -> None:
    """Delete the secrets of a run or pool, also where yurt died before it submitted the job."""
    with suppress(NomadError):
        for variable in await api.get("/v1/vars", prefix=f"{_JOBS}{id_prefix}-") or ():
            if (job_id := variable["Path"].removeprefix(_JOBS)) not in keep:
                await delete_secrets(api, job_id)


def unset_variable(spec: WorkerSpec) -> str | None:
    passed = (name for name in _variables(spec) if name in spec.pass_env)
    return next((name for name in passed if name not in os.environ), None)


def unpassed_variable(spec: WorkerSpec) -> str | None:
    """A login's variable that the caller has, and so probably meant. A template may set others."""
    unpassed = (name for name in _variables(spec) if name not in spec.pass_env)
    return next((name for name in unpassed if name in os.environ), None)


def _variables(spec: WorkerSpec) -> Iterator[str]:
    return (name for login in _logins(spec.nomad) for name in _VARIABLE.findall(str(login)))


def has_written_password(spec: WorkerSpec) -> bool:
    passwords = (login.get("password") for login in _logins(spec.nomad))
    return any(password and not _VARIABLE.fullmatch(str(password)) for password in passwords)


def _logins(value: object, key: str = "") -> Iterator[dict[str, Any]]:
    if isinstance(value, list):
        for item in value:
            yield from _logins(item, key)
    elif isinstance(value, dict) and key == "auth":
        yield value
    elif isinstance(value, dict):
        for name, item in value.items():
            yield from _logins(item, name)

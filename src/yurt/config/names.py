"""The names that a user types: of a job, its matrix or a slice of that, and of variables."""

import re
from collections.abc import Container, Iterable

from yurt.base.printing import printable
from yurt.model.jobs import Job

_PAIRS = r",(?=\s*[A-Za-z_][\w-]*=)"  # A value may hold a comma too.


def variable_for(source: str, name: str) -> str:
    """The environment variable through which a script reads vars.NAME or matrix.NAME."""
    return f"{'VAR' if source == 'vars' else 'MATRIX'}_{name.upper().replace('-', '_')}"


def variables(source: str, values: dict[str, str]) -> dict[str, str]:
    return {variable_for(source, name): value for name, value in values.items()}


def members_by_name(jobs: Iterable[Job]) -> dict[str, list[Job]]:
    members: dict[str, list[Job]] = {}
    for job in jobs:
        members.setdefault(job.family, []).append(job)
        if job.name != job.family:
            members[job.name] = [job]
    return members


def job_name(known: Container[str], given: str) -> str:
    """The name of a job, given with or without the escapes that it has in messages."""
    return given if given in known else printable(given)


def family_among(families: Iterable[str], name: str) -> str | None:
    """The family that a typed name stands for, or would name a job of."""
    return next((family for family in families if f"{name}[".startswith(f"{family}[")), None)


def pairs_in(name: str) -> dict[str, str]:
    """The keys and values in a typed name like `test[py=3.13]`; none for another form."""
    inside = name.partition("[")[2]
    pairs = [pair.strip().partition("=") for pair in re.split(_PAIRS, inside[:-1])]
    is_slice = inside.endswith("]") and all(equals for _, equals, _ in pairs)
    return {key: value for key, _, value in pairs} if is_slice else {}


def named(members: dict[str, list[Job]], name: str) -> list[Job]:
    """The jobs that a typed name stands for. A slice gives only some keys of a matrix."""
    if name in members:
        return members[name]
    wanted = [(variable_for("matrix", key), value) for key, value in pairs_in(name).items()]
    family = members.get(name.partition("[")[0], []) if wanted else []
    return [
        job
        for job in family
        if all(key in job.env and printable(job.env[key]) == value for key, value in wanted)
    ]

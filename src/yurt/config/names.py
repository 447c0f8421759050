"""The names by which jobs are asked for: a job's own, its matrix's, or that of a slice."""

import re
from collections.abc import Container, Iterable

from yurt.base.printing import printable
from yurt.config.keys.commands import variable_for
from yurt.model.specs import Job

_PAIRS = r",(?=\s*[A-Za-z_][\w-]*=)"  # A value may hold a comma too.


def members_by_name(jobs: Iterable[Job]) -> dict[str, list[Job]]:
    members: dict[str, list[Job]] = {}
    for job in jobs:
        members.setdefault(job.family, []).append(job)
        if job.name != job.family:
            members[job.name] = [job]
    return members


def job_name(known: Container[str], given: str) -> str:
    """A job's name, which may be given as it is, without escapes."""
    return given if given in known else printable(given)


def family_among(families: Iterable[str], name: str) -> str | None:
    """The one of them that `name` is, or would be a job of."""
    return next((each for each in families if name == each or name.startswith(f"{each}[")), None)


def pairs_in(name: str) -> dict[str, str]:
    """The keys and values in a name like `test[py=3.13]`. Empty if it has another form."""
    inside = name.partition("[")[2]
    pairs = [each.strip().partition("=") for each in re.split(_PAIRS, inside[:-1])]
    is_slice = inside.endswith("]") and all(equals for _, equals, _ in pairs)
    return {key: value for key, _, value in pairs} if is_slice else {}


def named(members: dict[str, list[Job]], name: str) -> list[Job]:
    """The jobs that it stands for. A slice gives values for only some keys of a matrix."""
    if name in members:
        return members[name]
    wanted = [(variable_for("matrix", key), value) for key, value in pairs_in(name).items()]
    return [
        job
        for job in (members.get(name.partition("[")[0], ()) if wanted else ())
        if all(key in job.env and printable(job.env[key]) == value for key, value in wanted)
    ]


def slices_of(jobs: Iterable[Job]) -> list[str]:
    """Those by one key, for completion."""
    found = (
        f"{job.family}[{key}={value}]"
        for job in jobs
        if job.name != job.family
        for key, value in pairs_in(job.name).items()
    )
    return list(dict.fromkeys(found))

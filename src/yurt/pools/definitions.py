"""Compares a pool that runs with what a file says of it."""

import msgspec

from yurt.config.load import with_vars
from yurt.config.names import variable_for
from yurt.config.project import Project
from yurt.model.pools import MemberSpec, Pool
from yurt.policy.pools.roster import Roster


def held_vars(project: Project, roster: Roster) -> dict[str, str]:
    """The vars given to `pool up`, where the project would have other values."""
    if not roster.is_active:
        return {}
    return {
        name: given
        for name, own in project.vars.items()
        if (given := roster.vars.get(variable_for("vars", name), own)) != own
    }


def as_deployed(project: Project, roster: Roster, *, own_vars_win: bool) -> Pool:
    """The file's pool, with the vars that it was given. Raises InputError."""
    held = held_vars(project, roster) | (project.overrides if own_vars_win else {})
    return with_vars(project, held).pools[roster.pool.name]


def differences(one: MemberSpec, other: MemberSpec) -> list[str]:
    """The file's keys in which two definitions differ. A var is named by its variable."""
    first, second = _keys(one), _keys(other)
    return sorted(key for key in first.keys() | second.keys() if first.get(key) != second.get(key))


def _keys(spec: MemberSpec) -> dict[str, object]:
    keys = msgspec.to_builtins(msgspec.structs.replace(spec, files=None))
    keys["run"] = keys.pop("command")
    env, worker = keys.pop("env", {}), keys.pop("worker")
    return {**keys, **env, **worker}

"""Existing cgroups that a job joins in place of yurt's own, and that yurt never changes."""

import os

from yurt.base.errors import InputError
from yurt.machine.cgroups.mounts import UNIFIED, Hierarchy
from yurt.model.specs import WorkerSpec
from yurt.model.starting import StartFailed

_LOST = {
    "memory": "yurt sets no memory limit, and cannot tell when the job runs out of memory",
    "cpu": "yurt sets no CPU weight or quota",
    "pids": "yurt does not apply pids_max",
}


def requested(spec: WorkerSpec) -> dict[str, str]:
    """Paths by hierarchy."""
    path = spec.cgroup_v2_override
    return {UNIFIED: path} if path else spec.cgroup_v1_override


def check_paths(spec: WorkerSpec, mounted: dict[str, Hierarchy]) -> None:
    for controller, path in requested(spec).items():
        if controller in mounted:
            _resolve(controller, path, mounted[controller])


def join_files(spec: WorkerSpec, mounted: dict[str, Hierarchy]) -> list[str]:
    folders: dict[str, str] = {}
    for controller, path in requested(spec).items():
        if controller not in mounted:
            kind = f"v1 {controller}" if controller else "v2"
            raise StartFailed(
                f"cannot join the cgroup {path}: no cgroup {kind} hierarchy is mounted"
            )
        folder = _resolve(controller, path, mounted[controller])
        if not os.path.exists(f"{folder}/cgroup.procs"):
            raise StartFailed(
                f"the cgroup {folder} does not exist, and yurt never makes an override"
            )
        if (other := folders.setdefault(mounted[controller].root, folder)) != folder:
            raise StartFailed(f"cannot join both {other} and {folder}: they share a hierarchy")
    return [f"{folder}/cgroup.procs" for folder in folders.values()]


def displaced(spec: WorkerSpec, mounted: dict[str, Hierarchy]) -> list[str]:
    """The controllers whose limits are no longer yurt's."""
    roots = {mounted[name].root for name in requested(spec) if name in mounted}
    return [
        name
        for name in (*_LOST, "cpuacct")
        if (hierarchy := mounted.get(name, mounted.get(UNIFIED))) and hierarchy.root in roots
    ]


def warnings(spec: WorkerSpec, mounted: dict[str, Hierarchy]) -> list[str]:
    key = "cgroup_v2_override" if spec.cgroup_v2_override else "cgroup_v1_override"
    return [f"with {key}, {_LOST[name]}" for name in displaced(spec, mounted) if name in _LOST]


def _resolve(controller: str, path: str, hierarchy: Hierarchy) -> str:
    folder = os.path.realpath(os.path.join(hierarchy.root, path))
    if os.path.commonpath([folder, hierarchy.root]) != hierarchy.root:
        key = f"cgroup_v1_override.{controller}" if controller else "cgroup_v2_override"
        raise InputError(
            f"{key}: {path} is outside the hierarchy at {hierarchy.root}; "
            "give a path below that, or one relative to it"
        )
    return folder

"""The keys of a worker itself, as opposed to those of its services."""

import json
import re
from typing import Any

from msgspec import Struct

from yurt.base import units
from yurt.base.errors import suggest
from yurt.config.document.kinds import (
    CORES,
    COUNT,
    FLAG,
    TEXT,
    Scope,
    ValueKind,
    as_mapping,
    as_scalar,
    list_of,
    map_of,
    not_blank,
    scalar,
    variable_name,
)
from yurt.config.document.nodes import Mapping, Node, Sequence
from yurt.config.keys.rules import RULES
from yurt.config.keys.words import ENVIRONMENT, literal_in
from yurt.config.worker_values import parse_cpu_or_all, parse_image, parse_memory_or_auto
from yurt.model.constraints import parse_constraint
from yurt.model.specs import Memory

_V1_CONTROLLERS = (
    *("blkio", "cpu", "cpuacct", "cpuset", "devices", "freezer", "hugetlb", "memory", "misc"),
    *("net_cls", "net_prio", "perf_event", "pids", "rdma"),
)
PER_CPU_KEYS = {"memory_per_cpu": "memory", "memory_max_per_cpu": "memory_max"}


def _parse_cgroup_path(text: str) -> str:
    if ".." in not_blank(text).split("/"):
        raise ValueError(f"'{text}' leaves the cgroup hierarchy; write the path without '..'")
    return text


def _parse_controller(text: str) -> str:
    if text not in _V1_CONTROLLERS:
        raise ValueError(f"unknown controller '{text}'; {suggest(text, _V1_CONTROLLERS)}")
    return text


_STRINGS = map_of(TEXT)


def _read_json(scope: Scope, node: Node, label: str) -> Any:
    node = literal_in(node) or node
    if isinstance(node, Mapping):
        return {
            key: (_STRINGS.read if _holds_strings(key, value) else _read_json)(scope, value, label)
            for key, value in node.values.items()
        }
    if isinstance(node, Sequence):
        return [_read_json(scope, item, label) for item in node.items]
    value = as_scalar(node)
    text = scope.fill(value.text)
    is_literal = re.fullmatch(r"true|false|null|-?(0|[1-9][0-9]{0,17})(\.[0-9]*[1-9])?", text)
    return json.loads(text) if value.plain and is_literal else text


def _holds_strings(key: str, value: Node) -> bool:
    """Under Vault and Identity, Env is a flag."""
    return key == "Meta" or (key == "Env" and isinstance(value, Mapping | Sequence))


_SIZE = {"type": "string"}
_TOTAL = scalar(lambda text: Memory(units.parse_memory(text)), _SIZE)
_PER_CPU = scalar(lambda text: Memory(units.parse_memory(text), per_cpu=True), _SIZE)
_CGROUP = scalar(_parse_cgroup_path)

OWN_KEYS = {
    "memory": scalar(parse_memory_or_auto, _SIZE).described(
        "A hard limit such as 2GB, or auto (the default) for a learned reservation."
    ),
    "memory_per_cpu": _PER_CPU.described("In place of memory: this times cpu."),
    "memory_max": _TOTAL.described("Never more than this. Default: 4 times memory."),
    "memory_max_per_cpu": _PER_CPU.described("In place of memory_max: this times cpu."),
    "cpu": scalar(parse_cpu_or_all).described(
        "Cores reserved, and the weight under contention; or all. Default: 1."
    ),
    "cpu_max": CORES.described("A hard quota, in cores."),
    "pids_max": COUNT.described("Most processes and threads."),
    "image": scalar(parse_image).described("An OCI image to run in."),
    "env": ENVIRONMENT.described("Environment variables."),
    "pass_env": list_of(scalar(variable_name)).described("Variables to take from the caller."),
    "constraints": list_of(scalar(parse_constraint)).described(
        "LEFT OP RIGHT over Nomad's node attributes."
    ),
    "one_per_node": FLAG.described("No two such workers share a node."),
    "cgroup_v1_override": map_of(_CGROUP, _parse_controller).described(
        "Existing cgroups to join, by controller."
    ),
    "cgroup_v2_override": _CGROUP.described("An existing cgroup to join."),
    "nomad": ValueKind(
        lambda scope, node, label: _read_json(scope, as_mapping(node), label), {"type": "object"}
    ).described("Merged last into the Nomad job (API JSON)."),
    "transfer": FLAG.described("False on a cluster whose nodes share the workspace's path."),
    "git": FLAG.described("On Nomad, send git's metadata with the workspace."),
    "reuse": FLAG.described("Whether a Nomad allocation may serve one job after another."),
    "retry": RULES.described("Rules for failures; the first that matches decides."),
}


class Layer(Struct, frozen=True):
    """The keys that one named worker, a job or a service sets."""

    owner: str  # "worker big", "job build"
    node: Mapping
    values: dict[str, Any]

"""Worker keys, and how named workers and a job's own keys combine."""

import json
import re
from typing import Any

from msgspec import Struct

from yurt.errors import suggest
from yurt.spec import units
from yurt.spec.constraints import parse_constraint
from yurt.spec.document import Mapping, Node, Sequence
from yurt.spec.kinds import (
    ENVIRONMENT,
    NAME,
    TEXT,
    Kind,
    Scope,
    as_mapping,
    as_scalar,
    list_of,
    map_of,
    not_blank,
    record,
    scalar,
    variable_name,
)
from yurt.spec.model import Memory, Site, WorkerSpec
from yurt.spec.rules import RULES

_AUTO = "auto"
_V1_CONTROLLERS = (
    *("blkio", "cpu", "cpuacct", "cpuset", "devices", "freezer", "hugetlb", "memory", "misc"),
    *("net_cls", "net_prio", "perf_event", "pids", "rdma"),
)
_PER_CPU_KEYS = {"memory_per_cpu": "memory", "memory_max_per_cpu": "memory_max"}


def parse_memory_or_auto(text: str) -> Memory | str:
    return _AUTO if text.strip().lower() == _AUTO else Memory(units.parse_memory(text))


def parse_image(text: str) -> str:
    if not re.fullmatch(r"\w[\w.:/@+-]*", text, re.ASCII):
        raise ValueError(f"'{text}' is not an image's name; write it like debian:12")
    return text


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
_CORES = scalar(units.parse_cpu)
_CGROUP = scalar(_parse_cgroup_path)

WORKER_KEYS = {
    "memory": scalar(parse_memory_or_auto, _SIZE).described(
        "A hard limit such as 2GB, or auto (the default) for a learned reservation."
    ),
    "memory_per_cpu": _PER_CPU.described("In place of memory: this times cpu."),
    "memory_max": _TOTAL.described("Never more than this. Default: 4 times memory."),
    "memory_max_per_cpu": _PER_CPU.described("In place of memory_max: this times cpu."),
    "cpu": _CORES.described("Cores reserved, and the weight under contention. Default: 1."),
    "cpu_max": _CORES.described("A hard quota, in cores."),
    "pids_max": scalar(units.parse_count).described("Most processes and threads."),
    "image": scalar(parse_image).described("An OCI image to run in."),
    "env": ENVIRONMENT.described("Environment variables."),
    "pass_env": list_of(scalar(variable_name)).described("Variables to take from the caller."),
    "constraints": list_of(scalar(parse_constraint)).described(
        "LEFT OP RIGHT over Nomad's node attributes."
    ),
    "one_per_node": scalar(units.parse_flag).described("No two such workers share a node."),
    "cgroup_v1_override": map_of(_CGROUP, _parse_controller).described(
        "Existing cgroups to join, by controller."
    ),
    "cgroup_v2_override": _CGROUP.described("An existing cgroup to join."),
    "nomad": Kind(
        lambda scope, node, label: _read_json(scope, as_mapping(node), label), {"type": "object"}
    ).described("Merged last into the Nomad job (API JSON)."),
    "transfer": scalar(units.parse_flag).described(
        "False on a cluster whose nodes share the workspace's path."
    ),
    "git": scalar(units.parse_flag).described("On Nomad, send git's metadata with the workspace."),
    "reuse": scalar(units.parse_flag).described(
        "Whether a Nomad allocation may serve one job after another."
    ),
    "retry": RULES.described("Rules for failures; the first that matches decides."),
}
NAMED_WORKER = record({"extends": NAME.described("The worker to start from."), **WORKER_KEYS})


class Layer(Struct, frozen=True):
    """The keys that one named worker, or the job itself, sets."""

    owner: str  # "worker big", "job build"
    node: Mapping
    values: dict[str, Any]


def named_layers(scope: Scope, workers: Mapping, name: str, line: int) -> list[Layer]:
    """The layers of a named worker, its most distant base first."""
    layers: list[Layer] = []
    chain: list[str] = []
    while name:
        if name not in workers.values:
            scope.faults.add(line, f"unknown worker '{name}'; {suggest(name, workers.values)}")
            break
        if name in chain:
            loop = chain[chain.index(name) :]
            first = loop.index(min(loop))  # The same words from wherever it is entered.
            loop = loop[first:] + loop[: first + 1]
            message = f"workers extend each other in a cycle: {' -> '.join(loop)}; remove one link"
            scope.faults.add(workers.keys[loop[0]].line, message)
            break
        chain.append(name)
        node = workers.values[name]
        values = scope.read(NAMED_WORKER, node, f"worker {name}")
        if not values:
            break
        layers.append(Layer(f"worker {name}", as_mapping(node), values))
        name, line = values.get("extends"), as_mapping(node).values.get("extends", node).line
    return layers[::-1]


def combine(
    scope: Scope, layers: list[Layer], **defaults: Any
) -> tuple[WorkerSpec, dict[str, Site]]:
    """The worker that the layers add up to, and where each of its keys was last set."""
    merged = defaults
    sites: dict[str, Site] = {}
    for layer in layers:
        for key, value in layer.values.items():
            if key not in WORKER_KEYS:
                continue
            node, field = layer.node.values[key], _PER_CPU_KEYS.get(key, key)
            if field != key and field in layer.values:
                scope.faults.add(node.line, f"{field} and {key} are both set; keep one")
            if key == "one_per_node":
                value = (merged.get(key) or layer.owner) if value else None
            merged[field] = _inherit(key, merged[field], value) if field in merged else value
            sites[field] = Site(node.line, node.start, node.end)
    if merged.get("memory") == _AUTO:
        del merged["memory"]
    worker = WorkerSpec(**merged)
    for key, problem in conflicts(worker):
        scope.faults.add(sites[key].line, problem)
    return worker, sites


def _inherit(key: str, base: Any, own: Any) -> Any:
    match key:
        case "env" | "cgroup_v1_override":
            return base | own
        case "nomad":
            return merge_json(base, own)
        case "pass_env":
            return tuple(dict.fromkeys(base + own))
        case "retry":
            return own + base
        case "constraints":
            replaced = {each.attribute for each in own}
            return tuple(each for each in base if each.attribute not in replaced) + own
    return own


def merge_json(base: Any, over: Any) -> Any:
    """Objects merge key by key, and lists of objects item by item; anything else is replaced."""
    if isinstance(base, dict) and isinstance(over, dict):
        return base | {key: merge_json(base.get(key), value) for key, value in over.items()}
    lists = isinstance(base, list) and isinstance(over, list)
    if lists and all(isinstance(item, dict) for item in base + over):
        shared = list(map(merge_json, base, over))
        return shared + base[len(shared) :] + over[len(shared) :]
    return over


def conflicts(worker: WorkerSpec) -> list[tuple[str, str]]:
    """Keys that are valid alone but not together, each with the reason."""
    found = []
    declared = worker.declared
    if declared and worker.memory_max and (cap := worker.memory_max.total(worker.cpu)) < declared:
        sizes = (
            f"memory_max ({units.format_size(cap)}) is below memory ({units.format_size(declared)})"
        )
        found.append(("memory_max", f"{sizes}; raise it, or lower memory"))
    for key, memory in (("memory", worker.memory), ("memory_max", worker.memory_max)):
        if memory and memory.total(worker.cpu) < units.SMALLEST_MEMORY:
            found.append((key, f"{key}_per_cpu times cpu is too small; give at least 4MB in all"))
    if worker.cgroup_v1_override and worker.cgroup_v2_override:
        problem = "cgroup_v1_override and cgroup_v2_override are both set; keep one"
        found.append(("cgroup_v2_override", problem))
    if worker.image and worker.has_override:
        found.append(("image", "a job in an image cannot have a cgroup override; remove one"))
    return found

"""The keys of a worker and its services, and how named workers and a job's own keys combine."""

import json
import re
from typing import Any

from msgspec import Struct

from yurt.base import units
from yurt.base.errors import suggest
from yurt.config.document import kinds
from yurt.config.document.kinds import Scope, ValueKind, list_of, map_of, record, scalar
from yurt.config.document.nodes import Mapping, Node, Sequence, as_mapping, as_scalar
from yurt.config.keys import foreign_keys
from yurt.config.keys.commands import COMMAND_KEYS, read_command
from yurt.config.keys.ports import PORTS, READY, read_check
from yurt.config.keys.rules import RULES
from yurt.config.keys.words import ARGUMENTS, ENVIRONMENT, literal_in
from yurt.config.worker_values import (
    ALL,
    AUTO,
    conflicts,
    parse_cpu_or_all,
    parse_gpu,
    parse_image,
    parse_memory_or_auto,
    parse_resource_count,
    parse_resource_name,
)
from yurt.model.constraints import parse_constraint
from yurt.model.specs import Check, Memory, Service, Site, WorkerSpec

_V1_CONTROLLERS = (
    *("blkio", "cpu", "cpuacct", "cpuset", "devices", "freezer", "hugetlb", "memory", "misc"),
    *("net_cls", "net_prio", "perf_event", "pids", "rdma"),
)
_PER_CPU_KEYS = {"memory_per_cpu": "memory", "memory_max_per_cpu": "memory_max"}


def _parse_cgroup_path(text: str) -> str:
    if ".." in kinds.not_blank(text).split("/"):
        raise ValueError(f"'{text}' leaves the cgroup hierarchy; write the path without '..'")
    return text


def _parse_controller(text: str) -> str:
    if text not in _V1_CONTROLLERS:
        raise ValueError(f"unknown controller '{text}'; {suggest(text, _V1_CONTROLLERS)}")
    return text


_STRINGS = map_of(kinds.TEXT)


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

_OWN_KEYS = {
    "memory": scalar(parse_memory_or_auto, _SIZE).described(
        "A size to start with, such as 2GB; or auto (the default) for a learned reservation."
    ),
    "memory_per_cpu": _PER_CPU.described("In place of memory: this times cpu."),
    "memory_max": _TOTAL.described("Never more than this. Default: 4 times memory."),
    "memory_max_per_cpu": _PER_CPU.described("In place of memory_max: this times cpu."),
    "grow": kinds.FLAG.described("False kills it at its size, and retries it with more."),
    "cpu": scalar(parse_cpu_or_all).described(
        "Cores reserved, and the weight under contention; or all. Default: 1."
    ),
    "cpu_max": kinds.CORES.described("A hard quota, in cores."),
    "pids_max": kinds.COUNT.described("Most processes and threads."),
    "gpu": scalar(parse_gpu).described("Graphics cards, or a part of one, such as 0.25."),
    "resources": map_of(scalar(parse_resource_count), parse_resource_name).described(
        "Counted resources, such as {licence: 1}. YURT_CAPACITY_LICENCE says how many there are."
    ),
    "image": scalar(parse_image).described("An OCI image to run in."),
    "env": ENVIRONMENT.described("Environment variables."),
    "pass_env": list_of(scalar(kinds.variable_name)).described(
        "Variables to take from the caller."
    ),
    "constraints": list_of(scalar(parse_constraint)).described(
        "LEFT OP RIGHT over Nomad's node attributes."
    ),
    "one_per_node": kinds.FLAG.described("No two such workers share a node."),
    "cgroup_v1_override": map_of(_CGROUP, _parse_controller).described(
        "Existing cgroups to join, by controller."
    ),
    "cgroup_v2_override": _CGROUP.described("An existing cgroup to join."),
    "nomad": ValueKind(
        lambda scope, node, label: _read_json(scope, as_mapping(node), label), {"type": "object"}
    ).described("Merged last into the Nomad job (API JSON)."),
    "transfer": kinds.FLAG.described("False on a cluster whose nodes share the workspace's path."),
    "git": kinds.FLAG.described("On Nomad, send git's metadata with the workspace."),
    "reuse": kinds.FLAG.described("Whether a Nomad allocation may serve one job after another."),
    "retry": RULES.described("Rules for failures; the first that matches decides."),
}


class Layer(Struct, frozen=True):
    """The keys that one named worker, a job or a service sets."""

    owner: str  # "worker big", "job build"
    node: Mapping
    values: dict[str, Any]


_SERVICE_WORKER_KEYS = (
    *("image", "env", "pass_env", "memory", "memory_max", "grow", "cpu", "cpu_max", "pids_max"),
    *_PER_CPU_KEYS,
)
_SERVICE = record(
    {
        "run": COMMAND_KEYS["run"].described("Default: its image's own entry point."),
        "args": ARGUMENTS.described("For its image's own entry point."),
        "shell": COMMAND_KEYS["shell"],
        "ports": PORTS.described("Names; in an image, each may have its number in there."),
        "ready": READY.described("How to tell that it is ready. Default: its first port is open."),
        "timeout": kinds.TIMEOUT.described("To become ready. Default: 2m."),
        **{key: _OWN_KEYS[key] for key in _SERVICE_WORKER_KEYS},
    },
    hints=foreign_keys.IN_SERVICE,
)


def _read_service(scope: Scope, node: Node, label: str) -> list[Layer]:
    """One layer, in a list: a job may add another to its worker's service of the same name."""
    owner = f"service {label.rpartition('.')[2]}"
    return [Layer(owner, as_mapping(node), _SERVICE.read(scope, node, owner))]


_service_name = kinds.matching(
    r"[a-z][a-z0-9_]{0,39}", "cannot name a service; use up to 40 small letters, digits and _"
)
SERVICES = map_of(ValueKind(_read_service, _SERVICE.schema), _service_name).described(
    "Started afresh beside each attempt, such as a database."
)


def _service_of(scope: Scope, layers: list[Layer]) -> Service:
    worker, sites = combine(scope, layers)
    if worker.takes_all_cpu:
        message = "cpu: 'all' would leave none for the service's job; give a number"
        scope.faults.add(sites["cpu"].line, message)
    values = {key: value for layer in layers for key, value in layer.values.items()}
    nodes = {key: layer.node for layer in layers for key in layer.node.values}
    owner, ports = layers[-1].owner, values.get("ports", {})
    if "run" not in nodes and "image" not in nodes:
        scope.report(layers[-1].node, f"{owner}: give it 'run', 'image' or both")
    elif "run" in nodes and "args" in nodes:
        message = f"{owner}: 'args' is for an image's own entry point; put them in 'run'"
        scope.report(nodes["args"].values["args"], message)
    elif any(ports.values()) and "image" not in nodes:
        name = next(name for name, number in ports.items() if number)
        scope.report(
            nodes["ports"].values["ports"],
            f"{owner}: with no image, a fixed port would clash with other jobs'; "
            f"write 'ports: [{name}]', and listen on $YURT_PORT_{name.upper()}",
        )
    ready = Check(port=next(iter(ports))) if ports else None
    if "ready" in values:
        ready = read_check(scope, nodes["ready"].values["ready"], values["ready"], ports)
    return Service(
        command=read_command(scope, nodes.get("shell", layers[-1].node), values),
        worker=worker,
        ports=ports,
        ready=ready,
        reserves_cpu="cpu" in values,
        memory_site=sites.get("memory"),
        **{key: values[key] for key in ("timeout", "args") if key in values},
    )


WORKER_KEYS = {**_OWN_KEYS, "services": SERVICES}
NAMED_WORKER = record({"extends": kinds.NAME.described("The worker to start from."), **WORKER_KEYS})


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
            first = loop.index(min(loop))  # One message, wherever the cycle is entered.
            loop = loop[first:] + loop[: first + 1]
            message = f"workers extend each other in a cycle: {' -> '.join(loop)}; remove one link"
            scope.report(workers.keys[loop[0]], message)
            break
        chain.append(name)
        node = workers.values[name]
        values = scope.read(NAMED_WORKER, node, f"worker {name}")
        if not values:
            break
        layers.append(Layer(f"worker {name}", as_mapping(node), values))
        name, line = values.get("extends"), as_mapping(node).values.get("extends", node).line
    return layers[::-1]


def base_layers(
    scope: Scope, workers: Mapping, node: Mapping, values: dict[str, Any]
) -> list[Layer]:
    """The layers of the named worker that a job or a pool starts from."""
    if "worker" not in values:
        return []
    return named_layers(scope, workers, values["worker"], node.values["worker"].line)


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
                scope.report(node, f"{field} and {key} are both set; keep one")
            if key == "one_per_node":
                value = (merged.get(key) or layer.owner) if value else None
            merged[field] = _inherit(key, merged[field], value) if field in merged else value
            sites[field] = Site(node.line, node.start, node.end)
    if merged.get("memory") == AUTO:
        del merged["memory"]
    if merged.get("cpu") == ALL:
        merged |= {"cpu": 1.0, "takes_all_cpu": True}
    if "services" in merged:
        merged["services"] = combine_services(scope, merged["services"])
    worker = WorkerSpec(**merged)
    for key, problem in conflicts(worker):
        scope.faults.add(sites[key].line, problem)
    return worker, sites


def combine_services(scope: Scope, found: dict[str, list[Layer]]) -> dict[str, Service]:
    return {name: _service_of(scope, layers) for name, layers in found.items()}


def _inherit(key: str, base: Any, own: Any) -> Any:
    match key:
        case "env" | "cgroup_v1_override" | "resources":
            return base | own
        case "nomad":
            return merge_json(base, own)
        case "pass_env":
            return tuple(dict.fromkeys(base + own))
        case "services":
            return {name: base.get(name, []) + own.get(name, []) for name in base | own}
        case "retry":
            return own + base
        case "constraints":
            replaced = {constraint.attribute for constraint in own}
            return tuple(old for old in base if old.attribute not in replaced) + own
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

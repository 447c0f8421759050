"""How named workers and a job's own keys combine."""

from typing import Any

from yurt.base.errors import suggest
from yurt.config.document.kinds import NAME, Scope, as_mapping, record
from yurt.config.document.nodes import Mapping
from yurt.config.keys.services import SERVICES, read_service
from yurt.config.keys.worker_keys import OWN_KEYS, PER_CPU_KEYS, Layer
from yurt.config.worker_values import ALL, AUTO, conflicts
from yurt.model.specs import Service, Site, WorkerSpec

WORKER_KEYS = {**OWN_KEYS, "services": SERVICES}
NAMED_WORKER = record({"extends": NAME.described("The worker to start from."), **WORKER_KEYS})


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
            node, field = layer.node.values[key], PER_CPU_KEYS.get(key, key)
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
    services = {}
    for name, layers in found.items():
        worker, sites = combine(scope, layers)
        if worker.takes_all_cpu:
            message = "cpu: 'all' would leave none for the service's job; give a number"
            scope.faults.add(sites["cpu"].line, message)
        services[name] = read_service(scope, layers, worker, sites)
    return services


def _inherit(key: str, base: Any, own: Any) -> Any:
    match key:
        case "env" | "cgroup_v1_override":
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

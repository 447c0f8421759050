"""The key `services`: what runs beside a job, and only as long as it does."""

import re

from yurt.config.document.kinds import (
    TIMEOUT,
    Scope,
    ValueKind,
    as_mapping,
    map_of,
    record,
)
from yurt.config.document.nodes import Node
from yurt.config.keys import foreign_keys
from yurt.config.keys.commands import COMMAND_KEYS, read_command
from yurt.config.keys.ports import PORTS, READY, read_check
from yurt.config.keys.words import ARGUMENTS
from yurt.config.keys.worker_keys import OWN_KEYS, PER_CPU_KEYS, Layer
from yurt.model.specs import Check, Service, Site, WorkerSpec

_WORKER_KEYS = (
    *("image", "env", "pass_env", "memory", "memory_max", "cpu", "cpu_max", "pids_max"),
    *PER_CPU_KEYS,
)
_KEYS = record(
    {
        "run": COMMAND_KEYS["run"].described("Default: its image's own entry point."),
        "args": ARGUMENTS.described("For its image's own entry point."),
        "shell": COMMAND_KEYS["shell"],
        "ports": PORTS.described("Names; in an image, each may have its number in there."),
        "ready": READY.described("How to tell that it is ready. Default: its first port is open."),
        "timeout": TIMEOUT.described("To become ready. Default: 2m."),
        **{key: OWN_KEYS[key] for key in _WORKER_KEYS},
    },
    hints=foreign_keys.IN_SERVICE,
)


def service_name(text: str) -> str:
    if not re.fullmatch(r"[a-z][a-z0-9_]{0,39}", text):
        raise ValueError(
            f"'{text}' cannot name a service; use up to 40 small letters, digits and _"
        )
    return text


def _read_layers(scope: Scope, node: Node, label: str) -> list[Layer]:
    """One layer, in a list: a job may add another to its worker's service of the same name."""
    owner = f"service {label.rpartition('.')[2]}"
    return [Layer(owner, as_mapping(node), _KEYS.read(scope, node, owner))]


SERVICES = map_of(ValueKind(_read_layers, _KEYS.schema), service_name).described(
    "Started afresh beside each attempt, such as a database."
)


def read_service(
    scope: Scope, layers: list[Layer], worker: WorkerSpec, sites: dict[str, Site]
) -> Service:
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

"""Pool keys."""

import re
from typing import Any

from msgspec.structs import replace

from yurt.errors import suggest
from yurt.spec import units
from yurt.spec.agents import Jenkins
from yurt.spec.document import Mapping, Node, Sequence
from yurt.spec.faults import Note
from yurt.spec.jobs import COMMAND_KEYS, base_layers, read_command, variables
from yurt.spec.kinds import NAME, Kind, Scope, as_mapping, list_of, map_of, record, scalar
from yurt.spec.lint import lint_command, lint_values
from yurt.spec.model import DEFAULT_SHELL, Check, MemberSpec, Memory, Pool, WorkerSpec
from yurt.spec.nomad_keys import located_obstacles, unknown_keys
from yurt.spec.scaling import SCALE
from yurt.spec.workers import WORKER_KEYS, Layer, combine

MEMBER_CPU = 0.1


def dns_label(text: str) -> str:
    if not re.fullmatch(r"[A-Za-z0-9]([A-Za-z0-9_-]{0,48}[A-Za-z0-9])?", text):
        raise ValueError(f"'{text}' becomes part of host names; use up to 50 letters, digits and -")
    return text


def _port_name(text: str) -> str:
    if not re.fullmatch(r"[a-z][a-z0-9_]*", text):
        raise ValueError(
            f"'{text}' cannot name a port; use small letters, digits and _, or write 'name: number'"
        )
    return text


def _port_number(text: str) -> int:
    if text == "auto":
        return 0
    if (number := units.parse_count(text)) > 65535:
        raise ValueError(f"'{text}' is not a port's number")
    return number


_PORT_NAMES = list_of(scalar(_port_name))
_PORT_NUMBERS = map_of(scalar(_port_number), _port_name)


def _read_ports(scope: Scope, node: Node, label: str) -> Any:
    if isinstance(node, Mapping):
        return _PORT_NUMBERS.read(scope, node, label)
    return dict.fromkeys(_PORT_NAMES.read(scope, node, label), 0)


_DURATION = scalar(units.parse_duration)
_READY = record(
    {
        "tcp": NAME.described("A port that accepts connections."),
        "http": NAME.described("A port, or PORT/PATH, that answers GET without an error."),
        "path": NAME.described("The path for http."),
        "command": COMMAND_KEYS["run"].described("Succeeds, run beside the member."),
    }
)
POOL = record(
    {
        **COMMAND_KEYS,
        "count": scalar(units.parse_member_count).described("How many members. Default: 1."),
        "per_node": scalar(units.parse_flag).described(
            "One on every node that meets the constraints."
        ),
        "scale": SCALE,
        "ports": Kind(_read_ports, {"anyOf": [_PORT_NAMES.schema, _PORT_NUMBERS.schema]}),
        "ready": _READY.described("How to tell that a member is ready."),
        "quorum": scalar(units.parse_count).described("How many must be ready. Default: all."),
        "timeout": scalar(units.parse_timeout).described("To become ready. Default: 5m."),
        "hold": _DURATION.described("How long a departed node's index is kept. Default: 10m."),
        "drain": _DURATION.described("How long a busy member may finish. Default: 10m."),
        "service": scalar(dns_label).described(
            "Its name in Nomad and Consul. Default: the pool's."
        ),
        "jenkins_label": scalar(dns_label).described(
            "Makes each member a Jenkins agent with this label."
        ),
        "needs": list_of(NAME).described("Pools that must be ready first."),
        **{key: kind for key, kind in WORKER_KEYS.items() if key != "retry"},
    },
)


def read_pool(
    scope: Scope, workers: Mapping, name: str, node: Mapping, line: int, jenkins: Jenkins | None
) -> tuple[Pool, list[Note], list[Note]]:
    """The pool, its warnings, and what under its `nomad` cannot work."""
    scope = scope.within({})
    values = POOL.read(scope, node, f"pool {name}")
    layers = [*base_layers(scope, workers, node, values), Layer(f"pool {name}", node, values)]
    worker, _ = combine(scope, layers, cpu=MEMBER_CPU)
    ports = values.get("ports", {})
    per_node = values.get("per_node", False)
    count = values["scale"].min if "scale" in values else values.get("count", 1)
    sizes = [key for key in ("count", "per_node", "scale") if values.get(key, False) is not False]
    if len(sizes) > 1:
        scope.faults.add(
            node.values[sizes[1]].line, f"{' and '.join(sizes)} are both set; keep one"
        )
    if sizes in ([], ["count"]) and values.get("quorum", 0) > count:
        scope.faults.add(
            node.values["quorum"].line, f"quorum: there are only {count} members; lower it"
        )
    check = (
        _read_check(scope, node.values["ready"], values["ready"], ports)
        if "ready" in values
        else None
    )
    command, env = read_command(scope, node, values), variables("vars", scope.vars)
    if "jenkins_label" in values and not jenkins:
        scope.faults.add(
            node.values["jenkins_label"].line, "jenkins_label needs a 'jenkins' section"
        )
    elif "jenkins_label" in values and jenkins:
        command = command or (
            "/bin/sh",
            "-c",
            'cd "$YURT_DATA_DIR" && exec "$@"',
            "sh",
            *jenkins.agent_script,
        )
        worker = _with_allowance(worker, jenkins.agent_memory)
    elif "run" not in node.values:
        scope.faults.add(node.line, f"pool {name}: 'run' is missing; add it")
    member = MemberSpec(
        command=command,
        jenkins_label=values.get("jenkins_label"),
        worker=replace(worker, retry=()),
        env=env,
        ports=ports,
        ready=check,
        service=values.get("service", name.replace("_", "-")),
    )
    optional = {
        key: values[key]
        for key in ("quorum", "timeout", "hold", "drain", "needs", "scale")
        if key in values
    }
    pool = Pool(name=name, member=member, count=count, per_node=per_node, line=line, **optional)
    envs = (layer.node.values.get("env") for layer in layers)
    notes = [*lint_command(scope.workspace, node, values), *lint_values("env", envs)]
    return pool, [*notes, *unknown_keys(layers)], list(located_obstacles(layers, worker.nomad))


def _with_allowance(worker: WorkerSpec, allowance: int) -> WorkerSpec:
    sizes = {name: getattr(worker, name) for name in ("memory", "memory_max")}
    return replace(
        worker,
        **{
            name: size and Memory(size.total(worker.cpu) + allowance)
            for name, size in sizes.items()
        },
    )


def _read_check(
    scope: Scope, node: Node, values: dict[str, Any], ports: dict[str, int]
) -> Check | None:
    written = as_mapping(node).values
    if len(kinds := [kind for kind in ("tcp", "http", "command") if kind in written]) != 1:
        scope.faults.add(node.line, "ready: give exactly one of tcp, http and command")
    elif "path" in written and kinds != ["http"]:
        scope.faults.add(node.line, "ready: 'path' is only for http; remove it")
    elif command := values.get("command"):
        is_list = isinstance(written["command"], Sequence)
        return Check(command=command if is_list else (*DEFAULT_SHELL, "-c", command))
    elif target := values.get(kinds[0]):
        port, _, path = target.partition("/")
        if not port and len(ports) == 1:
            (port,) = ports
        if port in ports:
            path = "/" + values.get("path", path).removeprefix("/")
            return Check(port=port, path=path if kinds == ["http"] else None)
        scope.faults.add(node.line, f"ready: '{port}' is not under 'ports'; {suggest(port, ports)}")
    return None

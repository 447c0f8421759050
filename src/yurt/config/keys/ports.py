"""The keys `ports`, `ready` and `live`, of a pool or a service."""

import re
from typing import Any

from yurt.base import units
from yurt.base.errors import suggest
from yurt.config.document.kinds import (
    DURATION,
    NAME,
    Scope,
    ValueKind,
    as_mapping,
    list_of,
    map_of,
    record,
    scalar,
)
from yurt.config.document.nodes import Mapping, Node, Sequence
from yurt.config.keys.commands import COMMAND_KEYS, bashism_in
from yurt.model.scripts import DEFAULT_SHELL
from yurt.model.specs import Check


def _port_name(text: str) -> str:
    if re.fullmatch(r"[0-9:]+", text):
        raise ValueError(f"name the port, as in 'ports: {{main: {text.rpartition(':')[2]}}}'")
    if not re.fullmatch(r"[a-z][a-z0-9_]*", text):
        raise ValueError(
            f"'{text}' cannot name a port; use small letters, digits and _, or write 'name: number'"
        )
    return text


def _port_number(text: str) -> int:
    if text == "auto":
        return 0
    if (number := units.parse_count(text.removesuffix("/tcp"))) > 65535:
        raise ValueError(f"'{text}' is not a port's number")
    return number


_PORT_NAMES = list_of(scalar(_port_name))
_PORT_NUMBERS = map_of(scalar(_port_number), _port_name)


def _read_ports(scope: Scope, node: Node, label: str) -> Any:
    if isinstance(node, Mapping):
        return _PORT_NUMBERS.read(scope, node, label)
    return dict.fromkeys(_PORT_NAMES.read(scope, node, label), 0)


PORTS = ValueKind(_read_ports, {"anyOf": [_PORT_NAMES.schema, _PORT_NUMBERS.schema]})
_CHECK_KEYS = {
    "tcp": NAME.described("A port that accepts connections."),
    "http": NAME.described("A port, or PORT/PATH, that answers GET without an error."),
    "path": NAME.described("The path for http."),
    "command": COMMAND_KEYS["run"].described("Succeeds, run beside it."),
}
READY = record(_CHECK_KEYS)
_GRACE = DURATION.described("How long it may fail. Default: 30s.")
LIVE = record({**_CHECK_KEYS, "grace": _GRACE})


def read_check(
    scope: Scope, node: Node, values: dict[str, Any], ports: dict[str, int], key: str = "ready"
) -> Check | None:
    written = as_mapping(node).values
    if len(kinds := [kind for kind in ("tcp", "http", "command") if kind in written]) != 1:
        scope.report(node, f"{key}: give exactly one of tcp, http and command")
    elif "path" in written and kinds != ["http"]:
        scope.report(node, f"{key}: 'path' is only for http; remove it")
    elif command := values.get("command"):
        is_list = isinstance(written["command"], Sequence)
        if not is_list and (problem := bashism_in(command)):
            fix = "write [bash, -c, SCRIPT], or [sh, -c, SCRIPT] if you mean it"
            scope.report(written["command"], f"{key}: {problem}; {fix}")
        return Check(command=command if is_list else (*DEFAULT_SHELL, "-c", command))
    elif target := values.get(kinds[0]):
        port, _, path = target.partition("/")
        if not port and len(ports) == 1:
            (port,) = ports
        if port in ports:
            path = "/" + values.get("path", path).removeprefix("/")
            return Check(port=port, path=path if kinds == ["http"] else None)
        scope.report(node, f"{key}: '{port}' is not under 'ports'; {suggest(port, ports)}")
    return None

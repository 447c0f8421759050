"""The keys `ports`, `ready` and `live`, of a pool or a service."""

import re
from typing import Any

from yurt.base import units
from yurt.base.errors import suggest
from yurt.config.document.kinds import DURATION, NAME, Scope, names_or_map, record, scalar
from yurt.config.document.nodes import Node, Sequence, as_mapping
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


PORTS = names_or_map(scalar(_port_number), 0, _port_name)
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
    if len(ways := [way for way in ("tcp", "http", "command") if way in written]) != 1:
        scope.report(node, f"{key}: give exactly one of tcp, http and command")
    elif "path" in written and ways != ["http"]:
        scope.report(node, f"{key}: 'path' is only for http; remove it")
    elif command := values.get("command"):
        is_list = isinstance(written["command"], Sequence)
        if not is_list and (problem := bashism_in(command)):
            fix = "write [bash, -c, SCRIPT], or [sh, -c, SCRIPT] if you mean it"
            scope.report(written["command"], f"{key}: {problem}; {fix}")
        return Check(command=command if is_list else (*DEFAULT_SHELL, "-c", command))
    elif target := values.get(ways[0]):
        port, _, path = target.partition("/")
        if not port and len(ports) == 1:
            (port,) = ports
        if port in ports:
            path = "/" + values.get("path", path).removeprefix("/")
            return Check(port=port, path=path if ways == ["http"] else None)
        scope.report(node, f"{key}: '{port}' is not under 'ports'; {suggest(port, ports)}")
    return None

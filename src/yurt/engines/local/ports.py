"""Chooses ports on this machine, and tells whether something answers on one."""

import secrets
import socket
from contextlib import ExitStack, closing, suppress
from urllib.parse import quote

from yurt.engines.base import StartFailed
from yurt.engines.local.cgroups.base import read
from yurt.engines.services import LOOPBACK

PROBE_SECONDS = 2.0
SERVICE_PORTS = range(20_000, 32_000)  # Between those of pools and of outgoing connections.
_PROXY_SECONDS = 0.5
_LISTENING = "0A"


def is_free(port: int) -> bool:
    with socket.socket() as probe, suppress(OSError):
        probe.bind(("", port))
        return True
    return False


def reserve(stack: ExitStack) -> int:
    """No other yurt on this network chooses it until the stack is closed, or this one dies."""
    for _ in range(len(SERVICE_PORTS)):
        port = secrets.choice(SERVICE_PORTS)
        with ExitStack() as trial, suppress(OSError):
            trial.enter_context(socket.socket(socket.AF_UNIX)).bind(f"\0yurt-port-{port}")
            if is_free(port):
                stack.push(trial.pop_all())
                return port
    raise StartFailed("no port is free for a service")


def is_open_to_others(pid: int, port: int) -> bool:
    """In that process's own network. The proxy of a published port accepts whatever lies behind."""
    for line in (read(f"/proc/{pid}/net/tcp") + "\n" + read(f"/proc/{pid}/net/tcp6")).splitlines():
        match line.split():
            case [_, local, _, state, *_] if state == _LISTENING and local[-5:] == f":{port:04X}":
                if not local[:-5].endswith(("7F", "01000000")):  # The loopbacks.
                    return True
    return False


def trouble_with(port: int, path: str | None, *, is_proxied: bool = False) -> str | None:
    """None if it accepts a connection and, given a path, answers GET."""
    import http.client

    with closing(http.client.HTTPConnection(LOOPBACK, port, timeout=PROBE_SECONDS)) as connection:
        try:
            connection.connect()
            if not path:
                hangs_up = is_proxied and _hangs_up(connection.sock)
                return "does not answer" if hangs_up else None
            connection.request("GET", quote(path, safe="/?&=%"))
            status = connection.getresponse().status
        except http.client.HTTPException:
            return "answers no HTTP"
        except OSError:
            return "does not answer"
    return None if 200 <= status < 400 else f"answers {status}"


def _hangs_up(connection: socket.socket) -> bool:
    connection.settimeout(_PROXY_SECONDS)
    with suppress(TimeoutError):
        return not connection.recv(1)
    return False

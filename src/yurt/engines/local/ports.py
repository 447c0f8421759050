"""Chooses ports on this machine, and tells whether something answers on one."""

import asyncio
import re
import secrets
import socket
from contextlib import ExitStack, closing, suppress
from urllib.parse import quote

from yurt.base.kernel_files import read
from yurt.engines.services import LOOPBACK
from yurt.model.starting import StartFailed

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


def _listeners(table: str) -> list[tuple[str, int]]:
    """The addresses, in hex, and the ports in a file such as /proc/net/tcp."""
    rows = (line.split() for line in read(table).splitlines())
    return [(row[1][:-5], int(row[1][-4:], 16)) for row in rows if row[3:4] == [_LISTENING]]


def is_open_to_others(pid: int, port: int) -> bool:
    """In that process's own network. The proxy of a published port accepts whatever lies behind."""
    found = _listeners(f"/proc/{pid}/net/tcp") + _listeners(f"/proc/{pid}/net/tcp6")
    loopbacks = ("7F", "01000000")
    return any(number == port and not address.endswith(loopbacks) for address, number in found)


async def trouble_with(port: int, path: str | None, *, is_proxied: bool = False) -> str | None:
    """None if it accepts a connection and, given a path, answers GET. The caller sets a limit."""
    try:
        reader, writer = await asyncio.open_connection(LOOPBACK, port)
        with closing(writer):
            if not path:
                return "does not answer" if is_proxied and await _hangs_up(reader) else None
            request = f"GET {quote(path, safe='/?&=%')} HTTP/1.1\r\nHost: {LOOPBACK}:{port}\r\n"
            writer.write(f"{request}Connection: close\r\n\r\n".encode())
            head = await reader.readuntil(b"\n")
    except (OSError, EOFError):
        return "does not answer"
    except asyncio.LimitOverrunError:
        return "answers no HTTP"
    if not (status := re.match(rb"HTTP/\S+ +(\d{3})", head)):
        return "answers no HTTP"
    return None if 200 <= int(status[1]) < 400 else f"answers {int(status[1])}"


async def _hangs_up(reader: asyncio.StreamReader) -> bool:
    with suppress(TimeoutError):
        return not await asyncio.wait_for(reader.read(1), _PROXY_SECONDS)
    return False

"""Chooses ports, and tells whether something answers on one of this machine's."""

import asyncio
import re
import secrets
import socket
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, suppress
from itertools import chain
from urllib.parse import quote

from yurt.base.kernel_files import read
from yurt.engines.services import LOOPBACK
from yurt.model.starting import StartFailed

POOL_PORTS = range(10_000, 20_000)  # Below Nomad's dynamic ports.
SERVICE_PORTS = range(20_000, 32_000)  # Below the kernel's ephemeral ports.
_PROXY_SECONDS = 0.5
_LISTENING = "0A"


def is_free(port: int) -> bool:
    with socket.socket() as probe, suppress(OSError):
        probe.bind(("", port))
        return True
    return False


def free_ports(choices: range, start: int, is_free: Callable[[int], bool]) -> Iterator[int]:
    """Go once round the choices, from any `start`. Choosers that start apart seldom collide."""
    start %= len(choices)
    return filter(is_free, chain(choices[start:], choices[:start]))


def reserve(stack: ExitStack) -> int:
    """A service's port, which no other yurt on this network chooses until the stack is closed."""
    for port in free_ports(SERVICE_PORTS, secrets.randbelow(len(SERVICE_PORTS)), is_free):
        with ExitStack() as trial, suppress(OSError):
            trial.enter_context(socket.socket(socket.AF_UNIX)).bind(f"\0yurt-port-{port}")
            if is_free(port):  # The last holder's service may have bound it just now.
                stack.push(trial.pop_all())
                return port
    raise StartFailed("no port is free for a service")


def _listeners(table: str) -> list[tuple[str, int]]:
    """The addresses, in hex, and the ports in a file such as /proc/net/tcp."""
    rows = (line.split() for line in read(table).splitlines())
    return [(row[1][:-5], int(row[1][-4:], 16)) for row in rows if row[3:4] == [_LISTENING]]


def is_open_to_others(pid: int, port: int) -> bool:
    """Look in the process's own network, since a published port's proxy accepts regardless."""
    found = _listeners(f"/proc/{pid}/net/tcp") + _listeners(f"/proc/{pid}/net/tcp6")
    loopbacks = ("7F", "01000000")
    return any(number == port and not address.endswith(loopbacks) for address, number in found)


async def trouble_with(port: int, path: str | None, *, is_proxied: bool = False) -> str | None:
    """Why the port takes no connection or, given a path, fails a GET. The caller sets a limit."""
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

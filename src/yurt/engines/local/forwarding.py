"""Lets 127.0.0.1 reach a service that listens only on ::1.

Dev servers do that where `localhost` resolves to ::1 first. Handing out ::1 instead would break
every URL that is written as http://$HOST:$PORT, and comes too late for those that start with it.
"""

import asyncio
import socket
import struct
from collections.abc import Iterable, Iterator
from contextlib import closing, suppress
from functools import partial

from yurt.engines.services import LOOPBACK, LOOPBACK_6

POLL_SECONDS = 1.0
_SETTLE_SECONDS = 0.2  # For a service that binds ::1 first, and 127.0.0.1 next.
_CHUNK = 1 << 16
_REACHED_AS_LOOPBACK = (bytes(16), bytes(15) + b"\1")  # :: and ::1
# See sock_diag(7). The request is SOCK_DIAG_BY_FAMILY, for a dump of the sockets in TCP_LISTEN.
_SOCK_DIAG, _BY_FAMILY = 4, 20
_LISTENERS = struct.pack(
    "=IHH8xBB2xI48x", 72, _BY_FAMILY, 0x301, socket.AF_INET6, socket.IPPROTO_TCP, 1 << 10
)


def _ports_on_ipv6_loopback() -> Iterator[int]:
    """A connection would disturb the service, and reading /proc/net/tcp6 takes milliseconds."""
    with (
        suppress(OSError),
        socket.socket(socket.AF_NETLINK, socket.SOCK_DGRAM, _SOCK_DIAG) as kernel,
    ):
        kernel.send(_LISTENERS)
        while messages := kernel.recv(_CHUNK):
            while messages:
                length, kind = struct.unpack_from("=IH", messages)
                if kind != _BY_FAMILY:  # The end, or an error.
                    return
                port, address = struct.unpack_from("!20xH2x16s", messages)
                if address in _REACHED_AS_LOOPBACK:
                    yield port
                messages = messages[length:]


class Forwarder:
    def __init__(self, ports: Iterable[int]) -> None:
        self._ports = set(ports)
        # A port has no server of ours if the service listens on both addresses.
        self._servers: dict[int, asyncio.Server | None] = {}
        self._connections: set[asyncio.Task[object] | None] = set()
        self._lock = asyncio.Lock()

    async def keep_up(self) -> None:
        """Keep forwarding until cancelled."""
        try:
            while self._ports:
                await self.update()
                await asyncio.sleep(POLL_SECONDS)
        finally:
            self._ports = set()
            for server in filter(None, self._servers.values()):
                server.close()
            for connection in filter(None, self._connections):
                connection.cancel()

    async def update(self) -> None:
        """Afterwards a port is open on 127.0.0.1 if it is on ::1, and is closed with it."""
        async with self._lock:
            ports = self._ports.intersection(_ports_on_ipv6_loopback() if self._ports else ())
            for port in self._servers.keys() - ports:
                if server := self._servers.pop(port):
                    server.close()
            if ports - self._servers.keys():
                await asyncio.sleep(_SETTLE_SECONDS)
            for port in (ports & self._ports) - self._servers.keys():
                try:
                    server = await asyncio.start_server(partial(self._join, port), LOOPBACK, port)
                except OSError:
                    server = None
                self._servers[port] = server

    async def _join(
        self, port: int, reader: asyncio.StreamReader, writer: asyncio.StreamWriter
    ) -> None:
        self._connections.add(task := asyncio.current_task())
        with suppress(OSError, asyncio.CancelledError), closing(writer):
            far_reader, far_writer = await asyncio.open_connection(LOOPBACK_6, port)
            with closing(far_writer):
                await asyncio.gather(_copy(reader, far_writer), _copy(far_reader, writer))
        self._connections.discard(task)


async def _copy(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    with suppress(OSError):
        while data := await reader.read(_CHUNK):
            writer.write(data)
            await writer.drain()
    with suppress(OSError):
        writer.write_eof()

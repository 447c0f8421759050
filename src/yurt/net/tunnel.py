"""A websocket without TLS, through a proxy.

aiohttp would ask the proxy to upgrade the connection, which many cannot do. This uses CONNECT.
"""

import asyncio
import http.client
import socket
from typing import Any

import aiohttp
from aiohttp.client_proto import ResponseHandler
from yarl import URL

from yurt.net.proxies import Route


class TunnelConnector(aiohttp.BaseConnector):
    def __init__(self, route: Route, limit: int) -> None:
        super().__init__(limit=limit)
        self._route = route

    async def _create_connection(
        self, req: aiohttp.ClientRequest, traces: Any, timeout: aiohttp.ClientTimeout
    ) -> ResponseHandler:
        loop = asyncio.get_running_loop()
        try:
            tunnel = await asyncio.to_thread(self._open, req.url, timeout.sock_connect)
        except (OSError, http.client.HTTPException) as error:
            raise aiohttp.ClientConnectionError(str(error)) from None
        return (await loop.create_connection(lambda: ResponseHandler(loop), sock=tunnel))[1]

    def _open(self, url: URL, seconds: float | None) -> socket.socket:
        connection = http.client.HTTPConnection(self._route.address, timeout=seconds)
        connection.set_tunnel(url.raw_host or "", url.port, self._route.headers)
        connection.connect()
        tunnel: socket.socket = connection.sock
        return tunnel

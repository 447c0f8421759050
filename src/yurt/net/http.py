"""The HTTP client under every peer's own: connections, the proxy, TLS, and failures in words."""

import asyncio
import http.client
import logging
import os
import socket
import ssl
from collections.abc import AsyncIterator, Iterator, Mapping
from contextlib import asynccontextmanager, contextmanager
from typing import Any

import aiohttp
from aiohttp.client_proto import ResponseHandler
from msgspec import Struct
from yarl import URL

from yurt.base.errors import YurtError
from yurt.net.proxies import Route, route_to

_log = logging.getLogger(__name__)


class NoReply(YurtError):
    """A request got no whole reply. The message is only the cause, and holds no password."""


class Untrusted(NoReply):
    """The server's certificate is not trusted."""


class NoUpgrade(NoReply):
    """The server answered a request for a WebSocket with an ordinary status."""

    def __init__(self, status: int, text: str) -> None:
        super().__init__(text)
        self.status = status


class Reply(Struct, frozen=True):
    status: int
    reason: str
    headers: Mapping[str, str]
    body: bytes

    @property
    def text(self) -> str:
        return self.body.decode(errors="replace")


class HttpClient:
    """Connections to one server, at an http://, https:// or unix:// address.

    `seconds` limits a whole request; without it, only connecting is limited. With `exact_paths`,
    a path is sent as it is given, so that a name such as ".." stays a name.
    """

    def __init__(
        self,
        peer: str,
        address: str,
        *,
        seconds: float | None,
        headers: Mapping[str, str] = {},
        tls: ssl.SSLContext | None = None,
        server_name: str | None = None,
        connections: int = 20,
        idle_seconds: float = 15,
        exact_paths: bool = False,
        env: Mapping[str, str] = os.environ,
    ) -> None:
        self.route = route_to(address, env)
        self._peer, self._base, self._exact_paths = peer, address, exact_paths
        self._headers = dict(headers)  # Sent by request: aiohttp shows a session's to the proxy.
        self._options: dict[str, Any] = {"proxy": self.route.proxy}
        scheme, _, rest = address.partition("://")
        if scheme == "https":
            self._options |= {"ssl": tls or True, "server_hostname": server_name}
        is_tunnelled = scheme == self.route.scheme == "http"
        limit = connections // 2 if is_tunnelled else connections  # Tunnels get the other half.
        connector: aiohttp.BaseConnector
        if scheme == "unix":
            self._base = "http://localhost"
            connector = aiohttp.UnixConnector(rest, limit=limit, keepalive_timeout=idle_seconds)
        else:
            connector = aiohttp.TCPConnector(limit=limit, keepalive_timeout=idle_seconds)
        timeout = aiohttp.ClientTimeout(seconds, sock_connect=None if seconds else 10)
        self._session = aiohttp.ClientSession(connector=connector, timeout=timeout)
        self._tunnels = None
        if is_tunnelled:
            tunnel = _TunnelConnector(self.route, limit)
            self._tunnels = aiohttp.ClientSession(connector=tunnel, timeout=timeout)

    async def aclose(self) -> None:
        await self._session.close()
        if self._tunnels:
            await self._tunnels.close()

    async def request(self, method: str, path: str, **options: Any) -> Reply:
        """The reply, whatever its status. The options are aiohttp's. Raises NoReply."""
        async with self.stream(method, path, **options) as reply:
            return Reply(reply.status, reply.reason or "", reply.headers, await reply.read())

    @asynccontextmanager
    async def stream(
        self, method: str, path: str, *, headers: Mapping[str, str] = {}, **options: Any
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        """Make a request whose body the block reads. Raises NoReply."""
        options |= {"headers": {**self._headers, **headers}, **self._options}
        with self._translating(method, path):
            async with self._session.request(method, self._url(path), **options) as reply:
                self.log(method, path, reply.status)
                yield reply

    @asynccontextmanager
    async def websocket(
        self, path: str, params: Mapping[str, str]
    ) -> AsyncIterator[aiohttp.ClientWebSocketResponse[Any]]:
        """A WebSocket that leaves pings to the caller. Raises NoReply."""
        session, options = (self._tunnels, {}) if self._tunnels else (self._session, self._options)
        with self._translating("GET", path):
            async with session.ws_connect(
                self._url(path).with_query(params), autoping=False, headers=self._headers, **options
            ) as socket:
                self.log("GET", path, 101)
                yield socket

    def log(self, method: str, path: str, outcome: object) -> None:
        _log.debug("%s: %s %s %s: %s", self._peer, method, path, self.route, outcome)

    def _url(self, path: str) -> URL:
        try:
            if self._exact_paths:
                return URL(str(URL(self._base)).rstrip("/") + path, encoded=True)
            return URL(self._base + path)
        except ValueError:
            raise aiohttp.InvalidURL(path) from None

    @contextmanager
    def _translating(self, method: str, path: str) -> Iterator[None]:
        try:
            yield
        except aiohttp.WSServerHandshakeError as error:
            self.log(method, path, error.status)
            raise NoUpgrade(error.status, error.message) from None
        except (aiohttp.ClientError, TimeoutError, ConnectionError) as error:
            cause = _in_words(error)
            self.log(method, path, cause)
            is_untrusted = isinstance(error, aiohttp.ClientConnectorCertificateError)
            raise (Untrusted if is_untrusted else NoReply)(cause) from None


def _in_words(error: BaseException) -> str:
    """aiohttp's own text may quote a URL, with the proxy's password or a secret in its query."""
    match getattr(error, "os_error", None) or error:
        case aiohttp.ClientHttpProxyError(status=status):
            return f"the proxy answers {status}"
        case aiohttp.TooManyRedirects():
            return "it redirects too often"
        case aiohttp.ClientResponseError():
            return "its reply is not HTTP"
        case aiohttp.InvalidURL() | aiohttp.NonHttpUrlClientError():
            return "the address is not valid"
        case aiohttp.ServerTimeoutError():
            return "timed out"
        case OSError(errno=int(code)) as cause if code > 0 and not isinstance(cause, ssl.SSLError):
            return os.strerror(code)
        case cause:
            return str(cause) or "timed out"


class _TunnelConnector(aiohttp.BaseConnector):
    """Uses CONNECT for a WebSocket without TLS, since many proxies cannot upgrade a connection."""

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

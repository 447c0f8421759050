"""Nomad's HTTP API: configured as its own command line is, and patient with outages."""

import asyncio
import base64
import json
import logging
import os
import random
import re
import ssl
from collections import Counter
from collections.abc import AsyncIterable, AsyncIterator, Awaitable, Callable, Mapping
from contextlib import asynccontextmanager, suppress
from typing import Any, ClassVar, TypeVar
from urllib.parse import quote

import aiohttp
import msgspec
from yarl import URL

from yurt.errors import YurtError
from yurt.nomad.tls import tls_context
from yurt.spec.proxies import Route, route_to

CONNECTIONS = 40  # Nomad turns away the 101st from one address, and there may be two of us.
OUTAGE_SECONDS = 600
CHUNK = 256 * 1024  # Nomad closes an exec's socket on a message of 4 MiB.
# Nomad answers 500 to passing faults, in too many wordings to list, and also to these.
_LASTING = re.compile(
    r"already exists|errors? occurred|validat|invalid|not found|no such file|unknown alloc"
    r"|does not (exist|match)|nonexistent|must |missing |conflicting job modify|not started"
)
_PASSING = re.compile(r"leader|no path to|eof|conn|timeout|timed out|not ready|no servers")
DOUBTFUL_SECONDS = 20  # For a change that is refused in words that yurt does not know.
_PATIENT = aiohttp.ClientTimeout(total=None, sock_connect=10, sock_read=60)
_QUICK = aiohttp.ClientTimeout(total=None, sock_connect=10, sock_read=15)  # For a plain read.

T = TypeVar("T")
_log = logging.getLogger(__name__)


class NomadError(YurtError):
    """Nomad understood, and said no."""

    def __init__(self, status: int, text: str, doing: str) -> None:
        self.status, self.text = status, " ".join(text.split())
        hint = "; check NOMAD_TOKEN against the policy in the docs" if status == 403 else ""
        super().__init__(f"Nomad refused {doing}: {self.text}{hint}")


class Unreachable(YurtError):
    """Trying again may help."""

    refusal: NomadError | None = None  # What it is, if it goes on for long.


def job_path(name: str) -> str:
    """For a job whose name is not yurt's choice."""
    return "/v1/job/" + quote(name, safe="")


class Api:
    #: Of all this process's clients, for the server's metrics.
    errors: ClassVar[Counter[str]] = Counter(unreachable=0, refused=0)

    def __init__(
        self, say: Callable[[str], None] = lambda _: None, env: Mapping[str, str] = os.environ
    ) -> None:
        self.address = env.get("NOMAD_ADDR") or "http://127.0.0.1:4646"
        self.namespace = env.get("NOMAD_NAMESPACE") or "default"
        # Raised once Nomad has answered, so that a wrong address fails at once.
        self.patience = 0.0
        self._say = say
        self._is_down = False
        self._query = {"namespace": self.namespace}
        if region := env.get("NOMAD_REGION"):
            self._query["region"] = region
        headers = {"X-Nomad-Token": token} if (token := env.get("NOMAD_TOKEN")) else {}
        if login := env.get("NOMAD_HTTP_AUTH"):
            headers["Authorization"] = "Basic " + base64.b64encode(login.encode()).decode()
        # With each request, since aiohttp shows a session's own headers to the proxy.
        self._headers = headers
        self._route = Route()
        scheme, _, rest = self.address.partition("://")
        connector: aiohttp.BaseConnector
        self._tls: dict[str, Any] = {}
        if scheme == "unix":
            self._base = URL("http://localhost")
            connector = aiohttp.UnixConnector(rest, limit=CONNECTIONS)
        else:
            self._base = _parse_address(self.address)
            self._route = route_to(self.address, env)
            if scheme == "https":
                self._tls = {
                    "ssl": tls_context(env),
                    "server_hostname": env.get("NOMAD_TLS_SERVER_NAME") or None,
                }
            # Half are left for the tunnels below.
            is_tunnelled = scheme == self._route.scheme == "http"
            connector = aiohttp.TCPConnector(
                limit=CONNECTIONS // 2 if is_tunnelled else CONNECTIONS
            )
        self._session = self._sockets = aiohttp.ClientSession(connector=connector, timeout=_PATIENT)
        if scheme == self._route.scheme == "http":
            from yurt.nomad.tunnel import TunnelConnector

            tunnel = TunnelConnector(self._route, CONNECTIONS // 2)
            self._sockets = aiohttp.ClientSession(connector=tunnel, timeout=_PATIENT)

    @property
    def settings(self) -> str:
        """Those that say which jobs it sees, without any password."""
        address = self._base.with_user(None) if self._base.user else self.address
        words = (f"NOMAD_{key.upper()}={value}" for key, value in self._query.items())
        return " ".join([f"NOMAD_ADDR={address}", *words])

    async def close(self) -> None:
        await self._session.close()
        await self._sockets.close()

    async def get(self, path: str, /, **query: str) -> Any:
        """The decoded reply, or None if there is no such thing."""
        return (await self.get_indexed(path, **query))[0]

    async def get_indexed(self, path: str, /, **query: str) -> tuple[Any, int]:
        """With the index to give a blocking query."""
        try:
            return await self.patiently(lambda: self._once("GET", path, None, query))
        except NomadError as error:
            if error.status == 404:
                return None, 0
            raise

    async def send(self, method: str, path: str, body: object = None, /, **query: str) -> Any:
        """Only for requests that can safely arrive twice."""
        return (await self.patiently(lambda: self._once(method, path, body, query)))[0]

    async def send_once(self, method: str, path: str, body: object = None, /, **query: str) -> Any:
        return (await self._once(method, path, body, query))[0]

    async def _once(
        self, method: str, path: str, body: object, query: dict[str, str]
    ) -> tuple[Any, int]:
        async with self.stream(method, path, body, **query) as response:
            data = await response.read()
            try:
                value = msgspec.json.decode(data) if data.strip() else None
            except msgspec.DecodeError:
                raise Unreachable(f"{self._shown} does not answer as Nomad does") from None
            return value, int(response.headers.get("X-Nomad-Index", 0))

    @asynccontextmanager
    async def stream(
        self, method: str, path: str, body: object = None, /, **query: str
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        """One try. Raises NomadError or Unreachable."""
        data = None if body is None else msgspec.json.encode(body)
        is_quick = method == "GET" and "wait" not in query and "/client/fs/" not in path
        async with (
            self._translated(method, path),
            self._session.request(
                method,
                self._url(path, query),
                data=data,
                timeout=_QUICK if is_quick else _PATIENT,
                headers=self._headers,
                proxy=self._route.proxy,
                **self._tls,
            ) as response,
        ):
            _log.debug("%s %s %s: %s", method, path, self._route, response.status)
            if self._route.proxy and response.status == 407:
                raise self._unreachable("the proxy answers 407; check its user and password")
            if response.status >= 400:
                # These two are answers: there is no such thing, or another was first.
                self.errors["refused"] += response.status not in (404, 409)
                text = (await response.text(errors="replace"))[:2000]
                raise self._failure(response.status, text, method, path)
            yield response

    def _failure(self, status: int, text: str, method: str, path: str) -> YurtError:
        refusal = NomadError(status, text, f"{method} {path}{self._route.suffix}")
        passing = Unreachable(f"Nomad at {self._shown} answers {status}: {text.strip()}")
        if status != 500:
            return passing if status in (429, 502, 503, 504) else refusal
        words = text.lower()
        # A faulty job's own words, such as kill_timeout, may be among those of a passing fault.
        if _PASSING.search(words) and not re.search(r"errors? occurred", words):
            return passing
        if _LASTING.search(words):
            return refusal
        passing.refusal = None if method in ("GET", "DELETE") else refusal
        return passing

    async def exec(
        self,
        allocation: str,
        task: str,
        command: list[str],
        stdin: AsyncIterable[bytes] | None = None,
        received: Callable[[bytes], None] = lambda _: None,
    ) -> tuple[int, str]:
        """Run a command inside a task. Gives its status and the end of its output. One try."""
        query = {"task": task, "tty": "false", "command": json.dumps(command)}
        url = self._url(path := f"/v1/client/allocation/{allocation}/exec", query)
        proxy = self._route.proxy if self._sockets is self._session else None
        async with (
            self._translated("GET", path),
            self._sockets.ws_connect(
                url, heartbeat=None, headers=self._headers, proxy=proxy, **self._tls
            ) as socket,
        ):
            _log.debug("GET %s %s: 101", path, self._route)
            feeding = asyncio.create_task(_feed(socket, stdin))
            try:
                return await _collect(socket, received)
            finally:
                feeding.cancel()

    async def patiently(self, request: Callable[[], Awaitable[T]]) -> T:
        loop, pause = asyncio.get_running_loop(), 0.1
        began = loop.time()
        while True:
            try:
                result = await request()
            except Unreachable as error:
                waited = loop.time() - began
                if error.refusal and waited >= min(self.patience, DOUBTFUL_SECONDS):
                    raise error.refusal from None
                if waited >= self.patience:
                    raise
                if waited > 2 and not self._is_down:
                    self._is_down = True
                    self._say(f"{error}; trying again for {self.patience:.0f} s")
                await asyncio.sleep(pause * random.uniform(0.5, 1))
                pause = min(2 * pause, 3)
            else:
                if self._is_down:
                    self._is_down = False
                    self._say("Nomad answers again")
                return result

    def _url(self, path: str, query: dict[str, str]) -> URL:
        url = self._base.with_path(self._base.raw_path.rstrip("/") + path, encoded=True)
        return url.with_query(self._query | query)

    @property
    def _shown(self) -> str:
        address = self._base.with_user(None) if self._base.user else self.address
        return f"{address}{self._route.suffix}"

    def _unreachable(self, reason: str) -> Unreachable:
        self.errors["unreachable"] += 1
        address = self._base.with_user(None) if self._base.user else self.address
        return Unreachable(
            f"cannot reach Nomad at {address} (NOMAD_ADDR){self._route.suffix}: {reason}"
        )

    @asynccontextmanager
    async def _translated(self, method: str, path: str) -> AsyncIterator[None]:
        try:
            yield
        except aiohttp.WSServerHandshakeError as error:
            _log.debug("%s %s %s: %s", method, path, self._route, error.status)
            if error.status in (400, 403, 404):
                raise NomadError(
                    error.status,
                    "Permission denied" if error.status == 403 else error.message,
                    "exec",
                ) from None
            raise Unreachable(f"Nomad at {self._shown} answers {error.status} to exec") from None
        except (aiohttp.ClientError, TimeoutError, ConnectionError) as error:
            _log.debug("%s %s %s: %s", method, path, self._route, type(error).__name__)
            raise self._unreachable(_reason(getattr(error, "os_error", None) or error)) from None


def _reason(error: BaseException) -> str:
    if isinstance(error, aiohttp.ClientHttpProxyError):  # Its text has the proxy's password.
        return f"the proxy answers {error.status}"
    if (
        isinstance(error, OSError)
        and not isinstance(error, ssl.SSLError)
        and (error.errno or 0) > 0
    ):
        return os.strerror(error.errno or 0)
    return str(error) or "timed out"


async def _feed(
    socket: aiohttp.ClientWebSocketResponse[Any], stdin: AsyncIterable[bytes] | None
) -> None:
    with suppress(aiohttp.ClientError, ConnectionError):  # The reader reports it.
        if stdin:
            async for chunk in stdin:
                await socket.send_bytes(b'{"stdin":{"data":"%s"}}' % base64.b64encode(chunk))
        await socket.send_str('{"stdin":{"close":true}}')
        while True:  # A write is what finds out that the other end has gone.
            await asyncio.sleep(10)
            await socket.send_str("{}")


async def _collect(
    socket: aiohttp.ClientWebSocketResponse[Any], received: Callable[[bytes], None]
) -> tuple[int, str]:
    output = b""
    while (message := await socket.receive()).type in (
        aiohttp.WSMsgType.TEXT,
        aiohttp.WSMsgType.BINARY,
    ):
        frame = json.loads(message.data)
        for name in ("stdout", "stderr"):
            received(data := base64.b64decode(frame.get(name, {}).get("data", "")))
            output = (output + data)[-4000:]
        if frame.get("exited"):
            status = frame.get("result", {}).get("exit_code", 0)
            return status, output.decode(errors="replace").strip()
    reason = str(message.extra or "the connection was closed")
    if "permission denied" in reason.lower():
        raise NomadError(403, "Permission denied", "exec")
    raise Unreachable(f"exec in a Nomad task failed: {reason}")


def _parse_address(address: str) -> URL:
    with suppress(ValueError):
        if (url := URL(address)).scheme in ("http", "https") and url.host:
            return url
    raise YurtError(f"NOMAD_ADDR is '{address}'; write it like http://127.0.0.1:4646")
